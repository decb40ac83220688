// The controls of each kind of question. Each is given the answer so far, and `reply`, whose
//   `draft(value)` keeps an answer that is still being typed or dragged, and
//   `confirm(value)` keeps it and goes on.
// It returns its `controls`, and `key(event)`, which says whether it took a key that was pressed outside any field.

function answerButton(text, key, pressed, confirm, attributes = {}) {
  const hint = key ? [" ", element("kbd", { "aria-hidden": true }, key.toUpperCase())] : [];
  // The second click of a double click would answer the next item, unheard.
  const onclick = (event) => event.detail < 2 && confirm();
  const state = { "aria-pressed": pressed, ...(key && { "aria-keyshortcuts": key.toUpperCase() }) };
  return element(
    "button",
    { onclick, ...state, ...attributes },
    element("bdi", {}, text),
    ...(key === text ? [] : hint),
  );
}

function onEnter(action) {
  return (event) => {
    if (event.key !== "Enter" || event.isComposing || event.repeat) return;
    event.preventDefault();
    action();
  };
}

const QUESTIONS = {
  choice: ({ options }, value, reply) => ({
    controls: options.map(([key, answer]) => answerButton(answer, key, answer === value, () => reply.confirm(answer))),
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
    list.onchange = () => reply.draft(list.value || undefined);
    list.onkeydown = onEnter(() => list.value && reply.confirm(list.value));
    return {
      controls: [list],
      key(event) {
        if (/^[\p{L}\p{N}]$/u.test(event.key)) list.focus(); // which then receives the letter
        return false;
      },
    };
  },

  // An untouched slider is no answer, wherever its thumb lies.
  slider({ text, limits: [min, max, step] }, value, reply) {
    const track = element("input", { type: "range", min, max, step, "aria-label": text });
    const field = element("input", {
      class: "number",
      inputmode: "decimal",
      "aria-label": `${text} (${min} to ${max})`,
    });
    const typed = () => {
      const number = field.value.trim() ? Number(field.value.replace(",", ".")) : NaN;
      return min <= number && number <= max ? String(number) : undefined;
    };
    const show = () => {
      const number = typed();
      track.value = number ?? (min + max) / 2;
      track.classList.toggle("unset", !number);
      track.setAttribute("aria-valuetext", number ?? "not rated");
      field.setAttribute("aria-invalid", !number && field.value !== "");
    };
    field.oninput = () => {
      show();
      reply.draft(typed());
    };
    track.oninput = track.onclick = () => {
      field.value = track.value;
      field.oninput();
    };
    field.onkeydown = track.onkeydown = onEnter(() =>
      typed() ? reply.confirm(typed()) : announce(`Give a number from ${min} to ${max}.`),
    );
    field.value = value ?? "";
    show();
    return {
      controls: [element("div", { class: "slider" }, String(min), track, String(max)), field],
      key(event) {
        if (/^[\d.,-]$/.test(event.key)) {
          field.focus(); // which then receives the digit
          field.select();
        }
        return false;
      },
    };
  },

  name({ text }, value, reply, card) {
    const field = element("input", {
      class: "name",
      "aria-label": text,
      dir: "auto",
      autocapitalize: "off",
      spellcheck: false,
    });
    field.value = value ?? card.rows[0].label;
    field.oninput = () => reply.draft(field.value.trim() || undefined);
    field.onkeydown = onEnter(() => reply.confirm(field.value.trim() || CANNOT_TELL));
    return {
      controls: [field],
      key(event) {
        if (event.key !== "Enter") return false;
        field.focus();
        field.select();
        return true;
      },
    };
  },
};

// A question as a group of controls, with "cannot tell" beside them.
function askQuestion(question, value, reply, card) {
  const cannotTell = () => reply.confirm(CANNOT_TELL);
  const undecided = answerButton("Cannot tell", "?", value === CANNOT_TELL, cannotTell, { class: "undecided" });
  const draft = (typed) => {
    undecided.setAttribute("aria-pressed", false);
    reply.draft(typed);
  };
  const { controls, key } = QUESTIONS[question.kind](question, value, { ...reply, draft }, card);
  const group = element(
    "fieldset",
    { tabindex: -1 },
    element("legend", { dir: "auto" }, question.text),
    element("div", { class: "buttons" }, ...controls, undecided),
  );
  return { group, key, cannotTell };
}
