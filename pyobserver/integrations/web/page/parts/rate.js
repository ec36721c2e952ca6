// The plot of output tokens per second, of all runs.

import { compact } from "../lib/format.js";
import { resource } from "../lib/resources.js";
import { chart } from "./chart.js";

const TITLE = "Tokens/s";
const LINES = [{ name: "tokens", tone: "tool", of: (point) => point.tokens }];
// The server counts by whole seconds.
const REST_MS = 700;

// Deltas leave the server's version as it is, so this is asked for again whatever that says.
// Until the first answer the plot is empty, so that what stands below it does not jump.
export function rate() {
  const { data } = resource("api/rate", { renew: "always", restMs: () => REST_MS });
  const { points = [], step_ms = 1000, now, peak } = data ?? {};
  return chart(TITLE, { points, step_ms, total: { tokens: peak } }, LINES, {
    format: compact, kind: "rate", note: "Of all runs", leadsToRuns: false, isListed: (point) => point.tokens > 0,
    legend: [now != null && ["now", now], ["peak", peak]].filter(Boolean),
  });
}
