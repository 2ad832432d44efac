// Markdown to DOM nodes. Text only ever becomes text nodes, so nothing in it can be markup. An image becomes a link,
// since loading it would tell its site what the address says.

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const DIVIDER = /^[ :|-]+$/;
// Every span has a greatest length, so that a text full of unclosed marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<address>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"]{0,200}")?\)/,
    /(?<mark>\*{1,3}|~~|(?<!\w)_{1,3})(?<inner>[^\s*_](?:.{0,500}?[^\s\\])??)\k<mark>(?![*_])(?!(?<=_)\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function render(text) {
  return element("div", blocks(text.split(/\r?\n/), 0));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (fits) => {
    const start = at;
    while (at < lines.length && fits(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1]) && /-.*\||\|.*-/.test(lines[at + 1].slice(0, 200));
  const atBlock = (line) => !line.trim() || [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line)) || atTable();

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !(each.trim().startsWith(match[2]) && /^[`~]+$/.test(each.trim())));
      at++;
      nodes.push(element("pre", [element("code", [code.map((each) => outdent(each, match[1].length)).join("\n")])]));
    } else if ((match = HEADING.exec(line))) {
      at++;
      nodes.push(element(`h${Math.min(match[1].length + 1, 6)}`, spans(match[2])));
    } else if (RULE.test(line)) {
      at++;
      nodes.push(element("hr"));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      at++;
      const tag = match[2] ? "ol" : "ul";
      const rest = takeWhile((each) => !each.trim() || each.search(/\S/) > match[1].length + 1);
      const own = [line.slice(match[0].length), ...rest.map((each) => outdent(each, match[0].length))];
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag, [], match[2] ? { start: Number(match[2]) } : {}));
      nodes.at(-1).append(element("li", blocks(own, depth + 1)));
    } else if (atTable()) {
      at += 2;
      const rows = takeWhile((each) => each.includes("|")).map((each) => row(each, "td"));
      nodes.push(element("table", [row(line, "th"), ...rows]));
    } else {
      nodes.push(element("p", spans(takeWhile((each) => !atBlock(each)).join("\n"))));
    }
  }
  return nodes;
}

function outdent(line, most) {
  return line.slice(Math.min(most, Math.max(line.search(/\S/), 0)));
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", cells.map((cell) => element(tag, spans(cell.trim()))));
}

function spans(text, depth = 0) {
  const nodes = [];
  let at = 0;
  for (const match of depth > MAX_DEPTH ? [] : text.matchAll(SPAN)) {
    nodes.push(text.slice(at, match.index), span(match, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(match, depth) {
  const { escaped, code, label, address, mark, inner } = match.groups;
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (mark) {
    const node = element(mark === "~~" ? "del" : mark.length === 1 ? "em" : "strong", spans(inner, depth));
    return mark.length === 3 ? element("em", [node]) : node;
  }
  if (!/^https?:\/\//i.test(address)) return match[0];
  const link = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", label ? spans(label, depth) : [address], link);
}
