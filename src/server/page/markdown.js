// The Markdown that models write, as DOM nodes. No text is ever parsed as HTML, and an image becomes
// a link, so a reply can neither run nor fetch anything. Any prefix of a reply renders.
import { codeBlock } from "./code.js";
import { element } from "./dom.js";

const MAX_DEPTH = 16;

// A span has at most 1,000 characters, which bounds the search for a closing mark that never comes.
const INLINE = new RegExp(
  [
    /(?<math>\\\([^]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\]|\$\$[^]{1,1000}?\$\$)/,
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?<code>[^`][^]{0,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,1000})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,1000})(?: "[^"]{0,200}")?\)/,
    /(?<address>https?:\/\/[\w\-.~:/?#@!$&+,;=%]{0,1000}[\w/])/,
    /\*\*(?<strong>[^\s*]|\S[^]{0,1000}?[^\s\\])\*\*(?!\*)/,
    /(?<!\*)\*(?<em>[^\s*](?:\*\*[^*]{1,100}\*\*|[^*]){0,1000})(?<![\s\\])\*(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<bars>__?)(?<barred>[^\s_][^]{0,1000}?)(?<!\s)\k<bars>(?![\p{L}\p{N}_])/u,
    /~~(?<del>[^\s~][^]{0,1000}?)~~/,
  ]
    .map((rule) => rule.source)
    .join("|"),
  "gu",
);

/**
 * @param {RegExpExecArray} found
 * @param {number} depth
 * @returns {Node | string}
 */
function inlineNode(found, depth) {
  const { escaped, code, label, target, address, strong, em, bars, barred, del } = found.groups;
  if (escaped) return escaped;
  if (code) return element("code", [code.replace(/^ (.+) $/, "$1")]);
  const href = target ?? address;
  if (href && /^(https?:\/\/|mailto:)/i.test(href)) {
    const text = label ? inline(label, depth + 1) : [href];
    return element("a", text, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }
  const inner = strong ?? em ?? barred ?? del;
  const tag = del ? "del" : strong || bars === "__" ? "strong" : "em";
  return inner ? element(tag, inline(inner, depth + 1)) : found[0];
}

/**
 * @param {string} text
 * @param {number} depth
 * @returns {(Node | string)[]}
 */
function inline(text, depth) {
  const nodes = [];
  let end = 0;
  for (const found of depth > MAX_DEPTH ? [] : text.matchAll(INLINE)) {
    nodes.push(text.slice(end, found.index), inlineNode(found, depth));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

const FENCE = /^( *)(`{3,}(?!.*`)|~{3,}) *(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;

/** @param {string} line */
const indentOf = (line) => line.search(/[^ ]|$/);
/** @param {string} line @param {number} most */
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));
/** @param {string} line */
const cellsOf = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

/**
 * Takes the block that starts at `lines[at]`, if it is of the reader's kind.
 * @callback BlockReader
 * @param {string[]} lines
 * @param {number} at
 * @param {number} depth
 * @returns {{node: Node, end: number} | undefined}
 */

/** @param {string[]} lines @param {number} at @param {(line: string, at: number) => boolean} belongs */
function endOfRun(lines, at, belongs) {
  while (at < lines.length && belongs(lines[at], at)) at++;
  return at;
}

/** @type {BlockReader} */
function readFence(lines, at) {
  const [, indent, fence, caption] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closer = new RegExp(`^ {0,${indent.length + 3}}${fence[0]}{${fence.length},} *$`);
  const end = endOfRun(lines, at + 1, (line) => !closer.test(line));
  const text = lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  return { node: codeBlock(text.join("\n"), caption), end: end + 1 };
}

/** @type {BlockReader} */
function readHeadingOrRule(lines, at, depth) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (marks) return { node: element(`h${marks.length}`, inline(text, depth)), end: at + 1 };
  if (RULE.test(lines[at])) return { node: element("hr"), end: at + 1 };
}

/** @type {BlockReader} */
function readQuote(lines, at, depth) {
  const end = endOfRun(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  if (end > at) return { node: element("blockquote", blocks(inner, depth + 1)), end };
}

/** @type {BlockReader} */
function readList(lines, at, depth) {
  const [, indent, number] = ITEM.exec(lines[at]) ?? [];
  if (indent === undefined) return;
  const node = number ? element("ol", [], { start: Number(number) }) : element("ul");
  for (let item; (item = ITEM.exec(lines[at] ?? "")) && !item[2] === !number && !RULE.test(lines[at]); ) {
    const end = endOfRun(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    node.append(element("li", blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return { node, end: at };
}

/** @param {string[]} lines @param {number} at */
function startsTable(lines, at) {
  const marks = lines[at].includes("|") ? cellsOf(lines[at + 1] ?? "") : [];
  return marks.length === cellsOf(lines[at]).length && marks.every((mark) => /^:?-+:?$/.test(mark));
}

/** @type {BlockReader} */
function readTable(lines, at, depth) {
  if (!startsTable(lines, at)) return;
  const marks = cellsOf(lines[at + 1]);
  /** @param {string} line @param {string} tag */
  const row = (line, tag) => {
    const cells = cellsOf(line).map((text, i) => {
      const cell = element(tag, inline(text.replaceAll("\\|", "|"), depth));
      if (marks[i]?.endsWith(":")) cell.style.textAlign = marks[i].startsWith(":") ? "center" : "right";
      return cell;
    });
    return element("tr", cells);
  };
  const end = endOfRun(lines, at + 2, (line) => line.includes("|"));
  const rows = [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))];
  return { node: element("div", [element("table", rows)], { className: "table" }), end };
}

/** @type {BlockReader} */
function readParagraph(lines, at, depth) {
  const others = [FENCE, HEADING, RULE, QUOTE, ITEM];
  const end = endOfRun(
    lines,
    at + 1,
    (line, i) => line.trim() !== "" && !others.some((start) => start.test(line)) && !startsTable(lines, i),
  );
  return { node: element("p", inline(lines.slice(at, end).join("\n"), depth)), end };
}

const READERS = [readFence, readHeadingOrRule, readQuote, readList, readTable, readParagraph];

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {Node[]}
 */
function blocks(lines, depth) {
  const nodes = [];
  for (let at = 0; (at = endOfRun(lines, at, (line) => !line.trim())) < lines.length; ) {
    let block;
    for (const read of depth > MAX_DEPTH ? [readParagraph] : READERS) block ??= read(lines, at, depth);
    nodes.push(block.node);
    at = block.end;
  }
  return nodes;
}

/**
 * @param {string} text
 * @returns {Node[]}
 */
export function renderMarkdown(text) {
  return blocks(text.split(/\r\n|[\r\n\u2028\u2029]/), 0);
}
