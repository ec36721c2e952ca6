// The list of runs, and beside it the chosen run.

import { address, linkWith } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count, counted, duration, shortId, time, totalCost, ZONE } from "../lib/format.js";
import { focusNext } from "../lib/screen.js";
import { server } from "../lib/server.js";
import { filterBar, isFiltered, RUN_FILTERS, runFilters, typed } from "../parts/filters.js";
import { listing } from "../parts/listing.js";
import { badge, dotted, empty } from "../parts/notices.js";
import { rate } from "../parts/rate.js";
import { table } from "../parts/table.js";
import { inline } from "../parts/text.js";
import { took } from "../parts/took.js";
import { totals } from "../parts/totals.js";
import { followButton, keepFollowing } from "../run/following.js";
import { runPane } from "../run/pane.js";

const NAMES = ["search", "id", ...RUN_FILTERS];

const isChosen = (run) => run.key === address.get("run");

function describe(run) {
  const { match } = run;
  const at = match?.turn == null ? "" : `t${match.turn}`;
  const link = {
    href: linkWith({ run: run.key, at }), dir: "auto", "data-run": run.key, "aria-current": isChosen(run),
    onclick: () => focusNext(".run"),
  };
  return [
    h("a.main-link.clip", link, run.query || run.id),
    h("small.clip.when-wide", dotted(
      h("code", inline(shortId(run.id))), run.parent_run_id && "sub-agent", inline(run.session_id),
      run.missed > 0 && h("span.warn", `${counted(run.missed, "event")} missed`),
      run.error && h("span.bad", inline(run.error)))),
    h("small.clip.when-narrow", dotted(time(run.began_at), run.duration_ms != null && duration(run.duration_ms))),
    match && h("small.match", { dir: "auto" }, match.before, h("mark", match.text), match.after),
  ];
}

const COLUMNS = [
  ["Run", "main", describe],
  ["Outcome", "outcome", (run) => badge(run.outcome)],
  [`Began (${ZONE})`, "time when-wide", (run) => time(run.began_at)],
  ["Model", "name when-widest", (run) => h("span.clip", inline(run.models.join(", ")))],
  ["Turns", "number short when-widest", (run) => count(run.turns)],
  ["Calls", "number short when-widest", (run) => count(run.calls)],
  ["Tokens in", "number when-wide", (run) => count(run.usage.input_tokens)],
  ["Tokens out", "number when-wide", (run) => count(run.usage.output_tokens)],
  ["Cost", "number when-wide", totalCost],
  ["Duration", "number when-wide", (run) => took(run, run.outcome === "running")],
];

const noRuns = (absentHub) => empty("No runs yet", absentHub
  ? ["No hub named ", h("code", inline(absentHub)), " is open. If you meant a folder, serve it as ",
    h("code", "./", inline(absentHub)), "."]
  : "They appear here as soon as an agent starts one.");

export function runs() {
  const key = address.get("run");
  keepFollowing();
  return [
    h("div.column", { class: key && "beside-run" },
      filterBar(NAMES, typed("search", "Search", "Prompts, replies, calls, ids"), runFilters()),
      // The server does not sum up a search.
      !key && !address.get("search") && !address.get("id") && totals(),
      !isFiltered(NAMES) && rate(),
      listing({
        path: "api/runs", names: NAMES, noun: "run", timeOf: (run) => run.began_at,
        show: (items) => table("Runs", COLUMNS, items, { keyOf: (run) => run.key, isChosen }),
        whenNone: noRuns(server.status?.absent_hub), action: !key && followButton(),
      })),
    key && runPane(key),
  ];
}
