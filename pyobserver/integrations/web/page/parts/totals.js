// The totals of `stats`, or with a filter, the sums of the runs that it keeps.

import { address, toQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, counted, duration, totalCost } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { asParams, isFiltered, RUN_FILTERS } from "./filters.js";
import { dotted } from "./notices.js";

export function series() {
  const filters = address.pick(RUN_FILTERS);
  const load = ({ signal }) => get(`api/series${toQuery(asParams(filters))}`, signal);
  return resource(`series ${toQuery(filters)}`, { load });
}

// A sum of `stats` is 0 where no model call has reported that count.
const known = (stats, name) => (Object.values(stats.models).some((model) => model[name] != null) ? stats[name] : null);

function allSums() {
  const stats = resource("api/stats").data;
  return stats && {
    ...stats, calls: stats.tool_calls, failed_calls: stats.tool_errors, duration_ms: stats.run_duration_ms,
    input_tokens: known(stats, "input_tokens"), output_tokens: known(stats, "output_tokens"),
  };
}

const outcomeCounts = (outcomes, names) =>
  dotted(...names.map((name) => outcomes[name] > 0 && `${count(outcomes[name])} ${name}`));

const tile = (name, figure, note) => h("div", h("dt", name), h("dd.figure", figure), h("dd.note", note));

// The tiles keep their room while the sums load, so that the list below does not jump.
export function totals() {
  const sums = (isFiltered(RUN_FILTERS) ? series().data?.total : allSums()) ?? { outcomes: {} };
  const unpriced = sums.unpriced_calls > 0 && counted(sums.unpriced_calls, "unpriced call");
  const percentiles = (name, { p50, p99 } = {}) => tile(name, duration(p50), p99 != null && `p99 ${duration(p99)}`);
  return h("dl.totals.card",
    tile("Runs", count(sums.runs), outcomeCounts(sums.outcomes, ["running"])),
    tile("Failed", count(sums.outcomes.failure), outcomeCounts(sums.outcomes, ["cancelled", "lost"])),
    tile("Tool calls", count(sums.calls), sums.failed_calls > 0 && `${count(sums.failed_calls)} failed or refused`),
    tile("Tokens in", count(sums.input_tokens)),
    tile("Tokens out", count(sums.output_tokens)),
    tile("Cost", totalCost(sums), dotted(address.get("model") && "of all their models", unpriced)),
    percentiles("Duration p50", sums.duration_ms),
    percentiles("First token p50", sums.first_token_ms));
}
