// The controls of each kind of question. Each is given the answer so far, and `reply`, whose
//   `draft(value, gesture)` keeps an answer, of which a `gesture` such as typing may give several in a row, and
//   `confirm(value)` keeps it and goes on.
// It returns its `controls`, and `key(event)`, which says whether it took a key that was pressed outside any field.

const MAX_OFFERED = 12; // labels
const DRAG_PIXELS = 8; // a finger that moves less is tapping
const THUMB_PIXELS = 16;

function answerButton(text, key, answer, reply, attributes = {}) {
  const hint = key && key !== text ? [" ", element("kbd", { "aria-hidden": true }, key.toUpperCase())] : [];
  // The second click of a double click would answer the next item, unheard.
  const onclick = (event) => event.detail < 2 && reply.confirm(answer);
  const state = { "aria-pressed": false, ...(key && { "aria-keyshortcuts": key.toUpperCase() }) };
  const button = element("button", { onclick, ...state, ...attributes }, element("bdi", {}, text), ...hint);
  return Object.assign(button, { answer });
}

function onEnter(action) {
  return (event) => {
    if (event.key !== "Enter" || event.isComposing || event.repeat) return;
    event.preventDefault();
    action();
  };
}

// Browsers' own sliders jump at the first touch, which may be the start of a scroll, and ignore a tap on the thumb.
// So `area` takes the pointer for its `track`, and gives a value only for a click, a tap or a sideways drag.
function slideOn(area, track, { preview, choose, cancel }) {
  let down = null;
  let isDragging = false;
  const valueAt = ({ clientX }) => {
    const { left, width } = track.getBoundingClientRect();
    const share = (clientX - left - THUMB_PIXELS / 2) / (width - THUMB_PIXELS);
    track.value = Number(track.min) + share * (track.max - track.min); // which it rounds to a step in its range
    return track.value;
  };
  area.onpointerdown = (event) => {
    if (event.button) return;
    down = event;
    isDragging = event.pointerType === "mouse";
    area.setPointerCapture(event.pointerId);
    area.onpointermove(event);
  };
  area.onpointermove = (event) => {
    if (!down) return;
    const [across, upwards] = [event.clientX - down.clientX, event.clientY - down.clientY].map(Math.abs);
    isDragging ||= across > Math.max(upwards, DRAG_PIXELS);
    if (isDragging) preview(valueAt(event));
  };
  area.onpointerup = (event) => {
    if (down && isDragging) choose(valueAt(event));
    down = null;
  };
  area.onpointercancel = () => {
    down = null;
    cancel();
  };
  area.onclick = (event) => event.target === area && !isDragging && choose(valueAt(event));
  track.oninput = () => choose(track.value); // from a screen reader
}

// A field for a label, and buttons for the `labels` that hold what has been typed.
function labelField(text, label, labels, reply) {
  const plain = { autocapitalize: "off", autocomplete: "off", autocorrect: "off", spellcheck: false };
  const field = element("input", { class: "label", "aria-label": text, dir: "auto", ...plain });
  const offers = element("div", { class: "buttons offers", role: "group", "aria-label": "Labels in use" });
  // Keyboards encode an accent in two ways, which must not make two labels.
  const typed = () =>
    labels.find((other) => other.normalize() === field.value.trim().normalize()) ?? field.value.trim();
  const bare = (letters) => letters.toLowerCase().normalize("NFD").replace(/\p{M}/gu, "");
  const offer = (part) => {
    const fitting = labels.filter((other) => bare(other).includes(bare(part)));
    offers.replaceChildren(...fitting.slice(0, MAX_OFFERED).map((other) => answerButton(other, "", other, reply)));
  };
  field.value = label;
  field.select();
  field.oninput = () => {
    reply.draft(typed(), field);
    offer(typed());
  };
  field.onkeydown = onEnter(() => reply.confirm(typed()));
  offer("");
  return { field, offers };
}

