// The calls that wait for a person, each with its whole input above the buttons.

import { linkTo } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { zonedTime } from "../lib/format.js";
import { resource, whileShown } from "../lib/resources.js";
import { server } from "../lib/server.js";
import { commandForm, commandState } from "../parts/command.js";
import { badge, empty, facts, failure, notice, waitingFor } from "../parts/notices.js";
import { exact, inline, text } from "../parts/text.js";

const ANSWERS = [
  { label: "Reject", kind: "danger", path: "api/reject", done: "rejected" },
  { label: "Approve", kind: "primary", path: "api/approve", done: "approved" },
];

const SILENT = "its agent does not answer";
const TONES = { approved: "good", [SILENT]: "warn" };

export const pending = () => resource("api/pending", { renew: "always" });

function card(question, known) {
  const state = commandState(question.id);
  const run = inline(question.run_id);
  const standing = state.done ?? known;
  const isAnswerable = standing === "waiting" || standing === SILENT;
  return h("article.question.card.stack", { key: question.id, tabindex: -1, class: !isAnswerable && "is-over" },
    h("header", h("h2", h("code", exact(question.tool))),
      h("span", { role: "status" }, badge(standing, TONES[standing]))),
    facts({
      "Why it asks": inline(question.reason),
      Run: question.run_key ? h("a", { href: linkTo("runs", { run: question.run_key }) }, run) : run,
      "Call id": inline(question.call_id),
      Deadline: question.deadline_at ? zonedTime(question.deadline_at) : "None",
    }),
    text(question.input, "exact") ?? notice("plain", "The call has no input."),
    commandForm(state, { id: question.id }, ANSWERS),
    !isAnswerable && failure(state.error));
}

export function approvals() {
  if (server.status?.control === false) {
    return empty("Control is off", "Start the server with ", h("code", "--control"), " to answer calls here.");
  }
  if (!server.status) return waitingFor(server);
  const answer = pending();
  if (!answer.data) return waitingFor(answer);
  // A card stays in its place and new ones come last, so no other call can slide under a click.
  const shown = whileShown("questions", () => new Map());
  for (const question of answer.data.items) if (!shown.has(question.id)) shown.set(question.id, question);
  const { items, is_whole, problems } = answer.data;
  const waiting = new Set(items.map(({ id }) => id));
  // Only an answer from every agent shows that a call is over.
  const over = whileShown("over", () => new Set());
  for (const id of shown.keys()) if (is_whole && !waiting.has(id)) over.add(id);
  const standingOf = ({ id }) => (waiting.has(id) ? "waiting" : over.has(id) ? "no longer waiting" : SILENT);
  // The notices come last for the same reason as new cards.
  return h("div.column.flowing.narrow",
    [...shown.values()].map((question) => card(question, standingOf(question))),
    problems.map((problem) => notice("warn", "Waiting calls may be absent here: ", inline(problem))),
    !shown.size && !problems.length
      && empty("No call is waiting", "One appears here when a gate asks through ", h("code", "RemoteConfirm"), "."));
}
