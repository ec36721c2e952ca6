// Badges and short messages. Each says in words what its colour says.

import { h } from "../lib/dom.js";
import { words } from "../lib/format.js";

const TONES = new Map(Object.entries({
  good: ["success", "ok", "allowed", "confirmed", "executed"],
  bad: ["failure", "error", "refused", "denied", "rejected", "failed", "policy_failed"],
  warn: ["cancelled", "lost", "waiting", "stopped", "unfinished", "confirmation_requested"],
  live: ["running"],
}).flatMap(([tone, names]) => names.map((name) => [name, tone])));

export const toneOf = (name) => TONES.get(name) ?? "plain";

export const badge = (name, tone = toneOf(name)) =>
  name && h("span.badge", { class: tone }, h("bdi", TONES.has(name) ? words(name) : name));

export const notice = (tone, ...message) => h("p.notice", { class: tone }, message);

export const failure = (error) => error && h("p.notice.bad", { role: "alert" }, error.message);

export const empty = (title, ...advice) => h("div.empty", h("p.title", title), h("p", advice));

// Stands in for a resource that has no data yet.
export const waitingFor = ({ error }) =>
  (error && !error.mayPass ? failure(error) : h("div.empty.loading", h("p", error?.message ?? "Loading…")));

export const dotted = (...parts) => parts.filter(Boolean).map((part, index) => [index > 0 && " · ", part]);

// Pairs of a name and a value. A pair without a value is left out.
export const facts = (pairs) =>
  h("dl.facts", Object.entries(pairs).map(([name, value]) =>
    value && h("div", { key: name }, h("dt", name), h("dd", value))));
