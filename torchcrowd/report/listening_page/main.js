// Moving between cards, and the keyboard.

const byId = (id) => document.getElementById(id);
const NOUN = { ratings: "Item", verdicts: "Hit", names: "Group" }[form.mode];
const END = form.cards.length; // the place after the last card
const ASKS_NAME = form.mode === "ratings" && !form.annotator;
const FIRST_HEARING_SECONDS = 10; // of an item that is longer
const LISTEN_FIRST = "Listen first. An answer counts once you have heard the item.";

let answers = null; // until the rater starts
let place = 0;
let shown = null; // the card's sounds, from CARDS
let asked = []; // its questions, from askQuestion
let active = 0; // the question that keys answer
let waiting = false; // for the rest of the file
const early = new Map(); // drafts by question, which count once the item has been heard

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
}

function isLoaded(card) {
  return [...card.sounds, card.example].every((sound) => sound === null || Sound.isLoaded(sound));
}

function goTo(number, question) {
  player.stop();
  early.clear();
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
  showHeard();
  showQuestions(question ?? answers.openQuestions(place)[0] ?? 0, false);
  // A browser keeps silent until the page has been touched.
  if (byId("autoplay").checked && (navigator.userActivation?.hasBeenActive ?? true)) {
    player.play(shown.arrival ?? shown.sounds);
  }
}

function showQuestions(focused, scroll) {
  asked = form.questions.map((question, number) => {
    const reply = {
      draft: (value, gesture) => keep(number, value, gesture),
      confirm: (value) => confirmAnswer(number, value),
    };
    const made = askQuestion(question, answers.value(place, number), reply, form.cards[place]);
    made.group.addEventListener("focusin", () => activate(number));
    return made;
  });
  byId("questions").replaceChildren(...asked.map(({ group }) => group));
  activate(focused);
  // A phone's keyboard would cover the sounds.
  const field = matchMedia("(pointer: coarse)").matches ? null : asked[focused].field;
  (field ?? asked[focused].group).focus({ preventScroll: !scroll });
}

function focusQuestion() {
  asked[active].group.focus({ preventScroll: true });
}

function activate(question) {
  active = question;
  asked.forEach(({ group }, number) => group.classList.toggle("active", number === question));
}

// A rating needs a first hearing. A hit or a group may be plain at a glance.
function isHeard() {
  if (form.mode !== "ratings") return true;
  const [{ length, slowdown }] = shown.sounds;
  return answers.secondsHeard(place) >= 0.99 * Math.min(length * slowdown, FIRST_HEARING_SECONDS);
}

function showHeard() {
  byId("card").classList.toggle("unheard", !isHeard());
}

function countHearing(seconds) {
  const wasHeard = isHeard();
  answers.hear(place, seconds);
  if (wasHeard || !isHeard()) return;
  showHeard();
  if (byId("status").textContent === LISTEN_FIRST) announce("Now you can answer.");
  early.forEach((value, question) => keep(question, value));
  early.clear();
}

function askToListen() {
  announce(LISTEN_FIRST);
  if (!player.playing) player.play(shown.sounds);
}

function keep(question, value, gesture) {
  if (!isHeard()) {
    early.set(question, value);
    askToListen();
  } else if (!isSame(value, answers.value(place, question))) {
    answers.change(place, question, value, gesture);
    showProgress();
  }
}

// On to the card's next open question, or else to the next open card.
function confirmAnswer(question, value) {
  if (!isHeard()) return askToListen();
  answers.change(place, question, value);
  showProgress();
  const trait = form.questions.length > 1 ? `, ${form.questions[question].text}` : "";
  const spelt = value === DROPPED ? "dropped" : (value?.label ?? value ?? "cannot tell");
  const said = `${NOUN} ${place + 1}${trait}: ${spelt}.`;
  const open = answers.openQuestions(place);
  if (open.length) {
    showQuestions(open.find((other) => other > question) ?? open[0], true);
    announce(said);
    return;
  }
  const left = answers.openCards();
  goTo(left.find((card) => card > place) ?? END);
  announce(`${said} Items left: ${left.length}.`);
}

function step(by) {
  const unheard = early.size ? `${NOUN} ${place + 1} was not heard, so it has no answer. ` : "";
  goTo(place + by);
  announce(unheard + byId(place === END ? "end-heading" : "heading").textContent);
}

