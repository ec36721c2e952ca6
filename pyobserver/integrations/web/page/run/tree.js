// Draws a run's rows on a time axis, and moves among them by the keys of a tree.

import { go, linkWith } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { counted, duration } from "../lib/format.js";
import { setOpen } from "../lib/opened.js";
import { focusNext } from "../lib/screen.js";
import { serverNow } from "../lib/server.js";
import { showAllLabel } from "../parts/more.js";
import { badge, toneOf } from "../parts/notices.js";
import { gist, inline } from "../parts/text.js";
import { took } from "../parts/took.js";
import { startOf } from "./rows.js";

// A run of an old ledger may never end, and its axis should not stretch to today.
const LONGEST_SILENCE_MS = 600e3;
const DEEPEST_INDENT = 8;
const PLURALS = { turn: "turns", call: "calls", run: "sub-agents", gap: "gaps" };
const USUAL_STOPS = new Set(["end_turn", "stop", "tool_use", "tool_calls", "completed"]);

const isCutOff = ({ kind, item, whole }) => kind === "turn" && item.success == null && whole.run.outcome === "lost";

// What has no end lasted at least until its last event, and a call until that of its run.
function endOf({ item, whole }) {
  if (item.ended_at != null) return item.ended_at;
  if (item.duration_ms != null) return startOf(item) + item.duration_ms;
  return Math.max(startOf(item), item.last_at ?? (item.outcome === "unfinished" ? whole.run.last_at : 0));
}

function isGoing({ kind, item, whole }) {
  if (kind === "turn") return whole.run.outcome === "running" && item.success == null;
  return item.outcome === "running" || (item.outcome === "waiting" && whole.run.outcome === "running");
}

function axisOf(rows) {
  const times = rows.filter(({ item }) => startOf(item) != null).flatMap((row) => [startOf(row.item), endOf(row)]);
  const [start, latest] = [times.reduce((a, b) => Math.min(a, b)), times.reduce((a, b) => Math.max(a, b))];
  const isLive = rows.some(isGoing) && serverNow() - latest < LONGEST_SILENCE_MS;
  const end = isLive ? Math.max(serverNow(), latest) : latest;
  return { start, end, percent: (ms) => `${(100 * ms) / (end - start || 1)}%` };
}

export const unusualStop = ({ stop_reason, outcome }) =>
  stop_reason !== outcome && !USUAL_STOPS.has(stop_reason?.toLowerCase()) && badge(stop_reason, "warn");

const LABELS = {
  run: ({ item, parent }) => [
    h("span.clip", h("b", parent ? "Sub-agent " : "Run"), parent && inline(item.query || item.id)),
    parent && item.outcome !== "success" && badge(item.outcome), unusualStop(item),
  ],
  turn: ({ kind, item, whole }) => [
    h("span.clip", h("b", `Turn ${item.index} `), h("span.muted", inline(item.model))),
    item.attempts.total > 0 && badge(counted(item.attempts.total, "failed attempt"), "bad"),
    item.error && item.stop_reason !== "cancelled" && badge("error"), unusualStop(item),
    isCutOff({ kind, item, whole }) && badge("cut off", "warn"),
  ],
  call: ({ item }) => [
    h("span.clip", h("code", inline(item.tool) || "(no name)"),
      item.outcome === "running" && item.progress && h("span.muted", " ", gist(item.progress))),
    item.outcome !== "ok" && badge(item.outcome),
  ],
  gap: ({ item }) => h("span.clip.warn", `${counted(item.missed, "event")} missed`),
  more: ({ item, of }) => h("span.clip.live", showAllLabel(item, PLURALS[of])),
};

function toneOfRow(row) {
  const { kind, item } = row;
  if (kind === "gap" || isCutOff(row)) return "warn";
  if (kind === "turn") return item.error ? "bad" : "live";
  const tone = toneOf(item.outcome);
  return tone === "bad" || tone === "warn" ? tone : { run: "plain", call: "tool" }[kind];
}

// The pale start of a turn's bar is its wait for the first token.
function bar(row, { start, end, percent }) {
  const from = startOf(row.item);
  if (from == null) return null;
  const length = Math.max((isGoing(row) ? end : endOf(row)) - from, 0);
  const wait = row.kind === "turn" && length ? Math.min((row.item.first_token_ms ?? 0) / length, 1) : 0;
  const style = `left: ${percent(from - start)}; width: ${percent(length)}; --wait: ${100 * wait}%`;
  return h("i.span", { class: `${toneOfRow(row)} ${isGoing(row) ? "is-going" : ""}`, style });
}

function choose(row) {
  focusNext("[role=treeitem][aria-selected=true]");
  go(linkWith({ at: row.id }), { replace: true });
}

function fold(row, open) {
  if (!open) choose(row);
  setOpen(`row ${row.id}`, open);
}

function onKey(event, rows, row) {
  const index = rows.indexOf(row);
  const step = (target) => target && choose(target);
  const action = {
    ArrowDown: () => step(rows[index + 1]),
    ArrowUp: () => step(rows[index - 1]),
    Home: () => step(rows[0]),
    End: () => step(rows.at(-1)),
    ArrowRight: () => (row.isExpanded === false ? fold(row, true) : row.isExpanded && step(rows[index + 1])),
    ArrowLeft: () => (row.isExpanded ? fold(row, false) : step(row.parent)),
    Enter: () => focusNext(".details"),
  }[event.key];
  if (!action || event.altKey || event.metaKey) return;
  event.preventDefault();
  action();
}

export function tree(rows, chosen) {
  const axis = axisOf(rows);
  const line = (row) => h("div.tree-row", {
    key: row.id, role: "treeitem", class: `of-${row.kind}`, tabindex: row === chosen ? 0 : -1,
    "aria-level": row.depth + 1, "aria-selected": row === chosen, "aria-expanded": row.isExpanded,
    onclick: ({ target }) => (target.matches("[aria-expanded] .twisty") ? fold(row, !row.isExpanded) : choose(row)),
  },
  h("span.row-label", { style: `--depth: ${Math.min(row.depth, DEEPEST_INDENT)}` }, h("i.twisty"), LABELS[row.kind](row)),
  h("span.track", bar(row, axis)),
  h("span.length", row.kind !== "more" && row.kind !== "gap" && took(row.item, isGoing(row))));
  return h("div.tree",
    h("div.tree-row.axis", { "aria-hidden": true },
      h("span", "Step"),
      h("span.track", h("span", "0"), h("span", duration(axis.end - axis.start))),
      h("span.length", "Took")),
    h("div", {
      role: "tree", "aria-label": "Turns, calls and sub-agents", onkeydown: (event) => onKey(event, rows, chosen),
    }, rows.map(line)));
}
