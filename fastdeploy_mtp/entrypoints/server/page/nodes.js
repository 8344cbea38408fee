// Describes content as plain objects, and brings the DOM in line with them. Nothing is parsed as
// HTML, so no text can become markup.
"use strict";

const $ = id => document.getElementById(id);

const MARK_OF_SOURCE = new Map([["target", "-"], ["mtp", "m"], ["suffix", "s"], ["grammar", "g"]]);
const CLASS_OF_MARK = {m: "mtp", s: "suffix", g: "grammar", d: "draft"};

/** The marks for one of `choice.sources`. A drafter added to the server has a name of its own. */
const marksFor = (text, source) => (MARK_OF_SOURCE.get(source) ?? "d").repeat(text.length);

/** Text with a mark for each character that tells its source, and that follows it through cuts. */
class Marked {
  constructor(text, marks = marksFor(text, "target")) {
    this.text = text;
    this.marks = marks;
  }

  static join(parts) {
    return new Marked(...["text", "marks"].map(field => parts.map(part => part[field]).join("")));
  }

  slice(start, end) {
    return new Marked(this.text.slice(start, end), this.marks.slice(start, end));
  }

  trim() {
    return this.slice(this.text.length - this.text.trimStart().length, this.text.trimEnd().length);
  }

  /** Each line keeps its line break. */
  lines() {
    const found = this.text.matchAll(/[^\n]*\n|[^\n]+/g);
    return Array.from(found, line => this.slice(line.index, line.index + line[0].length));
  }
}

/** A child is another such node, a string or a Marked. */
const node = (tag, children = [], attributes = {}) => ({tag, children, attributes});

function highlighted({text, marks}) {
  return Array.from(marks.matchAll(/-+|m+|s+|g+|d+/g), ({0: run, index}) => {
    const part = text.slice(index, index + run.length), name = CLASS_OF_MARK[run[0]];
    return name ? node("span", [part], {class: name}) : part;
  });
}

/** Reuses what is there, so that a selection or a scrolled code block outlives the next token. */
function patch(parent, children) {
  let next = parent.firstChild;
  for (const child of children.flatMap(each => each instanceof Marked ? highlighted(each) : each)) {
    const isText = typeof child === "string";
    let shown = next;
    next = next?.nextSibling;
    if (shown?.nodeName.toLowerCase() !== (isText ? "#text" : child.tag)) {
      const made = isText ? new Text() : document.createElement(child.tag);
      if (shown) shown.replaceWith(made);
      else parent.append(made);
      shown = made;
    }
    if (isText) patchText(shown, child);
    else patchElement(shown, child);
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

function patchText(shown, text) {
  if (!text.startsWith(shown.data)) shown.data = text;
  else if (text.length > shown.length) shown.appendData(text.slice(shown.length));
}

function patchElement(shown, {children, attributes}) {
  for (const name of shown.getAttributeNames()) {
    if (!(name in attributes)) shown.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patch(shown, children);
}
