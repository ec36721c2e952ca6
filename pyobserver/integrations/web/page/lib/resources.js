// The server's answers that are on the screen. One that a drawing does not ask for is let go.

import { get } from "./api.js";
import { redraw } from "./screen.js";

// A slow answer is asked for less often, so that an open page cannot keep the server busy.
const REST_FACTOR = 3;
const LONGEST_REST_MS = 30_000;
const held = new Map();
const used = new Set();

// Keeps what `make` returns while drawings ask for it by `name`, and then aborts its signal.
export function whileShown(name, make) {
  used.add(name);
  if (!held.has(name)) {
    const controller = new AbortController();
    held.set(name, { controller, value: make(controller.signal) });
  }
  return held.get(name).value;
}

export function dropUnused() {
  for (const [name, { controller }] of held) {
    if (used.has(name)) continue;
    controller.abort();
    held.delete(name);
  }
  used.clear();
}

class Resource {
  data = null;
  error = null;
  #isStale = false;
  #isLoading = false;
  #restUntil = 0;
  #timer;

  constructor(options, signal) {
    Object.assign(this, options, { signal });
    this.#fetch();
  }

  async #fetch() {
    if (this.signal.aborted) return;
    const began = performance.now();
    [this.#isStale, this.#isLoading] = [false, true];
    try {
      [this.data, this.error] = [await this.load(this), null];
    } catch (error) {
      this.error = error;
      if (!error.mayPass) this.data = null;
    }
    const ended = performance.now();
    const restMs = Math.max(REST_FACTOR * (ended - began), this.restMs?.(this.data) ?? 0);
    this.#restUntil = ended + Math.min(restMs, LONGEST_REST_MS);
    this.#isLoading = false;
    if (this.#isStale) this.expire();
    redraw();
  }

  // Fetches it again once it has rested. The old data is shown until the new has come.
  expire({ atOnce = false } = {}) {
    this.#isStale = true;
    clearTimeout(this.#timer);
    if (this.#isLoading) return;
    this.#timer = setTimeout(() => this.#fetch(), atOnce ? 0 : this.#restUntil - performance.now());
  }
}

// `renew` is "on change", "always" or "never", and `restMs(data)` the least pause before a renewal.
// Without `load`, the name is the URL to fetch.
export function resource(name, { renew = "on change", restMs, load = ({ signal }) => get(name, signal) } = {}) {
  return whileShown(name, (signal) => new Resource({ renew, restMs, load }, signal));
}

export function renewResources({ hasChanged, atOnce }) {
  for (const { value } of held.values()) {
    const isDue = value.renew === "always" || (value.renew === "on change" && hasChanged) || value.error?.mayPass;
    if (value instanceof Resource && isDue) value.expire({ atOnce });
  }
}
