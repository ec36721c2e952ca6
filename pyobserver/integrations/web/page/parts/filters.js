// The controls that narrow a list. Their values live in the address.

import { address, go, linkWith } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { isoTime, words, ZONE } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { resource } from "../lib/resources.js";
import { server, serverNow } from "../lib/server.js";

const TYPING_MS = 200;
const SPANS = new Map([
  ["15m", "Last 15 minutes"], ["1h", "Last hour"], ["24h", "Last 24 hours"], ["7d", "Last 7 days"], ["30d", "Last 30 days"],
]);

export const TIME_FILTERS = ["last", "since", "until"];
export const RUN_FILTERS = ["outcome", "model", "tool", "session", ...TIME_FILTERS];

const SPAN = /^(\d+)([mhd])$/;
const UNITS_MS = { m: 60e3, h: 3600e3, d: 86400e3 };

// The address's filters as the API takes them. A span such as "2h" is counted back from now.
export function asParams({ last, search, ...params }) {
  const [, number, unit] = SPAN.exec(last) ?? [];
  const span = unit && { since: Math.max(serverNow() - number * UNITS_MS[unit], 0) };
  return { ...params, search: search?.trim(), ...span };
}

const change = (values, options) => go(linkWith({ ...values, before: "" }), options);
const field = (label, control) => h("label.field", h("span", label), control);
const option = (value, label) => h("option", { key: value, value }, label);

// A value from the address is offered even if the server has not seen it.
export function choice(name, label, values, show = (value) => value) {
  const value = address.get(name);
  return field(label, h("select", { value, onchange: ({ target }) => change({ [name]: target.value }) },
    option("", "Any"),
    [...new Set([...values, value])].filter(Boolean).map((one) => option(one, show(one)))));
}

// A choice among the `models`, `tools` or `verdicts` that the server has seen.
export function seenChoice(name, label, show) {
  const seen = resource("api/stats").data?.[`${name}s`] ?? {};
  return choice(name, label, Object.keys(seen).filter((one) => one !== "(unknown)").sort(), show);
}

export function typed(name, label, placeholder) {
  const apply = (input) => {
    clearTimeout(input.timer);
    if (!input.isConnected || input.value === address.get(name)) return;
    // Back then undoes the whole word, and not its last letter.
    change({ [name]: input.value }, { replace: Boolean(address.get(name) && input.value) });
  };
  return h("label.field", { class: name }, h("span", label), h("input", {
    type: "search", dir: "auto", placeholder, value: address.get(name), spellcheck: "false",
    onchange: ({ target }) => apply(target),
    oninput: ({ target }) => {
      clearTimeout(target.timer);
      target.timer = setTimeout(apply, TYPING_MS, target);
    },
  }));
}

// The field shows whole seconds, so an end takes in all of its last second.
function moment(name, label, extraMs) {
  const value = address.get(name) && isoTime(Number(address.get(name))).slice(0, 19);
  const onchange = ({ target }) => change({ [name]: target.value && Date.parse(`${target.value}Z`) + extraMs });
  return field(`${label} (${ZONE})`, h("input", { type: "datetime-local", step: 1, value, onchange }));
}

export function timeRange() {
  const isCustom = Boolean(address.get("since") || address.get("until")) || isOpen("custom time");
  const onchange = ({ target: { value } }) => {
    change({ last: value === "custom" ? "" : value, since: "", until: "" });
    setOpen("custom time", value === "custom");
  };
  const last = SPAN.test(address.get("last")) ? address.get("last") : "";
  const spans = [...new Set([...SPANS.keys(), last])].filter(Boolean);
  return [
    field("Time", h("select", { value: isCustom ? "custom" : last, onchange },
      option("", "All time"), spans.map((name) => option(name, SPANS.get(name) ?? `Last ${name}`)),
      option("custom", "From, to…"))),
    isCustom && [moment("since", "From", 0), moment("until", "To", 999.999)],
  ];
}

export const runFilters = () => [
  choice("outcome", "Outcome", server.status?.run_outcomes ?? [], words),
  seenChoice("model", "Model"), seenChoice("tool", "Tool"), typed("session", "Session", "Whole id"), timeRange(),
];

export const isFiltered = (names) => names.some(address.get);

// Where room is short, the stylesheet folds `controls` away behind a button.
export function filterBar(names, first, controls) {
  const [open, active] = [isOpen("filters"), names.filter((name) => name !== "search" && address.get(name))];
  const cleared = Object.fromEntries([...names, "before"].map((name) => [name, ""]));
  return h("div.filters", { role: "search", class: open && "is-open" },
    first,
    h("button.fold", { "aria-expanded": open, onclick: () => setOpen("filters", !open) },
      "Filters", active.length > 0 && h("span.count", active.length)),
    h("div.controls", controls, isFiltered(names) && h("a.button", { href: linkWith(cleared) }, "Clear")));
}
