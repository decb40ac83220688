// The sounds of a card, in each mode. Each returns its `figures`; the `sounds` that Play plays; those to play on
// `arrival`, if they differ; and the actions of its own `keys`.

const CARDS = {
  // Blind: a spectrogram would give away a band limit.
  ratings(card) {
    const sound = new Sound(card.sounds[0], "the item");
    const caption = spellSeconds(sound.length) + (sound.slowdown > 1 ? `, played ${sound.slowdown} times slower` : "");
    const figure = element("figure", {}, element("figcaption", {}, caption), sound.plot);
    return { figures: [figure], sounds: [sound], keys: {} };
  },

  verdicts(card, number) {
    const hit = new Sound(card.sounds[0], "the hit");
    const examples = card.example === null ? [] : [new Sound(card.example, "the example")];
    shareAxis([...examples, hit]);
    const figure = (caption, sound) => element("figure", {}, element("figcaption", {}, caption), sound.plot);
    const keys = {
      c: () => player.play([hit], [0, hit.seconds]),
      e: () => examples.length && player.play(examples),
    };
    document.getElementById("play-context").onclick = keys.c;
    Object.assign(document.getElementById("play-example"), { onclick: keys.e, hidden: !examples.length });
    const isNewQuery = form.cards[number - 1]?.title !== card.title;
    return {
      figures: [...examples.map((example) => figure("The example", example)), figure("The hit, in its context", hit)],
      sounds: [hit],
      arrival: isNewQuery ? [...examples, hit] : [hit],
      keys,
    };
  },

  names(card, number, answers) {
    const sounds = card.sounds.map((sound, place) => new Sound(sound, `sound ${place + 1}`));
    shareAxis(sounds);
    let selected = -1;

    const isStruck = (place) => Boolean(answers.value(number, strikeKey(place)));
    const show = () => {
      figures.forEach((figure, place) => {
        figure.classList.toggle("selected", place === selected);
        figure.classList.toggle("struck", isStruck(place));
        figure.querySelector("[aria-pressed]").setAttribute("aria-pressed", isStruck(place));
      });
    };
    const play = (place) => {
      selected = Math.min(Math.max(place, 0), sounds.length - 1);
      show();
      focusQuestion(); // out of the field, so that Delete strikes out
      figures[selected].scrollIntoView({ block: "nearest" });
      player.play([sounds[selected]]);
    };
    const strike = (place) => {
      answers.change(number, strikeKey(place), !isStruck(place));
      selected = place;
      show();
      showProgress();
      announce(`Sound ${place + 1} is ${isStruck(place) ? "struck out" : "put back"}.`);
    };

    const figures = sounds.map((sound, place) => {
      const state = { "aria-pressed": false, "aria-label": `Strike out ${place + 1}` };
      const buttons = [
        element("button", { onclick: () => play(place) }, `Play ${place + 1}`),
        element("button", { onclick: () => strike(place), ...state }, "Strike out"),
      ];
      return element("figure", {}, sound.plot, element("div", { class: "buttons" }, ...buttons));
    });
    show();
    const keys = {
      arrowdown: () => play(selected + 1),
      arrowup: () => play(selected - 1),
      delete: () => (selected < 0 ? announce("Choose a sound first, with the down arrow.") : strike(selected)),
    };
    return { figures, sounds, keys };
  },
};
