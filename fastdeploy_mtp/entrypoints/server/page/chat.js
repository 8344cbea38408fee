// The chat: sending, stopping and rerunning, and keeping it all across a reload.
"use strict";

const STORE = `fastdeploy-mtp chat at ${location.pathname}`;
const TYPED_FIELDS = ["question", "key", "temperature", "max-tokens"];
const FRAME_MILLISECONDS = 30;
const log = $("log");

let turns = [];
let running = null; // while an answer streams: {stop()}
let followsEnd = true;

function addTurn(turn) {
  const view = new TurnView(turn, rerun);
  turns.push(turn);
  log.append(view.element);
  return view;
}

const isAtEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight < 40;

function keepEndInView() {
  if (followsEnd) log.scrollTop = log.scrollHeight;
}

function draw(view) {
  // Measured here, since scroll events come late and a reader who scrolls up must be let go.
  followsEnd = isAtEnd();
  view.draw();
  if (view.turn === turns.at(-1)) keepEndInView();
}

function setRunning(run) {
  running = run;
  log.setAttribute("aria-busy", Boolean(run));
  $("stop").disabled = !run;
  for (const button of document.querySelectorAll("#send, .rerun")) button.disabled = Boolean(run);
}

function messagesUpTo(last) {
  const messages = turns.slice(0, turns.indexOf(last) + 1).flatMap(turn => [
    {role: "user", content: contentOf(turn)}, {role: "assistant", content: turn.answer.text},
  ]);
  return messages.slice(0, -1);
}

/** Fills in the view's answer. If that is interrupted, `recover` may undo the attempt. */
async function stream(view, recover) {
  const {answer, settings} = view.turn, messages = messagesUpTo(view.turn), {key} = api;
  const request = {messages, ...settings, speculative: answer.speculative};
  const controller = new AbortController(), {signal} = controller;
  let timer = null, pause = FRAME_MILLISECONDS;

  function drawSoon() {
    timer ??= setTimeout(() => {
      const start = performance.now();
      draw(view);
      // A long answer is drawn less often, which leaves time for the reader's input.
      pause = Math.max(FRAME_MILLISECONDS, 4 * (performance.now() - start));
      timer = null;
    }, pause);
  }

  function finish(ending) {
    controller.abort();
    clearTimeout(timer);
    answer.ending ??= ending;
    if (isInterrupted(answer)) recover();
    draw(view);
    setRunning(null);
    save();
  }

  showProblem("");
  setRunning({stop: () => finish("stopped")});
  try {
    for await (const chunk of api.chat(request, signal)) {
      if (signal.aborted) return;
      extendAnswer(answer, chunk, server.model?.max_model_len);
      drawSoon();
    }
    if (!signal.aborted) finish("complete");
  } catch (error) {
    const problem = error.status === 401 ? "" : await explain(error, messages, signal);
    if (signal.aborted) return;
    finish("failed");
    showProblem(problem);
    if (error.status === 401) {
      askForKey(key);
      $("key").focus();
    }
  }
}

/** The settings for a new turn, or null if one of them is invalid. */
function readSettings() {
  const wanted = {"temperature": "a number from 0 up", "max-tokens": "a whole number from 1 up"};
  for (const [id, rule] of Object.entries(wanted)) {
    if ($(id).validity.valid) continue;
    $("options").open = true;
    $(id).focus();
    showProblem(`Set ${id.replace("-", " ")} to ${rule}, or leave it empty.`);
    return null;
  }
  const number = id => $(id).value === "" ? null : Number($(id).value);
  const seed = Math.floor(Math.random() * 2 ** 31); // so that a rerun samples the same text
  return {temperature: number("temperature"), max_tokens: number("max-tokens"), seed};
}

function send() {
  const box = $("question"), question = box.value;
  const isReady = !running && !attached.reading && (question.trim() || attached.images.length);
  const settings = isReady && readSettings();
  if (!settings) return;
  const answer = newAnswer($("speculative").checked);
  const {images} = attached, view = addTurn({question, images, settings, answer, other: null});
  setAttached([]);
  box.value = "";
  box.focus();
  followsEnd = true;
  keepEndInView();
  stream(view, () => {
    if (answer.text || answer.thought) return;
    turns.pop();
    view.element.remove();
    box.value = box.value ? `${question}\n${box.value}` : question;
    setAttached([...images, ...attached.images]);
  });
}

function rerun(view) {
  const {turn} = view, {answer, other} = turn;
  Object.assign(turn, {answer: newAnswer(!answer.speculative), other: answer});
  // Holding the height keeps the rest of the chat from moving under the pointer.
  const {style} = view.part(".answer");
  style.minHeight = `${view.part(".answer").offsetHeight}px`;
  draw(view);
  stream(view, () => Object.assign(turn, {answer, other})).then(() => {
    style.minHeight = "";
  });
}

/** Session storage belongs to one tab and ends with it, which also suits the key. */
function save() {
  const typed = Object.fromEntries(TYPED_FIELDS.map(id => [id, $(id).value]));
  const state = {turns, typed, attached: attached.images, speculative: $("speculative").checked};
  // Images or an overlong paste may not fit, and must not take the chat with them.
  const lighter = {...state, attached: [], turns: turns.map(withoutPixels)};
  const attempts = [state, lighter].flatMap(each => [
    each, {...each, attached: [], typed: {...typed, question: ""}},
  ]);
  for (const attempt of attempts) {
    try {
      return sessionStorage.setItem(STORE, JSON.stringify(attempt));
    } catch {
      // Storage is full or forbidden. The chat works without it.
    }
  }
}

function restore() {
  try {
    const state = JSON.parse(sessionStorage.getItem(STORE));
    if (!state) return;
    for (const id of TYPED_FIELDS) $(id).value = state.typed[id];
    $("speculative").checked = state.speculative;
    for (const turn of state.turns) addTurn({images: [], ...turn});
    setAttached(state.attached ?? []);
  } catch {
    // Storage is forbidden, or holds another version's chat.
  }
}

$("form").onsubmit = event => {
  event.preventDefault();
  send();
};
$("question").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("stop").onclick = () => {
  running.stop();
  $("question").focus();
};
$("clear").onclick = () => {
  running?.stop();
  turns = [];
  log.replaceChildren();
  showProblem("");
  save();
  $("question").focus();
};
log.onscroll = () => {
  followsEnd = isAtEnd();
};
new ResizeObserver(keepEndInView).observe(log);
// Leaving breaks the stream, which would otherwise be taken for the server's fault.
for (const name of ["beforeunload", "pagehide"]) {
  addEventListener(name, () => running ? running.stop() : save());
}
document.onvisibilitychange = () => running || save(); // Phones discard hidden tabs unannounced.

restore();
keepEndInView();
$("options").open = matchMedia("(min-width: 34rem) and (min-height: 30rem)").matches;
api.key = $("key").value.trim();
watchServer();
