// Asks the server. Every URL is relative, so the page works under any prefix.

import { toQuery } from "./address.js";
import { redraw } from "./screen.js";
import { token } from "./token.js";

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    // A proxy's error or no answer at all may pass, and so does the wait for the index.
    this.mayPass = !status || status >= 500;
  }
}

export async function request(url, options = {}) {
  const headers = { ...options.headers, ...(token.get() && { authorization: `Bearer ${token.get()}` }) };
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new ApiError("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    token.isRefused = true;
    redraw();
  }
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error ?? `The server answered with status ${response.status}.`, response.status);
}

async function json(url, options) {
  const response = await request(url, options);
  return response.json().catch(() => {
    throw new ApiError("The server's answer broke off.");
  });
}

export const get = (url, signal) => json(url, { signal });

export const post = (url, body) =>
  json(url, { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) });

export const paramsOf = (url) => Object.fromEntries(new URL(url, location).searchParams);

export const withParams = (url, changes) => url.split("?")[0] + toQuery({ ...paramsOf(url), ...changes });
