// How long a run, a turn or a call took, or has been going on.

import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";
import { serverNow } from "../lib/server.js";

export function took({ began_at, duration_ms }, isGoing) {
  if (!isGoing || began_at == null) return duration(duration_ms);
  return h("span.live", { title: "So far" }, duration(Math.max(serverNow() - began_at, 0)));
}
