// The blocks of Markdown. Any start of a text parses, since answers are shown while they stream.
"use strict";

// Beyond these, text is shown as written: laying it out would freeze the page.
const MAX_MARKDOWN_LENGTH = 100_000;
const MAX_BLOCK_DEPTH = 12;
const MAX_COLUMNS = 64;

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})[ \t]/;
const UNDERLINE = /^ {0,3}(?:(===+)|---+)\s*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,200}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])[ \t]/;

function parseMarkdown(source) {
  const blocks = new BlockParser(source.slice(0, MAX_MARKDOWN_LENGTH).lines(), 0).parse();
  const rest = source.text.slice(MAX_MARKDOWN_LENGTH);
  return rest ? [...blocks, node("p", [rest])] : blocks;
}

const isBlank = line => !line.text.trim();

/** Counts the columns of white space that start a line, up to `most`, and their characters. */
function indentOf({text}, most = Infinity) {
  let columns = 0, length = 0;
  for (; columns < most && (text[length] === " " || text[length] === "\t"); length++) {
    columns += text[length] === "\t" ? 4 - columns % 4 : 1;
  }
  return {columns, length};
}

const dedent = (line, columns) => line.slice(indentOf(line, columns).length);

function cellsOf(line) {
  const row = line.trim(), cells = [[]];
  let start = 0;
  for (const {0: bar, index} of row.text.matchAll(/\\?\|/g)) {
    cells.at(-1).push(row.slice(start, index));
    if (bar === "|") cells.push([]);
    start = index + 1;
  }
  if (start < row.text.length) cells.at(-1).push(row.slice(start));
  if (!cells.at(-1).length) cells.pop();
  return cells.slice(row.text.startsWith("|") ? 1 : 0).map(parts => Marked.join(parts).trim());
}

class BlockParser {
  constructor(lines, depth) {
    this.lines = lines;
    this.depth = depth;
    this.at = 0;
  }

  get line() {
    return this.lines[this.at];
  }

  parse() {
    const blocks = [];
    while (this.line) {
      const otherwise = indentOf(this.line).columns >= 4 ? this.indentedCode : this.paragraph;
      if (isBlank(this.line)) this.at++;
      else blocks.push((this.reader() ?? otherwise).call(this));
    }
    return blocks;
  }

  /** The method for the block that starts at this line, if it is one that ends a paragraph. */
  reader() {
    const {text} = this.line, mayNest = this.depth < MAX_BLOCK_DEPTH;
    if (FENCE.test(text)) return this.fencedCode;
    if (HEADING.test(text)) return this.heading;
    if (RULE.test(text)) return this.rule;
    if (mayNest && QUOTE.test(text)) return this.quote;
    if (mayNest && ITEM.test(text)) return this.list;
    return this.alignments() ? this.table : null;
  }

  takeWhile(belongs) {
    const start = this.at;
    while (this.line && belongs(this.line)) this.at++;
    return this.lines.slice(start, this.at);
  }

  nested(lines) {
    return new BlockParser(lines, this.depth + 1).parse();
  }

  code(lines, indent) {
    const code = Marked.join(lines.map(line => dedent(line, indent)));
    return node("pre", [node("code", [code.slice(0, code.text.trimEnd().length)])]);
  }

  fencedCode() {
    const opening = this.lines[this.at++], fence = FENCE.exec(opening.text)[1];
    const indent = indentOf(opening).columns;
    const closes = line => indentOf(line).columns < indent + 4
      && line.text.trim().startsWith(fence) && /^(`+|~+)$/.test(line.text.trim());
    const lines = this.takeWhile(line => !closes(line));
    this.at++;
    return this.code(lines, indent);
  }

  indentedCode() {
    return this.code(this.takeWhile(line => isBlank(line) || indentOf(line).columns >= 4), 4);
  }

  heading() {
    const line = this.lines[this.at++], [opening, hashes] = HEADING.exec(line.text);
    const title = line.slice(opening.length).trim();
    return node(`h${hashes.length}`, parseInline(title.slice(0, / #+$/.exec(title.text)?.index)));
  }

  rule() {
    this.at++;
    return node("hr");
  }

  quote() {
    const lines = this.takeWhile(line => QUOTE.test(line.text));
    const inside = lines.map(line => line.slice(QUOTE.exec(line.text)[0].length));
    return node("blockquote", this.nested(inside));
  }

  list() {
    const start = ITEM.exec(this.line.text)[1], items = [];
    while (this.line && this.reader() === this.list) {
      const [marker, number] = ITEM.exec(this.line.text);
      if (Boolean(number) !== Boolean(start)) break;
      const first = this.lines[this.at++];
      // Models often indent by two under "1.", where CommonMark wants three.
      const indent = indentOf(first).columns, width = marker.trim().length + 1;
      const rest = this.takeWhile(line => isBlank(line) || indentOf(line).columns >= indent + 2);
      const second = rest.find(line => !isBlank(line));
      const margin = second ? Math.min(indent + width, indentOf(second).columns) : 0;
      const lines = rest.map(line => dedent(line, margin));
      items.push(node("li", this.nested([dedent(first.slice(marker.length), 3), ...lines])));
    }
    return start ? node("ol", items, {start}) : node("ul", items);
  }

  /** The alignment of each column, if this line is the head of a table. */
  alignments() {
    const below = this.lines[this.at + 1];
    if (!this.line.text.includes("|") || !below?.text.includes("|")) return null;
    const dashes = cellsOf(below).map(cell => cell.text);
    if (!dashes.length || dashes.length > MAX_COLUMNS) return null;
    if (!dashes.every(each => /^:?-+:?$/.test(each))) return null;
    if (cellsOf(this.line).length !== dashes.length) return null;
    return dashes.map(each => !each.endsWith(":") ? "" : each[0] === ":" ? "center" : "right");
  }

  table() {
    const alignments = this.alignments();
    const row = (tag, line) => {
      const cells = cellsOf(line);
      // A bar that was meant as text makes too many cells. Dropping them would lose words.
      const surplus = cells.splice(alignments.length).flatMap(cell => [new Marked(" | "), cell]);
      if (surplus.length) cells.push(Marked.join([cells.pop(), ...surplus]));
      return node("tr", cells.map((cell, column) =>
        node(tag, parseInline(cell), alignments[column] ? {class: alignments[column]} : {})));
    };
    const head = node("thead", [row("th", this.line)]);
    this.at += 2;
    const rows = this.takeWhile(line => line.text.includes("|")).map(line => row("td", line));
    return node("div", [node("table", [head, node("tbody", rows)])], {class: "table"});
  }

  paragraph() {
    const first = this.lines[this.at++];
    const ends = line => isBlank(line) || UNDERLINE.test(line.text) || this.reader();
    const lines = [first, ...this.takeWhile(line => !ends(line))];
    const underline = this.line && UNDERLINE.exec(this.line.text);
    if (underline) this.at++;
    const tag = !underline ? "p" : underline[1] ? "h1" : "h2";
    return node(tag, parseInline(Marked.join(lines).trim()));
  }
}
