// One question with its answer: what is known about it, and how it is shown.
//
// A turn is {question, images, settings, answer, other}. `other` is the answer that a rerun
// replaced, made with speculation the other way. All of it is plain data, so that it can be stored.
"use strict";

const MAX_QUESTION_SHOWN = 50_000; // A paste of megabytes takes seconds to lay out.
const ENDINGS = {
  limit: "Cut off at the token limit. For a longer answer, raise max tokens and ask again.",
  context: "Cut off, because this chat is full. Press New chat to go on.",
  stopped: "Stopped before the end.",
  failed: "Cut off by an error.",
};

/** `ending` is null while it streams, and then "complete" or one of ENDINGS. */
function newAnswer(speculative) {
  const figures = {tokens: 0, accepted: 0, rejected: 0, began: null, seconds: 0};
  return {speculative, thought: "", text: "", marks: "", ending: null, ...figures};
}

function extendAnswer(answer, {choices: [choice], usage}, contextLength) {
  answer.thought += choice.delta.reasoning_content ?? "";
  for (const [text, source] of choice.sources ?? []) {
    answer.text += text;
    answer.marks += marksFor(text, source);
  }
  answer.tokens = usage.completion_tokens;
  answer.accepted = usage.completion_tokens_details.accepted_prediction_tokens;
  answer.rejected = usage.completion_tokens_details.rejected_prediction_tokens;
  // By the server's clock, and from the first token, so that neither network nor prompt counts.
  answer.began ??= choice.arrival_time;
  answer.seconds = choice.arrival_time - answer.began;
  if (choice.finish_reason === "length") {
    answer.ending = usage.total_tokens >= contextLength ? "context" : "limit";
  } else if (choice.finish_reason) answer.ending = "complete";
}

const isInterrupted = answer => [null, "stopped", "failed"].includes(answer.ending);

function speedLine({speculative, tokens, accepted, rejected, seconds}) {
  const timed = tokens - 1, way = speculative ? " with speculation" : " without speculation";
  if (!(seconds > 0 && timed > 0)) return node("div", [`Too short to time,${way}`]);
  const parts = [way];
  if (accepted + rejected) {
    parts.push(`${(timed / Math.max(1, timed - accepted)).toFixed(2)} tokens per step`);
    parts.push(`${Math.round(100 * accepted / (accepted + rejected))}% of drafts accepted`);
  } else if (speculative) parts.push("no drafts");
  const speed = node("strong", [`${(timed / seconds).toFixed(1)} tokens/s`]);
  return node("div", [speed, parts.join(" · ")]);
}

function speedLines(answer, other) {
  const lines = [other, answer].filter(each => each?.tokens).map(speedLine);
  if (!other || isInterrupted(other) || isInterrupted(answer)) return lines;
  const isSame = other.text === answer.text && other.thought === answer.thought;
  return [...lines, node("div", [isSame ? "Both runs wrote the same text." : "The texts differ."])];
}

function abridged(question) {
  const left = question.length - MAX_QUESTION_SHOWN;
  if (left <= 0) return question;
  return `${question.slice(0, MAX_QUESTION_SHOWN)}… (${left.toLocaleString("en")} more characters)`;
}

class TurnView {
  constructor(turn, rerun) {
    this.turn = turn;
    this.element = $("turn").content.firstElementChild.cloneNode(true);
    this.thoughtWasAlone = false;
    this.part(".user").textContent = abridged(turn.question);
    this.part(".images").append(...turn.images.map(pictureOf));
    this.part(".rerun").onclick = () => rerun(this);
    this.draw();
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  draw() {
    const {answer, other} = this.turn;
    this.drawThought(answer);
    patch(this.part(".answer"), parseMarkdown(new Marked(answer.text, answer.marks)));
    const isWaiting = !answer.ending && !answer.tokens;
    const isEmpty = answer.ending === "complete" && !answer.text.trim();
    const note = isWaiting ? "Waiting for the model…" : isEmpty ? "The answer is empty." : "";
    patch(this.part(".ending"), [ENDINGS[answer.ending] ?? note]);
    patch(this.part(".speeds"), speedLines(answer, other));
    patch(this.part(".rerun"), [`Rerun ${answer.speculative ? "without" : "with"} speculation`]);
  }

  drawThought({thought, text, ending}) {
    const block = this.part(".thought"), isAlone = Boolean(thought) && !text;
    block.hidden = !thought;
    // Only when the thought starts or the answer does, so that the reader's own choice holds.
    if (isAlone !== this.thoughtWasAlone) block.open = isAlone;
    this.thoughtWasAlone = isAlone;
    patch(this.part(".thought summary"), [isAlone && !ending ? "Thinking…" : "Thoughts"]);
    patch(this.part(".thought div"), [thought]);
  }
}
