// The text of a running run's replies, as the server streams it.

import { request } from "../lib/api.js";
import { whileShown } from "../lib/resources.js";
import { redraw } from "../lib/screen.js";
import { pause } from "../lib/server.js";
import { runResource } from "./rows.js";

const RETRY_MS = 1000;

// An EventSource could send the token only in its address.
async function* messages(url, signal) {
  const reader = (await request(url, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

async function follow(key, texts, answer, signal) {
  const url = `api/runs/${encodeURIComponent(key)}/live`;
  while (!signal.aborted) {
    try {
      for await (const { type, turn, part, text, append } of messages(url, signal)) {
        const name = `${turn} ${part}`;
        if (!append) answer.expire();
        if (type === "end") return;
        if (type === "text") texts.set(name, (append ? texts.get(name) ?? "" : "") + text);
        redraw();
      }
    } catch {
      // The shell reports a server that does not answer, and the run's own request any other error.
    }
    await pause(RETRY_MS);
  }
}

// A function from a turn, its reply and "text" or "thinking" to the Text to show.
export function liveText(run) {
  const texts = whileShown(`texts ${run.key}`, () => new Map());
  // A browser allows a server few connections, so a hidden tab gives its own back.
  if (run.outcome === "running" && !document.hidden) {
    const answer = runResource(run.key);
    whileShown(`stream ${run.key}`, (signal) => follow(run.key, texts, answer, signal));
  }
  return (turn, reply, part) => {
    const [streamed, stored] = [texts.get(`${turn.index} ${part}`), reply[part]];
    // What was streamed may be that of an attempt which has since been taken back.
    if (!stored || !streamed?.startsWith(stored.text)) return stored;
    // A long reply that was read as it came is not cut short when it ends.
    return reply.streaming ? { text: streamed } : { ...stored, seen: { text: streamed } };
  };
}

document.addEventListener("visibilitychange", redraw);