function undo() {
  const undone = answers.undo();
  if (undone) goTo(undone.card, undone.key in form.questions ? undone.key : 0);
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

// Unseen, since ids may spell the label. The newer clipboard API is missing where a phone opens an attachment.
function copyAnswers() {
  const text = element("textarea", { class: "unseen", readonly: "" }, answers.csv());
  document.body.append(text);
  text.select();
  const isCopied = document.execCommand("copy");
  text.remove();
  byId("copy").focus();
  announce(isCopied ? "Copied. Paste it into a message, or a .csv file." : "This browser does not allow copying.");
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
  if (form.mode === "ratings") return; // all raters are to hear the same
  const now = player.speedOf(shown.sounds[0]);
  setSpeed(SPEEDS[SPEEDS.indexOf(now) + by] ?? now);
}

// What a key does, unless the question takes it.
function actionOf(key) {
  const anywhere = { arrowleft: () => step(-1), arrowright: () => step(1) };
  if (form.mode !== "names") anywhere.backspace = undo;
  if (place === END) return anywhere[key];
  const onCard = {
    " ": playOrStop,
    "?": () => confirmAnswer(active, CANNOT_TELL),
    "<": () => changeSpeed(-1),
    ">": () => changeSpeed(1),
    arrowdown: () => (asked[active + 1] ?? asked[active]).group.focus(),
    arrowup: () => (asked[active - 1] ?? asked[active]).group.focus(),
  };
  return shown.keys[key] ?? onCard[key] ?? anywhere[key];
}

// The arrows never change an answer. Otherwise, fields, lists and buttons keep the keys that work them.
function belongsToControl({ key, shiftKey }) {
  const control = document.activeElement;
  if (control.matches(".label")) {
    const isEditing = shiftKey || control.selectionEnd - control.selectionStart < control.value.length;
    return [" ", "ArrowLeft", "ArrowRight"].includes(key) ? isEditing : !key.startsWith("Arrow");
  }
  if (key.startsWith("Arrow")) return false;
  if (control.matches(".number")) return ![" ", "?"].includes(key);
  if (control.matches("select")) return key !== "?";
  return control.matches("button, summary, input") && [" ", "Enter"].includes(key);
}

function onKey(event) {
  if (!answers || waiting || event.defaultPrevented || event.isComposing) return;
  const key = event.key.toLowerCase();
  let action;
  if ((event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph")) {
    action = event.altKey || event.shiftKey ? undefined : { s: save, z: undo }[key];
  } else if (key === "escape" && place < END) {
    action = focusQuestion;
  } else if (!belongsToControl(event) && byId("shortcuts").checked) {
    // A key that is held down must not answer item after item.
    if (place < END && !event.repeat && asked[active].key(event)) event.preventDefault();
    else if (!belongsToControl(event)) action = actionOf(key); // the question may have passed it to its field
  }
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
}

function showStarted(isStarted) {
  byId("welcome").hidden = isStarted;
  for (const id of ["save", "steps", "card", "end"]) byId(id).hidden = !isStarted;
  byId("next-person").hidden = !(isStarted && ASKS_NAME);
  byId("loading").hidden = true;
  announce("");
}

const raters = () => storage.get("raters") ?? [];

function start(rater) {
  answers = new Answers(rater);
  storage.set(["raters"], [...new Set([...raters(), rater])]);
  byId("rater").textContent = rater;
  showStarted(true);
  goTo(answers.openCards()[0] ?? END);
}

// People share computers, so a page for any rater asks who is there, and opens earlier answers only to their name.
function welcome() {
  const typed = () => byId("name").value.trim().normalize();
  const earlier = () => raters().find((rater) => rater.toLowerCase() === typed().toLowerCase());
  const begin = () => {
    const rater = ASKS_NAME ? (earlier() ?? typed()) : (form.annotator ?? "");
    if (rater || !ASKS_NAME) start(rater);
    else announce("Type your name first.");
  };
  const unsaved = raters().filter((rater) => new Answers(rater).unsaved);
  answers = null;
  showStarted(false);
  byId("start").onclick = begin;
  byId("name").onkeydown = onEnter(begin);
  byId("name").oninput = () =>
    announce(earlier() ? `${earlier()} has begun here. If you are someone else, add to your name.` : "");
  byId("name").value = "";
  byId("rater").textContent = form.annotator ?? "";
  byId("left").textContent = `${END} to answer`;
  byId("progress").value = 0;
  byId("ask-name").hidden = !ASKS_NAME;
  byId(ASKS_NAME ? "name" : "start").focus();
  if (unsaved.length) announce(`Not yet saved: the answers of ${unsaved.join(", ")}. Type the name to go on.`);
}

function nextPerson() {
  if (waiting) return;
  player.stop();
  const name = answers.unsaved && answers.save();
  welcome();
  if (name) announce(`Saved as ${name}, among your downloads.`);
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
byId("copy").onclick = copyAnswers;
byId("next-person").onclick = nextPerson;
byId("back").onclick = () => step(-1);
byId("next").onclick = () => step(1);
byId("undo").onclick = undo;
byId("resume").onclick = () => goTo(answers.openCards()[0]);
byId("play").onclick = playOrStop;
byId("speed").onchange = () => {
  setSpeed(Number(byId("speed").value) || null);
  focusQuestion();
};
for (const setting of [byId("autoplay"), byId("shortcuts")]) {
  setting.checked = storage.get(setting.id) ?? true;
  setting.onchange = () => storage.set([setting.id], setting.checked);
}
addEventListener("keydown", onKey);
// After a click, Space should play, not press that button again.
addEventListener("click", (event) => {
  const isOnButton = document.activeElement.matches("#card button, header button");
  if (event.detail && isOnButton && place < END && !waiting) focusQuestion();
});
addEventListener("storage", () => answers && showProgress());
addEventListener("beforeunload", (event) => storage.unstored.size && answers?.unsaved && event.preventDefault());
for (const leaving of ["visibilitychange", "pagehide"]) {
  addEventListener(leaving, () => answers?.unsaved && leftBehind.keep(answers.file()));
}
leftBehind.byOtherPages().forEach(offerLeftBehind);
if (!ASKS_NAME && raters().length) start(raters()[0]);
else welcome();
