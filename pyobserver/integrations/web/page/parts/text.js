// Shows users' text and values: in their own direction, and whole on request.

import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { resource } from "../lib/resources.js";
import { failure } from "./notices.js";

const BIDI_CONTROL = /(\p{Bidi_Control})/u;
const INVISIBLE = /((?![ \n\t])[\p{Cc}\p{Cf}\p{Cs}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
const RIGHT_TO_LEFT = /([\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]+)/u;
// The text is never parsed, since that would round large integers and fail on a cut value.
const JSON_TOKEN = /"[^"\\]*(?:\\.?[^"\\]*)*"?|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s"{}[\],:]+/gs;
const MOST_COLOURED_CHARS = 30_000;
const DEEPEST_INDENT = 20;

const splitOn = (pattern, text, match, rest = (piece) => piece) =>
  text.split(pattern).map((piece, index) => (index % 2 ? match(piece) : rest(piece)));

const codePoint = (character) =>
  h("span.code-point", `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`);

const withControlsShown = (text) => splitOn(BIDI_CONTROL, text, codePoint);

// A name or a short line, which cannot reorder what stands around it.
export const inline = (text) => text && h("bdi", withControlsShown(text));

// Every character is visible, and the words stand from left to right in the order of their bytes.
export const exact = (text) =>
  splitOn(INVISIBLE, text, codePoint, (rest) => splitOn(RIGHT_TO_LEFT, rest, (word) => h("bdi", word)));

function indented(json, showToken) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  return (json.match(JSON_TOKEN) ?? []).map((token, index, tokens) => {
    const [opens, closes] = [token === "{" || token === "[", token === "}" || token === "]"];
    depth += opens - closes;
    if (opens || token === ",") return token + newLine();
    if (closes) return newLine() + token;
    return token === ":" ? ": " : showToken(token, tokens[index + 1] === ":");
  });
}

function code({ text, is_json }, show) {
  if (!is_json) return show(text);
  if (text.length > MOST_COLOURED_CHARS) return show(indented(text, (token) => token).join(""));
  return indented(text, (token, isKey) => {
    if (!token.startsWith('"')) return h("span.literal", token);
    const [, inside, end] = /^"(.*?)("?)$/s.exec(token);
    return h(isKey ? "span.name" : "span.string", '"', h(show === exact ? "span" : "bdi", show(inside)), end);
  });
}

const STYLES = {
  prose: (value) => (value.is_json ? STYLES.code(value) : h("div.prose", { dir: "auto" }, value.text)),
  code: (value) => h(value.is_json ? "pre" : "pre.plain", code(value, withControlsShown)),
  exact: (value) => h("pre", code(value, exact)),
};

const described = new WeakMap();

function body(value, style) {
  if (!described.has(value)) described.set(value, STYLES[style](value));
  return described.get(value);
}

// A value of the same length is taken to be the same, so that a large one is fetched once.
const wholeOf = ({ more, chars }) =>
  resource(`${more} ${chars}`, { renew: "never", load: ({ signal }) => get(more, signal) });

// A Text of the API, in the style "prose", "code" or "exact". If the reader has `seen` more of it
// than its start, it begins unfolded.
export function text(value, style = "prose") {
  if (!value) return null;
  const open = value.more && isOpen(value.more, Boolean(value.seen));
  const whole = open ? wholeOf(value) : null;
  const label = open ? "Show less" : `Show all ${counted(value.chars, "character")}`;
  return h("div.value", { class: value.more && !whole?.data && "is-cut" },
    body(whole?.data ?? ((open && value.seen) || value), style),
    value.more && h("button.link", { "aria-expanded": open, onclick: () => setOpen(value.more, !open) }, label),
    failure(whole?.error));
}

// The start of a Text, for one line. The stylesheet ends a longer one with an ellipsis.
export function gist(value) {
  const start = value?.text.slice(0, 200);
  return value && inline(start + (value.more || start !== value.text ? "…" : ""));
}
