// Moving between cards, and the keyboard.

const byId = (id) => document.getElementById(id);
const NOUN = { ratings: "Item", verdicts: "Hit", names: "Group" }[form.mode];
const END = form.cards.length; // the place after the last card

let answers = null; // until the rater starts
let place = 0;
let shown = null; // the card's sounds, from CARDS
let asked = []; // its questions, from askQuestion
let active = 0; // the question that keys answer
let waiting = false; // for the rest of the file

function announce(text) {
  byId("status").textContent = text;
}

function showProgress() {
  const left = answers.openCards().length;
  byId("progress").value = END - left;
  byId("left").textContent = `${left} of ${END} left${answers.unsaved ? ", unsaved" : ""}`;
  byId("undo").disabled = !answers.history.length;
  byId("resume").hidden = !left;
  byId("end-heading").textContent = left ? `This is the end, and ${left} of ${END} are unanswered` : "All are answered";
  byId("saved").textContent = answers.unsaved
    ? "Save the answers, and send back the file."
    : "There is nothing new to save.";
  if (place === END) byId("csv").value = answers.csv();
}

function isLoaded(card) {
  return [...card.sounds, card.example].every((sound) => sound === null || Sound.isLoaded(sound));
}

function goTo(number, question) {
  player.stop();
  let wanted = Math.min(Math.max(number, 0), END);
  const isMissing = wanted < END && !isLoaded(form.cards[wanted]);
  waiting = byId("card").inert = byId("steps").inert = isMissing && document.readyState === "loading";
  byId("loading").hidden = !isMissing;
  if (waiting) {
    // Keys are ignored meanwhile, so the end of the file must not have to wait for the timer.
    const retry = () => {
      clearTimeout(timer);
      removeEventListener("DOMContentLoaded", retry);
      goTo(number, question);
    };
    const timer = setTimeout(retry, 50);
    addEventListener("DOMContentLoaded", retry);
    return;
  }
  if (isMissing) {
    byId("loading").textContent = "This file is cut short. Save your answers, and ask for the page again.";
    wanted = END;
  }
  place = wanted;
  byId("card").hidden = place === END;
  byId("end").hidden = place < END;
  byId("back").disabled = place === 0;
  byId("next").disabled = place === END;
  showProgress();
  scrollTo(0, 0);
  if (place === END) {
    byId("save-end").focus();
    return;
  }
  const card = form.cards[place];
  const title = card.title ? [": ", element("bdi", {}, card.title)] : [];
  byId("heading").replaceChildren(`${NOUN} ${place + 1} of ${END}`, ...title);
  shown = CARDS[form.mode](card, place, answers);
  byId("sounds").replaceChildren(...shown.figures);
  showSpeed();
  showQuestions(question ?? answers.openQuestions(place)[0] ?? 0, false);
  // A browser keeps silent until the page has been touched.
  if (byId("autoplay").checked && (navigator.userActivation?.hasBeenActive ?? true)) {
    player.play(shown.arrival ?? shown.sounds);
  }
}

function showQuestions(focused, scroll) {
  const { values } = answers.of(place);
  asked = form.questions.map((question, number) => {
    const reply = { draft: (value) => keep(number, value), confirm: (value) => confirmAnswer(number, value) };
    const made = askQuestion(question, values[number], reply, form.cards[place]);
    made.group.addEventListener("focusin", () => activate(number));
    return made;
  });
  byId("questions").replaceChildren(...asked.map(({ group }) => group));
  activate(focused);
  asked[focused].group.focus({ preventScroll: !scroll });
}

function activate(question) {
  active = question;
  asked.forEach(({ group }, number) => group.classList.toggle("active", number === question));
}

function keep(question, value) {
  const values = { ...answers.of(place).values, [question]: value };
  answers.change(place, question, { values }, `${place}/${question}`);
  showProgress();
}

// On to the card's next open question, or else to the next open card.
function confirmAnswer(question, value) {
  keep(question, value);
  answers.history.at(-1).gesture = null;
  const trait = form.questions.length > 1 ? `, ${form.questions[question].text}` : "";
  const said = `${NOUN} ${place + 1}${trait}: ${value ?? "cannot tell"}.`;
  const open = answers.openQuestions(place);
  if (open.length) {
    showQuestions(open.find((other) => other > question) ?? open[0], true);
    announce(said);
    return;
  }
  const left = answers.openCards();
  goTo(left.find((card) => card > place) ?? END);
  announce(`${said} ${left.length} left.`);
}

function step(by) {
  goTo(place + by);
  announce(byId(place === END ? "end-heading" : "heading").textContent);
}

function undo() {
  const undone = answers.undo();
  if (undone) goTo(undone.card, undone.question);
  announce(undone ? `Undone. ${byId("heading").textContent}` : "There is nothing to undo.");
}

function save() {
  if (!answers.rows().length) {
    announce("There is no answer to save yet.");
    return;
  }
  const name = answers.save();
  showProgress();
  announce(`Saved as ${name}, among your downloads.`);
}

function playOrStop() {
  if (player.playing) player.stop();
  else player.play(shown.sounds);
}

