// A rater's answers: kept in the browser, undone, and written as CSV. The scripts are joined into one, this first.
"use strict";

const form = JSON.parse(document.getElementById("form").textContent);
const CANNOT_TELL = null; // an unanswered question has no value at all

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

// Each card's record is stored apart and never cached, so two tabs of one page do not overwrite each other.
class Answers {
  constructor(rater) {
    this.rater = rater;
    this.history = [];
  }

  // `values` are by question; `struck` lists the sounds that are struck out.
  of(card) {
    return storage.get(this.rater, card) ?? { values: {}, struck: [] };
  }

  // Changes in a row under one `gesture`, such as the letters of a name, are undone together.
  change(card, question, changes, gesture) {
    const before = this.of(card);
    if (!gesture || this.history.at(-1)?.gesture !== gesture) this.history.push({ card, question, before, gesture });
    this.write(card, { ...before, ...changes });
  }

  undo() {
    const step = this.history.pop();
    if (step) this.write(step.card, step.before);
    return step;
  }

  write(card, record) {
    storage.set([this.rater, card], { ...record, time: new Date().toISOString() });
    storage.set([this.rater, "unsaved"], true);
  }

  get unsaved() {
    return Boolean(storage.get(this.rater, "unsaved"));
  }

  // The questions of a card, and the cards, that are still to be answered.
  openQuestions(card) {
    const { values } = this.of(card);
    return [...form.questions.keys()].filter((question) => values[question] === undefined);
  }

  openCards() {
    return [...form.cards.keys()].filter((card) => this.openQuestions(card).length);
  }

  rows() {
    return form.cards.flatMap((card, number) => ROWS[form.mode](card, this.of(number), this.rater));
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

// A card's rows of the saved table, in each mode.
const ROWS = {
  // A blank label is "cannot tell". The page and the time let --labels count an answer once if it is saved twice.
  ratings: (card, { values, time }, annotator) =>
    Object.entries(values).map(([question, label]) => ({
      ...card.rows[0],
      annotator,
      trait: form.questions[question].trait,
      label,
      listen_page: form.id,
      timestamp: time,
    })),

  verdicts: (card, { values }) => (values[0] === undefined ? [] : [{ ...card.rows[0], verdict: values[0] ?? "?" }]),

  // An outlier has no label, so that `train` leaves it out.
  names: (card, { values, struck }) =>
    card.rows.map((row, sound) =>
      struck.includes(sound) ? { ...row, label: "", verdict: "no" } : { ...row, label: values[0] ?? row.label },
    ),
};

// As `data.cells.escape`: text that a spreadsheet would run as a formula goes behind an apostrophe.
function csvCell(text) {
  const isFormula = /^'*\s*[=+\-@]/.test(text) && !/^([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|[+-])$/i.test(text);
  const safe = isFormula ? `'${text}` : text;
  return /[",;\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
}
