// The list of sessions. Each leads to its runs.

import { address, linkTo } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count, time, totalCost, ZONE } from "../lib/format.js";
import { filterBar, RUN_FILTERS, runFilters } from "../parts/filters.js";
import { listing } from "../parts/listing.js";
import { badge, empty, toneOf } from "../parts/notices.js";
import { table } from "../parts/table.js";
import { inline } from "../parts/text.js";

const describe = ({ id, query }) => [
  h("a.main-link.clip", { href: linkTo("runs", { ...address.pick(RUN_FILTERS), session: id }) }, inline(id)),
  h("small.clip", inline(query)),
];

const outcomes = (session) => Object.entries(session.outcomes).map(([name, runs]) =>
  runs > 0 && [badge(`${count(runs)} ${name}`, toneOf(name)), " "]);

const COLUMNS = [
  ["Session", "main", describe],
  ["Runs", "number short", (session) => count(session.runs)],
  ["Outcomes", "outcomes when-wide", outcomes],
  [`Began (${ZONE})`, "time when-widest", (session) => time(session.began_at)],
  [`Latest (${ZONE})`, "time when-wide", (session) => time(session.latest_at)],
  ["Tokens in", "number when-widest", (session) => count(session.input_tokens)],
  ["Tokens out", "number when-widest", (session) => count(session.output_tokens)],
  ["Cost", "number", totalCost],
];

export const sessions = () =>
  h("div.column",
    filterBar(RUN_FILTERS, null, runFilters()),
    h("p.muted", "A session's sums include a sub-agent only if that was given the session's id too."),
    listing({
      path: "api/sessions", names: RUN_FILTERS, noun: "session", timeOf: (session) => session.latest_at,
      show: (items) => table("Sessions", COLUMNS, items, { keyOf: (session) => session.id }),
      whenNone: empty("No sessions yet", "A run joins one by ", h("code", "host.run(session_id=…)"), "."),
    }));