function showSpeed() {
  const spell = (speed) => (speed < 1 ? `1/${1 / speed}×` : `${speed}×`);
  const own = element("option", { value: "" }, `${spell(1 / shown.sounds[0].slowdown)} (auto)`);
  byId("speed").replaceChildren(own, ...SPEEDS.map((speed) => element("option", { value: speed }, spell(speed))));
  byId("speed").value = player.speed ?? "";
}

function setSpeed(speed) {
  player.speed = speed;
  showSpeed();
  player.play(shown.sounds);
}

function changeSpeed(by) {
  const now = player.speedOf(shown.sounds[0]);
  setSpeed(SPEEDS[SPEEDS.indexOf(now) + by] ?? now);
}

// What a key does, unless the question takes it.
function actionOf(key) {
  const anywhere = { arrowleft: () => step(-1), arrowright: () => step(1), backspace: undo };
  if (place === END) return anywhere[key];
  const onCard = {
    " ": playOrStop,
    "?": asked[active].cannotTell,
    "<": () => changeSpeed(-1),
    ">": () => changeSpeed(1),
    arrowdown: () => asked[active + 1]?.group.focus(),
    arrowup: () => asked[active - 1]?.group.focus(),
  };
  return shown.keys[key] ?? onCard[key] ?? anywhere[key];
}

// Fields, lists and buttons keep the keys that work them. A number has no use for a space or a question mark.
function belongsToControl({ key, target }) {
  if (target.matches("fieldset input:not(.name), fieldset select") && key === "?") return false;
  if (target.matches(".number, [type=range]") && key === " ") return false;
  if (target.matches("input:not([type=checkbox]), select, textarea")) return true;
  return target.matches("button, summary, input") && [" ", "Enter"].includes(key);
}

function onKey(event) {
  if (!answers || waiting || event.defaultPrevented || event.isComposing) return;
  const key = event.key.toLowerCase();
  let action;
  if (event.ctrlKey || event.metaKey || event.altKey) {
    action = event.altKey || event.shiftKey ? undefined : { s: save, z: undo }[key];
  } else if (key === "escape" && place < END) {
    action = () => asked[active].group.focus();
  } else if (!belongsToControl(event) && byId("shortcuts").checked) {
    // A key that is held down must not answer item after item.
    if (place < END && !event.repeat && asked[active].key(event)) event.preventDefault();
    else action = actionOf(key);
  }
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
}

function start(rater) {
  answers = new Answers(rater);
  storage.set(["raters"], [...new Set([...(storage.get("raters") ?? []), rater])]);
  byId("rater").textContent = rater;
  byId("welcome").hidden = true;
  byId("steps").hidden = byId("save").hidden = false;
  announce("");
  goTo(answers.openCards()[0] ?? END);
}

// A page for any rater asks who is there on every visit, since people share computers.
function welcome() {
  const asksName = form.mode === "ratings" && !form.annotator;
  const earlier = storage.get("raters") ?? [];
  byId("loading").hidden = true;
  if (!asksName && earlier.length) {
    start(earlier[0]);
    return;
  }
  const begin = () => {
    const rater = asksName ? byId("name").value.trim().normalize() : (form.annotator ?? "");
    if (rater || !asksName) start(rater);
    else announce("Type your name first.");
  };
  const resume = (rater) =>
    element("button", { onclick: () => start(rater) }, "Continue as ", element("bdi", {}, rater));
  byId("starts").append(...earlier.map(resume));
  byId("start").onclick = begin;
  byId("name").onkeydown = onEnter(begin);
  byId("rater").textContent = form.annotator ?? "";
  byId("left").textContent = `${END} to answer`;
  byId("ask-name").hidden = !asksName;
  byId("welcome").hidden = false;
  byId(asksName ? "name" : "start").focus();
}

function offerLeftBehind(file) {
  const onclick = () => {
    download(file);
    leftBehind.forget(file.name);
    offer.remove();
  };
  const button = element("button", { onclick }, `Save ${file.name}`);
  const offer = element("p", { class: "warning" }, "This page replaced one whose answers were not saved. ", button);
  byId("no-storage").after(offer);
}

byId("save").onclick = byId("save-end").onclick = save;
byId("back").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("undo").onclick = undo;
byId("resume").onclick = () => goTo(answers.openCards()[0]);
byId("play").onclick = playOrStop;
byId("speed").onchange = () => setSpeed(Number(byId("speed").value) || null);
for (const setting of [byId("autoplay"), byId("shortcuts")]) {
  setting.checked = storage.get(setting.id) ?? true;
  setting.onchange = () => storage.set([setting.id], setting.checked);
}
addEventListener("keydown", onKey);
// After a click, Space should play, not press that button again.
addEventListener("click", (event) => {
  if (event.detail && event.target.closest?.("#card button, header button") && place < END && !waiting) {
    asked[active].group.focus({ preventScroll: true });
  }
});
addEventListener("storage", () => answers && showProgress());
addEventListener("beforeunload", (event) => storage.unstored.size && answers?.unsaved && event.preventDefault());
for (const leaving of ["visibilitychange", "pagehide"]) {
  addEventListener(leaving, () => answers?.unsaved && leftBehind.keep(answers.file()));
}
leftBehind.byOtherPages().forEach(offerLeftBehind);
welcome();
