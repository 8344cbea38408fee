// Says in plain words what went wrong, and what to do about it.
"use strict";

const MAX_QUOTED_LENGTH = 200;
const CHAT_IS_FULL = "This chat is full: the model cannot read any more of it. "
  + "Press New chat to go on.";
const MESSAGE_IS_TOO_LONG = "This message is too long for the model, even in a new chat. "
  + "Shorten it and send it again.";

function showProblem(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
  if (text) $("problem").scrollIntoView({block: "nearest"});
}

const isOverflow = error => error.code === "context_length_exceeded" || error.status === 413;

async function explain(error, messages, signal) {
  if (isOverflow(error)) {
    const fitsAlone = messages.length > 1 && await api
      .leavesRoomToAnswer(messages.slice(-1), signal).catch(refusal => !isOverflow(refusal));
    return fitsAlone ? CHAT_IS_FULL : MESSAGE_IS_TOO_LONG;
  }
  if (error.kind === "unreachable" || error.status === 502 || error.status === 504) {
    return "The server cannot be reached. Check that it is running, then try again.";
  }
  if (error.kind === "broken") {
    return "The connection to the server was lost. Check that it is running, then try again.";
  }
  if (error.status === 429) return "The server is busy. Wait a moment, then try again.";
  const reason = error.message ? ` (${error.message.slice(0, MAX_QUOTED_LENGTH)})` : "";
  if (error.status >= 400 && error.status < 500) {
    return `The server refused this${reason}. Change the message or the settings, then try again.`;
  }
  return `The server could not answer${reason}. Try again, and see its log if this goes on.`;
}
