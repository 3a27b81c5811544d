// Code blocks. One rough set of rules colours the common languages.
import { element } from "./dom.js";

const HASH_COMMENTS = /^(py|python|sh|bash|zsh|fish|shell|rb|ruby|perl|r|ya?ml|toml|make(file)?|cmake|dockerfile)$/;
const SLASH_COMMENTS = /^(c|h|cpp|c\+\+|cuda|cs|csharp|java|kotlin|swift|go|rust|rs|zig|php|[jt]sx?|javascript|typescript|json)$/;
const KEYWORDS = `as async await bool break case catch char class const continue def default do done double
  elif else enum except export extends false False fi finally float fn for from func function if impl import
  in int interface lambda let match mut new nil None null NULL package private pub public raise return sizeof
  static struct switch then throw true True try typedef unsigned use var void while with yield`.split(/\s+/);

/** @param {string} comment */
function rules(comment) {
  const string = String.raw`"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![\w&<])'(?:\\.|[^'\\\n])*'`;
  const rest = String.raw`(?<number>\b\d[\w.]*)|(?<keyword>\b(?:${KEYWORDS.join("|")})\b)`;
  return new RegExp(`(?<comment>${comment})|(?<string>${string})|${rest}`, "g");
}

const HASH_RULES = rules(String.raw`(?<!\S)#.*`);
const SLASH_RULES = rules(String.raw`//.*|/\*[^]*?(?:\*/|$)`);

/**
 * @param {string} text
 * @param {string} language
 * @returns {(Node | string)[]}
 */
function colour(text, language) {
  if (!HASH_COMMENTS.test(language) && !SLASH_COMMENTS.test(language)) return [text];
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(HASH_COMMENTS.test(language) ? HASH_RULES : SLASH_RULES)) {
    const className = Object.keys(found.groups).find((kind) => found.groups[kind]);
    parts.push(text.slice(end, found.index), element("span", [found[0]], { className }));
    end = found.index + found[0].length;
  }
  return [...parts, text.slice(end)];
}

/**
 * @param {string} text
 * @param {string} caption starts with the language
 * @returns {HTMLElement}
 */
export function codeBlock(text, caption) {
  const language = caption.split(" ")[0].toLowerCase();
  const copy = element("button", ["Copy"], { className: "copy", type: "button" });
  return element("figure", [
    element("figcaption", [element("span", [caption]), copy]),
    element("pre", [element("code", colour(text, language))], { dir: "ltr" }),
  ]);
}
