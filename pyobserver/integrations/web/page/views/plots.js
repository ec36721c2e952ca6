// Tokens, cost, latency and errors over time, and the totals of each model and tool.

import { h } from "../lib/dom.js";
import { compact, cost, count, duration, roughCost, totalCost } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { chart } from "../parts/chart.js";
import { filterBar, RUN_FILTERS, runFilters } from "../parts/filters.js";
import { empty, waitingFor } from "../parts/notices.js";
import { rate } from "../parts/rate.js";
import { table } from "../parts/table.js";
import { inline } from "../parts/text.js";
import { series, totals } from "../parts/totals.js";

const line = (name, tone, of) => ({ name, tone, of });
const outcome = (name, tone) => line(name, tone, (sums) => sums.outcomes[name]);
const percentiles = (field) =>
  [line("p50", "live", (sums) => sums[field].p50), line("p99", "tool", (sums) => sums[field].p99)];

const COUNTS = { format: count, axis: compact };
const TIMES = { format: duration, isStacked: false };
const CHARTS = [
  ["Runs", [
    outcome("success", "good"), outcome("failure", "bad"), outcome("cancelled", "warn"),
    outcome("lost", "plain"), outcome("running", "live"),
  ], COUNTS],
  ["Errors", [
    line("failed runs", "bad", (sums) => sums.outcomes.failure),
    line("failed or refused calls", "tool", (sums) => sums.failed_calls),
  ], COUNTS],
  ["Tokens", [
    line("in", "live", (sums) => sums.input_tokens), line("out", "tool", (sums) => sums.output_tokens),
  ], COUNTS],
  ["Cost", [line("priced calls", "good", (sums) => sums.cost)], { format: cost, axis: roughCost }],
  ["Run duration", percentiles("duration_ms"), TIMES],
  ["Time to first token", percentiles("first_token_ms"), TIMES],
];

const nameOf = (row) => h("span.clip", inline(row.name));
const MODELS = [
  ["Model", "main", nameOf],
  ["Calls", "number short", (row) => count(row.calls)],
  ["Tokens in", "number", (row) => count(row.input_tokens)],
  ["Tokens out", "number spare", (row) => count(row.output_tokens)],
  ["Cost", "number", totalCost],
];
const TOOLS = [
  ["Tool", "main", nameOf],
  ["Calls", "number short", (row) => count(row.calls)],
  ["Errors", "number short", (row) => count(row.errors)],
  ["p50", "number", (row) => duration(row.duration_ms.p50)],
  ["p99", "number spare", (row) => duration(row.duration_ms.p99)],
];

function breakdown(title, columns, byName = {}) {
  const rows = Object.entries(byName).map(([name, row]) => ({ ...row, name }));
  return rows.length > 0 && h("section.card.titled", { key: title },
    h("header", h("h2", title), h("span.muted", "Of all runs, whatever the filters")), table(title, columns, rows));
}

export function plots() {
  const [sums, stats] = [series(), resource("api/stats").data];
  const charts = () => (sums.data.total.runs
    ? h("div.grid", CHARTS.map(([title, lines, options]) => chart(title, sums.data, lines, options)))
    : empty("No runs to plot", "Change the filters, or wait for an agent to start one."));
  return h("div.column.flowing",
    filterBar(RUN_FILTERS, null, runFilters()),
    totals(),
    rate(),
    sums.data ? charts() : waitingFor(sums),
    h("div.grid.breakdowns", breakdown("Models", MODELS, stats?.models), breakdown("Tools", TOOLS, stats?.tools)));
}
