// A rater's answers: kept in the browser, undone, and written as CSV. The scripts are joined into one, this first.
"use strict";

const form = JSON.parse(document.getElementById("form").textContent);
const CANNOT_TELL = null; // an unanswered question has no value at all
const DROPPED = false; // in place of a group's name

// If a local file opens localStorage before Chromium's main process knows of the page, it silently gets an empty one that
// keeps nothing. Making an object URL waits for that process.
URL.revokeObjectURL(URL.createObjectURL(new Blob()));

// localStorage, or memory where a browser refuses it. A key is a list that begins with the page's id.
const storage = {
  unstored: new Map(),
  name: (key) => JSON.stringify(["torchcrowd", form.id, ...key]),

  get(...key) {
    const name = this.name(key);
    return quietly(() => JSON.parse(this.unstored.get(name) ?? localStorage.getItem(name)));
  },

  set(key, value) {
    const name = this.name(key);
    try {
      localStorage.setItem(name, JSON.stringify(value));
      this.unstored.delete(name);
    } catch {
      this.unstored.set(name, JSON.stringify(value));
      document.getElementById("no-storage").hidden = false;
    }
  },
};

// Each card's entries are stored apart and never cached, so two tabs of one page do not overwrite each other.
// An entry's key is a question's number, or a `strikeKey`. One that is undone keeps its time, and has no value.
class Answers {
  constructor(rater) {
    this.rater = rater;
    this.history = [];
  }

  entries(card) {
    return storage.get(this.rater, card) ?? {};
  }

  value(card, key) {
    return this.entries(card)[key]?.value;
  }

  // Changes under one `gesture`, such as the letters of a name, are undone together, and with their confirmation.
  change(card, key, value, gesture) {
    const before = this.value(card, key);
    const last = this.history.at(-1);
    const goesOn = gesture ? last?.gesture === gesture : isSame(value, before);
    if (!(goesOn && last?.card === card && last.key === key)) this.history.push({ card, key, before, gesture });
    this.write(card, key, value);
  }

  undo() {
    const step = this.history.pop();
    if (step) this.write(step.card, step.key, step.before);
    return step;
  }

  // The latest word wins, so times must rise even if the computer's clock is put back.
  write(card, key, value) {
    const time = Math.max(Date.now(), (storage.get("time") ?? 0) + 1);
    storage.set(["time"], time);
    storage.set([this.rater, card], { ...this.entries(card), [key]: { value, time } });
    storage.set([this.rater, "unsaved"], true);
  }

  secondsHeard(card) {
    return storage.get(this.rater, card, "heard") ?? 0;
  }

  hear(card, seconds) {
    storage.set([this.rater, card, "heard"], this.secondsHeard(card) + seconds);
  }

  get unsaved() {
    return Boolean(storage.get(this.rater, "unsaved"));
  }

  // The questions of a card, and the cards, that are still to be answered.
  openQuestions(card) {
    return [...form.questions.keys()].filter((question) => this.value(card, question) === undefined);
  }

  openCards() {
    return [...form.cards.keys()].filter((card) => this.openQuestions(card).length);
  }

  // Those that were typed on this page, the latest first, and then those that came with it.
  labels() {
    const given = form.cards.flatMap((_, card) => this.entries(card)[0] ?? []);
    given.sort((one, other) => other.time - one.time);
    const typed = given.map(({ value }) => (form.mode === "names" ? value : value?.label));
    return [...new Set([...typed, ...form.labels])].filter(Boolean);
  }

  rows() {
    return form.cards.flatMap((card, number) =>
      ROWS[form.mode](card, this.entries(number)).map(({ time, ...row }) => ({
        ...row,
        annotator: this.rater,
        heard_by: this.rater,
        listen_page: form.id,
        timestamp: time ? new Date(time).toISOString() : "",
        seconds_heard: this.secondsHeard(number).toFixed(2),
      })),
    );
  }

  csv() {
    const lines = [...this.rows(), ...form.other_rows].map((row) => form.columns.map((column) => row[column] ?? ""));
    return [form.columns, ...lines].map((cells) => cells.map(csvCell).join(",") + "\r\n").join("");
  }

  file() {
    const parts = [form.mode, this.rater.replace(/[^\p{L}\p{M}\p{N}]+/gu, "_"), form.id.slice(-6)];
    return { name: `${parts.filter(Boolean).join("-")}.csv`, text: this.csv() };
  }

  save() {
    const file = this.file();
    download(file);
    storage.set([this.rater, "unsaved"], false);
    leftBehind.forget(file.name);
    return file.name;
  }
}

const strikeKey = (sound) => `strike ${sound}`;
const isSame = (one, other) => JSON.stringify(one) === JSON.stringify(other);

function download({ name, text }) {
  // The byte-order mark tells Excel, and a run with another --encoding, that this is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

// Unsaved answers as files, kept by the page's place on disk: `listen --overwrite` may put another page there.
const leftBehind = {
  prefix: `torchcrowd unsaved ${location.pathname} `,

  keep(file) {
    quietly(() => localStorage.setItem(this.prefix + file.name, JSON.stringify({ ...file, page: form.id })));
  },

  forget(name) {
    quietly(() => localStorage.removeItem(this.prefix + name));
  },

  byOtherPages() {
    const keys = quietly(() => Object.keys(localStorage)) ?? [];
    const files = keys.filter((key) => key.startsWith(this.prefix)).map((key) => JSON.parse(localStorage.getItem(key)));
    return files.filter((file) => file.page !== form.id);
  },
};

// A browser may refuse storage, or run out of it.
function quietly(action) {
  try {
    return action();
  } catch {
    return undefined;
  }
}

// A card's rows of the saved table, in each mode. An undone answer has one too, which withdraws it from earlier files.
const ROWS = {
  // A blank label is "cannot tell".
  ratings: (card, entries) =>
    Object.entries(entries).map(([question, { value, time }]) => ({
      ...card.rows[0],
      trait: form.questions[question].trait,
      scale: form.questions[question].scale,
      instructions: form.instructions,
      label: value,
      undone: value === undefined ? "yes" : "",
      time,
    })),

  // The verdict is about the query, and the label says what the sound is.
  verdicts: ({ rows: [row] }, entries) =>
    Object.values(entries).map(({ value, time }) => {
      if (value?.label) return { ...row, label: value.label, verdict: value.label === row.query ? "yes" : "no", time };
      return { ...row, label: value === "yes" ? row.query : "", verdict: value === CANNOT_TELL ? "?" : value, time };
    }),

  // Every member has a row, and an outlier has no label, so that `train` can read the file.
  names(card, entries) {
    const name = entries[0]?.value;
    const time = Math.max(0, ...Object.values(entries).map((entry) => entry.time));
    return card.rows.map((row, sound) => {
      if (name === DROPPED || entries[strikeKey(sound)]?.value) return { ...row, label: "", verdict: "no", time };
      if (name === undefined) return { ...row, time };
      return { ...row, label: name, verdict: name === CANNOT_TELL ? "?" : "yes", time };
    });
  },
};

// As `data.cells.escape`: text that a spreadsheet would run as a formula goes behind an apostrophe.
function csvCell(text) {
  const isFormula = /^'*\s*[=+\-@]/.test(text) && !/^([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-])$/i.test(text);
  const safe = isFormula ? `'${text}` : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}
