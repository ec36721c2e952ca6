// Asks the server for its status, and renews what is shown when that has changed.

import { get } from "./api.js";
import { renewResources } from "./resources.js";
import { redraw } from "./screen.js";
import { token } from "./token.js";

const POLL_MS = 500;
const PATIENCE_MS = 10_000;

export const server = { status: null, error: null, clockAheadMs: 0 };

export const serverNow = () => Date.now() + server.clockAheadMs;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Each new minute is a change too, since a span such as the last hour moves on without any event.
const stamp = ({ version, now }) => `${version} ${Math.floor(now / 60e3)}`;

async function poll() {
  try {
    const status = await get("api/status", AbortSignal.timeout(PATIENCE_MS));
    const atOnce = Boolean(server.error || (server.status?.indexing && !status.indexing));
    // The first status counts as a change, since what was fetched before it may be older.
    renewResources({ hasChanged: atOnce || !server.status || stamp(status) !== stamp(server.status), atOnce });
    Object.assign(server, { status, error: null, clockAheadMs: status.now - Date.now() });
  } catch (error) {
    server.error = error;
  }
  redraw();
}

export async function watchServer() {
  for (;;) {
    if (!token.isRefused && !document.hidden) await poll();
    await pause(POLL_MS);
  }
}
