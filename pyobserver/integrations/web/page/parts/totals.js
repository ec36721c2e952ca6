// The sums of the runs that match the filters.

import { address, toQuery } from "../lib/address.js";
import { get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, counted, duration, totalCost } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { asParams, RUN_FILTERS } from "./filters.js";
import { dotted } from "./notices.js";

export function series() {
  const filters = address.pick(RUN_FILTERS);
  const load = ({ signal }) => get(`api/series${toQuery(asParams(filters))}`, signal);
  return resource(`series ${toQuery(filters)}`, { load });
}

const outcomeCounts = (outcomes, names) =>
  dotted(...names.map((name) => outcomes[name] > 0 && `${count(outcomes[name])} ${name}`));

const tile = (name, figure, note) => h("div", h("dt", name), h("dd.figure", figure), h("dd.note", note));

// The tiles keep their room while the sums load, so that the list below does not jump.
export function totals(sums = { outcomes: {} }) {
  const percentiles = (name, { p50, p99 } = {}) => tile(name, duration(p50), p99 != null && `p99 ${duration(p99)}`);
  return h("dl.totals.card",
    tile("Runs", count(sums.runs), outcomeCounts(sums.outcomes, ["running"])),
    tile("Failed", count(sums.outcomes.failure), outcomeCounts(sums.outcomes, ["cancelled", "lost"])),
    tile("Tool calls", count(sums.calls), sums.failed_calls > 0 && `${count(sums.failed_calls)} failed`),
    tile("Tokens in", count(sums.input_tokens)),
    tile("Tokens out", count(sums.output_tokens)),
    tile("Cost", totalCost(sums), sums.unpriced_calls > 0 && counted(sums.unpriced_calls, "unpriced call")),
    percentiles("Duration p50", sums.duration_ms),
    percentiles("First token p50", sums.first_token_ms));
}
