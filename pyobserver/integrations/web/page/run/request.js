// What the model was asked in one turn.

import { h } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { resource } from "../lib/resources.js";
import { each } from "../parts/more.js";
import { failure, notice } from "../parts/notices.js";
import { inline, text } from "../parts/text.js";

const message = ({ role, content }) => h("div.message", h("p.label", inline(role) || "message"), text(content));

const folded = (name, value) => value && h("details", { key: name }, h("summary", name), text(value));

export function request({ system, tools, params, incomplete, kept, messages, whole }) {
  const open = isOpen(whole);
  const all = open ? resource(whole) : null;
  return [
    incomplete && notice("warn", "This request builds on one that was missed, so it is incomplete."),
    folded("System prompt", system), tools?.text !== "[]" && folded("Tools", tools), folded("Parameters", params),
    kept > 0 && !incomplete && h("button.link.more", { "aria-expanded": open, onclick: () => setOpen(whole, !open) },
      `${open ? "Hide" : "Show"} ${counted(kept, "earlier message")}`),
    failure(all?.error),
    each(all?.data ?? messages, "messages", message),
  ];
}