const QUESTIONS = {
  choice: ({ options }, value, reply) => ({
    controls: options.map(([key, answer]) => answerButton(answer, key, answer, reply)),
    key(event) {
      const option = options.find(([key]) => key === event.key.toLowerCase());
      if (option) reply.confirm(option[1]);
      return Boolean(option);
    },
  }),

  // Typing the first letters chooses from the list.
  list({ text, options }, value, reply) {
    const choices = options.map(([, answer]) => element("option", { value: answer }, answer));
    const list = element("select", { "aria-label": text }, element("option", { value: "" }, "Choose…"), ...choices);
    list.value = value ?? "";
    list.onchange = () => reply.draft(list.value || undefined, list);
    list.onkeydown = onEnter(() => list.value && reply.confirm(list.value));
    return {
      controls: [list],
      key(event) {
        if (event.key === "Enter") list.onkeydown(event);
        else if (/^[\p{L}\p{N}]$/u.test(event.key)) list.focus(); // which then receives the letter
        return false;
      },
    };
  },

  // An untouched slider is no answer, wherever its thumb lies. From the keyboard, it is worked by its field.
  slider({ text, limits: [min, max, step] }, value, reply) {
    const track = element("input", { type: "range", min, max, step, tabindex: -1, "aria-label": text });
    const area = element("div", { class: "track" }, track);
    const name = `${text} (${min} to ${max})`;
    const field = element("input", { class: "number", inputmode: "decimal", autocomplete: "off", "aria-label": name });
    // 150 passes through 1 and 15, so a wrong number must bring back the answer from before the typing.
    let [answer, before, gesture] = [value, value, {}];

    const typed = () => {
      const number = field.value.trim() ? Number(field.value.replace(",", ".")) : NaN;
      return min <= number && number <= max ? String(number) : undefined;
    };
    const isWrong = () => field.value.trim() !== "" && !typed();
    const complain = () =>
      announce(`Give a number from ${min} to ${max}.${before ? ` The answer stays ${before}.` : ""}`);
    const showTrack = (number) => {
      track.value = number ?? (min + max) / 2;
      track.classList.toggle("unset", !number);
      track.setAttribute("aria-valuetext", number ?? "not rated");
      field.setAttribute("aria-invalid", isWrong());
    };
    const show = (number) => {
      field.value = number ?? "";
      showTrack(number);
    };
    const settle = () => {
      [before, gesture] = [answer, {}];
      show(answer);
    };
    const choose = (number) => {
      answer = number;
      settle();
      area.closest("fieldset").focus({ preventScroll: true });
      reply.draft(answer);
    };
    const confirm = onEnter(() => (answer ? reply.confirm(answer) : complain()));

    slideOn(area, track, { preview: show, choose, cancel: settle });
    field.onfocus = () => field.select();
    field.onblur = settle;
    field.oninput = () => {
      answer = isWrong() ? before : typed();
      showTrack(answer);
      if (isWrong()) complain();
      else announce("");
      reply.draft(answer, gesture);
    };
    field.onkeydown = (event) => {
      if (!isWrong() || !/^(Enter|Arrow)/.test(event.key)) return confirm(event);
      event.preventDefault(); // the complaint is to be read before going on
      settle();
      field.select();
    };
    settle();
    return {
      controls: [element("div", { class: "slider" }, String(min), area, String(max)), field],
      key(event) {
        if (event.key === "Enter") confirm(event);
        else if (/^[\d.,-]$/.test(event.key)) field.focus(); // which then receives the digit
        return false;
      },
    };
  },

  // Yes, no, or `{label}` for a sound that is something else.
  verdict(question, value, reply) {
    const yesOrNo = QUESTIONS.choice(question, value, reply);
    const unlabelled = value?.label ? undefined : value;
    const { field, offers } = labelField("Another label", value?.label ?? "", answers.labels(), {
      draft: (label, gesture) => reply.draft(label ? { label } : unlabelled, gesture),
      confirm: (label) => (label ? reply.confirm({ label }) : announce("Type a label, or press Esc.")),
    });
    offers.hidden = !value?.label;
    field.onfocus = () => {
      offers.hidden = false;
      offers.scrollIntoView({ block: "nearest" });
    };
    field.placeholder = "Another label";
    field.ariaKeyShortcuts = "L";
    return {
      controls: [...yesOrNo.controls, element("label", { class: "other" }, field, element("kbd", {}, "L"))],
      offers,
      key(event) {
        if (event.key.toLowerCase() !== "l") return yesOrNo.key(event);
        field.focus();
        return true;
      },
    };
  },

  // Every character belongs to the name, so none is a shortcut here. Clearing a name withdraws it.
  name({ text }, value, reply, card) {
    const name = value === undefined ? card.rows[0].label : value || "";
    const cleared = name || value === CANNOT_TELL ? CANNOT_TELL : value;
    const { field, offers } = labelField(text, name, answers.labels(), {
      draft: (typed, gesture) => reply.draft(typed || cleared, gesture),
      confirm(typed) {
        if (typed || cleared !== undefined) reply.confirm(typed || cleared);
        else announce("Type a name, or choose Cannot tell.");
      },
    });
    return {
      controls: [field, answerButton("Drop the group", "", DROPPED, reply, { class: "drop" })],
      offers,
      field,
      key(event) {
        if (event.key === "Enter") field.onkeydown(event);
        else if (/^(\S|Backspace|Dead|Process)$/u.test(event.key)) field.focus(); // which then receives the key
        return false;
      },
    };
  },
};

// A question as a group of controls, with "cannot tell" beside them. Its `field`, if any, is where typing goes.
function askQuestion(question, value, reply, card) {
  const showPressed = (answer) => {
    const buttons = controls.querySelectorAll("button");
    buttons.forEach((button) => button.setAttribute("aria-pressed", button.answer === answer));
  };
  const draft = (answer, gesture) => {
    showPressed(answer);
    reply.draft(answer, gesture);
  };
  const kind = form.mode === "verdicts" ? "verdict" : question.kind;
  const made = QUESTIONS[kind](question, value, { ...reply, draft }, card);
  const undecided = answerButton("Cannot tell", made.field ? "" : "?", CANNOT_TELL, reply, { class: "undecided" });
  const controls = element("div", { class: "buttons" }, ...made.controls, undecided);
  const legend = element("legend", { dir: "auto" }, question.text);
  showPressed(value);
  return { ...made, group: element("fieldset", { tabindex: -1 }, legend, controls, made.offers ?? "") };
}
