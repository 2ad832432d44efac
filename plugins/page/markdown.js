// Shows Markdown, and keeps as text whatever may be arithmetic, code or a path. markdown-it only parses: its tokens
// become DOM nodes here, so no HTML is ever made.

import { element, patch } from "./dom.js";
import markdownIt from "./markdown-it.js";

const MAX_DEPTH = 40;

// In turn, these rules would drop the backslashes of \(x\), decode &amp;, strip a line's indentation, hide a line such
// as "[1]: source", and make a heading of a sum's last term.
const parser = markdownIt({ maxNesting: 2 * MAX_DEPTH }).disable(["escape", "entity", "newline", "reference", "lheading"]);
parser.validateLink = (address) => /^https?:\/\//i.test(address);
parser.normalizeLinkText = (text) => text;

// An empty address is never validated, so handlers[name]() would become a link.
const { parseLinkLabel } = parser.helpers;
parser.helpers.parseLinkLabel = (state, ...others) => {
  const end = parseLinkLabel(state, ...others);
  return /^\(\s*\)/.test(state.src.slice(end + 1)) ? -1 : end;
};

// CommonMark reads emphasis in 5*4*3 and __init__. Here only * and ~ are marks, and only around whole words.
const BEFORE_WORD = /(^|[\s—–])[([{"'“‘«¿¡*~]*$/u;
const WORD_START = /^[^\s.,;:?)\]}/=]/u;
const AFTER_WORD = /^([.,;:!?…)\]}"'”’»*~]*($|[\s—–])|['’-]\p{L})/u;
// These scripts put no space around a word. A single * between their letters is still a product.
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}\uff01-\uff65“”]/u;
const CONTEXT = 12; // the characters that are read on each side of a mark

parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const { length } = super.scanDelims(start, canSplitWord);
    const end = start + length;
    const before = this.src.slice(Math.max(start - CONTEXT, 0), start);
    const after = this.src.slice(end, Math.min(end + CONTEXT, this.posMax));
    const isQuoted = /["']/.test(after[0]) && after[0] === before.at(-1);
    const isMark = this.src[start] !== "_" && length <= 3 && !isQuoted;
    const isBreak = (letter = "") => length > 1 && UNSPACED.test(letter);
    return {
      length,
      can_open: isMark && WORD_START.test(after) && (BEFORE_WORD.test(before) || isBreak(before.at(-1))),
      can_close: isMark && /[^\s([{/]$/.test(before) && (AFTER_WORD.test(after) || isBreak(after[0])),
    };
  }
};

// A text that grows at its end. Only its last two blocks are parsed again, since more text can change no earlier one.
export class MarkdownView {
  node = element("div", [], { className: "markdown" });
  #settledBlocks = 0;
  #settledLength = 0;

  show(text) {
    const rest = text.slice(this.#settledLength);
    const lines = rest.split(/(?<=\n|\r(?!\n))/);
    const blocks = topLevelBlocks(parser.parse(rest, {}));
    const nodes = blocks.map((tokens) => block(tokens, lines));
    patch(this.node, nodes, this.#settledBlocks);
    if (blocks.length > 2) {
      const [firstOpenLine] = blocks.at(-2)[0].map;
      this.#settledBlocks += blocks.length - 2;
      this.#settledLength += lines.slice(0, firstOpenLine).join("").length;
    }
  }
}

function topLevelBlocks(tokens) {
  const blocks = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks;
}

// A block that would lose characters is shown as it was written.
function block(tokens, lines) {
  const [{ type, map }] = tokens;
  if (!tokens.some((token) => losesText(token, lines))) {
    const node = build(tokens, element("div")).firstChild;
    if (type === "paragraph_open") node.prepend(lines[map[0]].match(/^ */)[0]);
    node.normalize();
    if (node.textContent || type === "hr" || type === "fence") return node;
  }
  return element("p", [lines.slice(...map).join("").trimEnd()]);
}

function losesText(token, lines) {
  if (token.level > MAX_DEPTH) return true;
  const line = lines[token.map?.[0]];
  switch (token.type) {
    case "blockquote_open": // >>> is Python's prompt, and >= compares
      return /^[^>]*>\S/.test(line);
    case "heading_open": // an indented # starts a comment, and a closing one would be dropped
      return (token.level === 0 && line.startsWith("  ")) || /\s#+\s*$/.test(line);
    case "table_open": // cells beyond the heading's would be dropped
      return lines.slice(...token.map).some((row) => cellCount(row) > cellCount(lines[token.map[0] + 1]));
    default:
      return false;
  }
}

function cellCount(row) {
  return row.trim().replace(/^[\s>]*\||\|$/g, "").split(/(?<!\\)\|/).length;
}

function build(tokens, root) {
  const open = [root];
  for (const [index, token] of tokens.entries()) {
    const parent = open.at(-1);
    if (token.nesting < 0) {
      const closed = open.pop();
      if (closed.href && !closed.textContent) closed.append(closed.title);
    } else if (token.type === "inline") {
      build(token.children, parent);
    } else {
      const node = nodeOf(token, tokens[index - 1], tokens[index + 1]);
      parent.append(node);
      if (token.nesting > 0) open.push(node);
    }
  }
  return root;
}

function nodeOf(token, previous, next) {
  switch (token.type) {
    case "text":
      return token.content;
    case "paragraph_open": // an item's first paragraph goes on from its marker, in copied text too
      return element(previous?.type === "list_item_open" ? "span" : "p");
    case "code_inline":
      return element("code", [token.content]);
    case "fence": {
      const node = codeBlock(token.content);
      if (token.info.trim()) node.dataset.language = token.info.trim();
      return node;
    }
    case "code_block": // it may go on from a line such as "def f():", so it keeps its indentation
      return codeBlock(token.content.replace(/^(?=.)/gm, "    "));
    case "link_open":
      return link(token.attrGet("href"), []);
    case "image": // loading it would tell its site what the address says
      return link(token.attrGet("src"), [token.content || token.attrGet("src")]);
    case "heading_open": // the page's title is its only h1
      return element(`h${Math.min(token.markup.length + 1, 6)}`);
    case "list_item_open": {
      // A browser would count the items itself, and draw one bullet for a diff's + and -.
      const marker = token.markup === "*" && next.nesting >= 0 ? "•" : token.info + token.markup;
      return element("li", [element("span", [`${marker} `], { className: "marker" })]);
    }
    case "th_open":
    case "td_open": {
      const alignment = token.attrGet("style")?.replace("text-align:", "");
      return element(token.tag, [], alignment ? { className: alignment } : {});
    }
    default:
      return element(token.tag);
  }
}

function codeBlock(code) {
  return element("pre", [element("code", [code.replace(/\n$/, "")])]);
}

function link(address, children) {
  return element("a", children, { href: address, title: address, target: "_blank", rel: "noopener noreferrer" });
}
