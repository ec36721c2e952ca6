// Every tool call, with what the gate decided, who decided it and why.

import { linkTo } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { duration, shortId, time, words, ZONE, zonedTime } from "../lib/format.js";
import { isOpen, setOpen } from "../lib/opened.js";
import { server } from "../lib/server.js";
import { choice, filterBar, seenChoice, TIME_FILTERS, timeRange, typed } from "../parts/filters.js";
import { listing } from "../parts/listing.js";
import { badge, dotted, empty, facts } from "../parts/notices.js";
import { table } from "../parts/table.js";
import { gist, inline, text } from "../parts/text.js";

const NAMES = ["outcome", "verdict", "tool", "actor", "session", "run_id", ...TIME_FILTERS];

const keyOf = (call) => JSON.stringify([call.began_at, call.run_id, call.turn, call.call_id, call.tool]);
const deciders = (call) => [inline(call.decided_by), call.rule && ["rule ", inline(call.rule)]];

function runLink({ run_key, run_id, turn }) {
  const name = h("code", inline(shortId(run_id ?? "")));
  if (!run_key) return run_id && name;
  return h("a", { href: linkTo("runs", { run: run_key, at: turn == null ? "" : `t${turn}` }) }, name);
}

function describe(call) {
  const open = isOpen(keyOf(call));
  return [
    h("button.main-link.clip.disclosure", { "aria-expanded": open, onclick: () => setOpen(keyOf(call), !open) },
      h("code", inline(call.tool) || "(no name)")),
    h("small.clip", h("code", gist(call.input))),
    h("small.clip.when-narrow", dotted(...deciders(call), gist(call.reason))),
  ];
}

const COLUMNS = [
  ["Call", "main", describe],
  ["Outcome", "outcome", (call) => badge(call.outcome)],
  ["Verdict", "name short-name when-widest", (call) => h("span.clip", inline(words(call.verdict ?? "")))],
  ["Decided by", "name when-wide", (call) => h("span.clip", dotted(...deciders(call)))],
  ["Reason", "reason when-wide", (call) => h("span.clip", gist(call.reason))],
  ["Asked by", "name short-name when-widest", (call) => h("span.clip", inline(call.actor))],
  [`Began (${ZONE})`, "time when-wide", (call) => time(call.began_at)],
];

const details = (call) => isOpen(keyOf(call)) && h("div.stack",
  facts({
    Began: zonedTime(call.began_at), Duration: duration(call.duration_ms), Run: runLink(call),
    Session: inline(call.session_id), "Call id": inline(call.call_id), "Asked by": inline(call.actor),
    Surface: inline(call.surface), "Decided by": inline(call.decided_by), Rule: inline(call.rule),
    Verdicts: call.verdicts.length > 0 && call.verdicts.map((verdict) => [badge(verdict), " "]),
    "Digest of the input": inline(call.args_digest),
  }),
  [["Reason", call.reason, "prose"], ["Input", call.input, "code"], ["Output", call.output, "code"]]
    .map(([name, value, style]) => value && h("div", { key: name }, h("p.label", name), text(value, style))));

export const audit = () =>
  h("div.column",
    filterBar(NAMES, null, [
      choice("outcome", "Outcome", server.status?.call_outcomes ?? []), seenChoice("verdict", "Verdict", words),
      typed("tool", "Tool", "Such as delete_*"), typed("actor", "Asked by", "Whole name"),
      typed("session", "Session", "Whole id"), typed("run_id", "Run", "Whole id"), timeRange(),
    ]),
    listing({
      path: "api/calls", names: NAMES, noun: "call", timeOf: (call) => call.began_at,
      show: (items) => table("Tool calls", COLUMNS, items, { keyOf, below: details }),
      whenNone: empty("No tool calls yet", "Each appears here with what the gate decided."),
    }));
