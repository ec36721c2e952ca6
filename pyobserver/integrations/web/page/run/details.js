// All that is known of the chosen row: a run as a conversation, one turn, one call or a gap.

import { linkTo, linkWith } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count, counted, duration, time, totalCost, zonedTime } from "../lib/format.js";
import { server } from "../lib/server.js";
import { each, itemsOf } from "../parts/more.js";
import { badge, dotted, facts, notice, waitingFor } from "../parts/notices.js";
import { gist, inline, text } from "../parts/text.js";
import { liveText } from "./live.js";
import { request } from "./request.js";
import { pathTo } from "./rows.js";
import { unusualStop } from "./tree.js";

const part = (title, content) => content && h("section.stack", { key: title }, h("h4.label", title), content);
const listed = (title, page, show) => page?.total > 0 && part(title, each(page, title.toLowerCase(), show));
const error = (value) => value && h("div.notice.bad", text(value));
const query = (turn) => turn.query && h("div.query", text(turn.query));
const linkToRow = (path, step) => linkWith({ at: pathTo(path, step) });

const spending = ({ usage, ...turn }) => [
  usage.input_tokens != null && ` · ${count(usage.input_tokens)} in`,
  usage.output_tokens != null && ` · ${count(usage.output_tokens)} out`,
  turn.cost != null && ` · ${totalCost(turn)}`,
];

const WARNINGS = /^(budget|loop|fallback)\./;

const note = ({ at, kind, data, cut }) =>
  h("details.note",
    h("summary.clip", time(at).slice(11), " ", h("b", { class: WARNINGS.test(kind) && "warn" }, inline(kind)), " ",
      cut && badge("cut by the hub", "warn"), " ", gist(data)),
    text(data, "code"));

// What a reader of the turn's text must know: that it was cut short, or may have holes.
function flaws(turn, gaps) {
  const missed = gaps.filter((gap) => gap.turn === turn.index).reduce((sum, gap) => sum + gap.missed, 0);
  return [unusualStop(turn), missed > 0 && badge(`${counted(missed, "event")} missed`, "warn")]
    .map((mark) => mark && [" ", mark]);
}

const callLink = (path) => (call, position) =>
  h("a.call", { href: linkToRow(path, `c${position}`) },
    h("code.tool", inline(call.tool)), h("code.clip.muted", gist(call.input)),
    call.outcome === "running" && h("span.clip", gist(call.progress)), badge(call.outcome));

const runLink = (run) =>
  h("a.call", { href: linkWith({ run: run.key, at: "" }) },
    h("span.clip", dotted(zonedTime(run.began_at), inline(run.query))), badge(run.outcome));

const replies = (turn, live) => each(turn.replies, "replies", (reply) => {
  const thinking = live(turn, reply, "thinking");
  return [
    thinking && h("div.thinking", h("p.label", "Thinking"), text(thinking)),
    h("div.reply", { class: reply.streaming && "is-streaming" }, text(live(turn, reply, "text"))),
  ];
});

function ofRun({ id, parent, whole, answer }) {
  if (!whole) return waitingFor(answer);
  const { run } = whole;
  const live = liveText(run);
  const gaps = itemsOf(whole.gaps).items;
  const exchange = (turn) => h("article.exchange.stack", { key: turn.index },
    h("h4.label", h("a", { href: linkToRow(id, `t${turn.index}`) }, `Turn ${turn.index}`), spending(turn),
      flaws(turn, gaps)),
    query(turn), replies(turn, live), each(turn.calls, "calls", callLink(pathTo(id, `t${turn.index}`))),
    each(turn.notes, "events", note), error(turn.error));
  return [
    h("header", h("h3", parent ? "Sub-agent" : "Conversation"), parent && badge(run.outcome)),
    parent && facts({
      Id: h("a", { href: linkWith({ run: run.key, at: "" }) }, inline(run.id)), Duration: duration(run.duration_ms),
      "Tokens in": count(run.usage.input_tokens), "Tokens out": count(run.usage.output_tokens),
      Cost: totalCost(run), "Stop reason": inline(run.stop_reason),
    }),
    error(whole.error),
    each(whole.turns, "turns", exchange),
    listed("Calls outside a turn", whole.calls, callLink(id)),
    listed("Other events", whole.notes, note),
    listed("Events after its end", whole.late, note),
    part("Metadata", text(whole.metadata, "code")),
    listed("Other runs with this id", whole.namesakes, runLink),
  ];
}

function ofTurn({ id, item: turn, whole: { run } }) {
  const { usage } = turn;
  const ifAny = (tokens) => tokens > 0 && count(tokens);
  return [
    h("header", h("h3", `Turn ${turn.index}`)),
    facts({
      Model: inline(turn.model), Began: zonedTime(turn.began_at), Duration: duration(turn.duration_ms),
      "First token": duration(turn.first_token_ms), "Tokens in": count(usage.input_tokens),
      "From the cache": ifAny(usage.cached_input_tokens), "To the cache": ifAny(usage.cache_write_tokens),
      "Tokens out": count(usage.output_tokens), Reasoning: ifAny(usage.reasoning_tokens),
      Cost: totalCost(turn), "Stop reason": inline(turn.stop_reason),
    }),
    error(turn.error),
    part("Query", query(turn)),
    part("Request", turn.request && request(turn.request)),
    listed("Failed attempts", turn.attempts, (attempt) => error(attempt ?? { text: "It gave no error." })),
    part("Reply", [replies(turn, liveText(run)), !turn.replies.total && h("p.muted", "None was seen.")]),
    listed("Calls", turn.calls, callLink(id)),
    listed("Other events", turn.notes, note),
  ];
}

const decision = ({ verdict, reason, rule, actor, decided_by }) =>
  h("div.decision",
    h("p", badge(verdict), " ", h("span.muted", dotted(
      decided_by && ["decided by ", h("b", inline(decided_by))],
      rule && ["rule ", inline(rule)],
      actor && ["asked by ", inline(actor)]))),
    text(reason));

function ofCall({ item: call }) {
  const canAnswer = call.outcome === "waiting" && server.status?.control;
  return [
    h("header", h("h3", h("code", inline(call.tool) || "(no name)")), badge(call.outcome)),
    facts({ Began: zonedTime(call.began_at), Duration: duration(call.duration_ms), "Call id": inline(call.call_id) }),
    canAnswer && notice("warn", "It waits for an answer. ", h("a", { href: linkTo("approvals") }, "Go to the approvals")),
    part("Input", text(call.input, "code") ?? h("p.muted", "None was seen.")),
    part("Latest progress", text(call.progress)),
    listed("Decisions", call.decisions, decision),
    part("Output", text(call.output, "code") ?? h("p.muted", "None was seen.")),
  ];
}

const ofGap = ({ item }) => [
  h("header", h("h3", `${counted(item.missed, "event")} missed`)),
  h("p", `They were lost just before ${zonedTime(item.at)}, and may belong to any run of the same producer.`),
];

const KINDS = { run: ofRun, turn: ofTurn, call: ofCall, gap: ofGap, more: () => waitingFor({}) };

export const details = (row) =>
  h("section.details.stack", {
    key: row.id, tabindex: 0, "aria-label": "Details",
    class: row.whole?.run.outcome === "running" && (row.kind === "run" ? "follows from-end" : "follows"),
  }, KINDS[row.kind](row));
