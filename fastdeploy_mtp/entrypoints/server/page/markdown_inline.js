// The Markdown within a paragraph: code, emphasis and links. It takes one pass, whatever the input.
"use strict";

const MAX_OPENERS = 16; // bounds both the search for one and the depth of the result
const INLINE_SYNTAX = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?=https?:|mailto:)|\bhttps?:\/\//g;
const LINK_TARGET = /\( ?((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")? ?\)/y;
const ANGLED_ADDRESS = /<([^\s<>]{1,2000})>/y;
const BARE_ADDRESS = /(?:[\w\-.~:/?#@!$&'+,;=%]|\([\w\-.,%]{0,200}\)){1,2000}/y;

const parseInline = source => new InlineParser(source).parse();

function matchAt(pattern, text, index) {
  pattern.lastIndex = index;
  return pattern.exec(text);
}

/** The attributes of a link to `address`, or null if that could do more than open a page. */
function linkTo(address) {
  if (!/^(https?:\/\/|mailto:)\S/i.test(address)) return null;
  return {href: address, target: "_blank", rel: "noopener noreferrer"};
}

class InlineParser {
  constructor(source) {
    this.source = source;
    this.text = source.text;
    this.nodes = [];
    this.done = 0; // The text before this index is in `nodes`.
    this.openers = []; // Each stands in `nodes` as text until something closes it.
    this.backticks = new Map(); // where the runs of each length start, last first
    for (const {0: run, index} of [...this.text.matchAll(/`+/g)].reverse()) {
      if (!this.backticks.has(run.length)) this.backticks.set(run.length, []);
      this.backticks.get(run.length).push(index);
    }
  }

  parse() {
    for (let from = 0, found; (found = matchAt(INLINE_SYNTAX, this.text, from));) {
      const {0: sign, index: start} = found, end = start + sign.length;
      if (sign[0] === "\\") this.add(start, end, this.source.slice(start + 1, end));
      else if (sign[0] === "`") this.code(start, end);
      else if ("*_~".includes(sign[0])) this.emphasis(start, end);
      else if (sign.endsWith("[")) this.open("[", start, end);
      else if (sign === "]") this.link(start, end);
      else this.address(start);
      from = Math.max(end, this.done);
    }
    this.addTextUpTo(this.text.length);
    return this.nodes;
  }

  addTextUpTo(end) {
    if (end > this.done) this.nodes.push(this.source.slice(this.done, end));
    this.done = end;
  }

  add(start, end, made) {
    this.addTextUpTo(start);
    this.nodes.push(made);
    this.done = end;
  }

  open(sign, start, end) {
    this.add(start, end, this.source.slice(start, end));
    this.openers.push({sign, place: this.nodes.length - 1, count: end - start});
    if (this.openers.length > MAX_OPENERS) this.openers.shift();
  }

  /** Takes out the nodes between an opener and `end`. Openers among them stay text. */
  takeAfter(opener, end) {
    this.addTextUpTo(end);
    this.openers.length = this.openers.indexOf(opener) + 1;
    return this.nodes.splice(opener.place + 1);
  }

  latest(sign) {
    return this.openers.findLast(opener => opener.sign === sign);
  }

  code(start, end) {
    const runs = this.backticks.get(end - start) ?? [];
    while (runs.at(-1) < end) runs.pop();
    if (!runs.length) return;
    let inside = this.source.slice(end, runs.at(-1));
    if (inside.text.startsWith(" ") && inside.text.endsWith(" ") && inside.text.trim()) {
      inside = inside.slice(1, -1);
    }
    this.add(start, runs.at(-1) + end - start, node("code", [inside]));
  }

  /** Stricter than CommonMark, so that 2*3*4, x**2 and __init__.py stay as written. */
  emphasis(start, end) {
    const sign = this.text[start];
    if (sign === "~" ? end - start !== 2 : end - start > 3) return;
    const before = this.text[start - 1] ?? " ", after = this.text.slice(end, end + 2);
    const continuesName = sign === "_" && /^([\p{L}\p{N}(]|\.\w)/u.test(after);
    const follows = sign === "_" ? /[\p{L}\p{N}.)\]/]/u : /[a-zA-Z0-9)\]/]/;
    const startsWord = /[\s([{]/.test(before) && /^[\p{L}\p{N}]/u.test(after);
    if (/\S/.test(before) && !startsWord && !continuesName) start = this.close(sign, start, end);
    if (start < end && /^\S/.test(after) && !follows.test(before)) this.open(sign, start, end);
  }

  /** Returns where the signs that closed nothing start. */
  close(sign, start, end) {
    for (let opener; start < end && (opener = this.latest(sign));) {
      if (opener.count === 2 && end - start === 1) break; // as in **2*3**
      const used = Math.min(2, opener.count, end - start);
      const tag = sign === "~" ? "del" : used === 2 ? "strong" : "em";
      const inside = this.takeAfter(opener, start), signs = this.nodes.pop();
      opener.count -= used;
      if (opener.count) this.nodes.push(signs.slice(0, opener.count));
      else this.openers.pop();
      this.add(start, start + used, node(tag, inside));
      start += used;
    }
    return start;
  }

  /** An image becomes a link too, since fetching it would tell its host about the chat. */
  link(start, end) {
    const opener = this.latest("[");
    if (!opener) return;
    const target = matchAt(LINK_TARGET, this.text, end), attributes = target && linkTo(target[1]);
    if (!attributes) {
      this.openers.splice(this.openers.indexOf(opener), 1);
      return;
    }
    const label = this.takeAfter(opener, start);
    this.nodes.pop();
    this.openers = this.openers.filter(each => each.sign !== "["); // Links do not nest.
    const link = node("a", label.length ? label : [target[1]], attributes);
    this.add(start, end + target[0].length, link);
  }

  address(start) {
    if (this.latest("[")) return;
    const isAngled = this.text[start] === "<";
    const found = matchAt(isAngled ? ANGLED_ADDRESS : BARE_ADDRESS, this.text, start);
    if (!found) return;
    let end = start + found[0].length;
    while (!isAngled && ".,:;!?'_~".includes(this.text[end - 1])) end--;
    const label = isAngled ? this.source.slice(start + 1, end - 1) : this.source.slice(start, end);
    const attributes = linkTo(label.text);
    if (attributes) this.add(start, end, node("a", [label], attributes));
  }
}
