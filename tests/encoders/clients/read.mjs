// Runs the real clients for the tests: each line of input is a job, and gets one line of result.
//
// A job has a `format`, and a `url` or else the response's `body`. With `again`, the previous job's
// client reconnects. Once the client has the text `at`, it loses its connection if `drop` is set,
// and otherwise says so in a line of its own.
import { createInterface } from "node:readline";

import { HttpAgent } from "@ag-ui/client";
import { AbstractChat, DefaultChatTransport } from "ai";

const say = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
let job, result, client, dropConnection;

// AG-UI warns of what it does not understand, and goes on.
console.warn = (...words) => result.warnings.push(words.join(" "));
console.error = () => {};

async function fetchForJob(url, options) {
  if (job.url === undefined) {
    return new Response(job.body, { headers: { "content-type": "text/event-stream" } });
  }
  const response = await fetch(url, options);
  result.status = response.status;
  result.headers = Object.fromEntries(response.headers);
  if (!job.drop) return response;
  const breakable = new TransformStream({
    start: (stream) => (dropConnection = () => stream.error(new TypeError("network error"))),
  });
  return new Response(response.body.pipeThrough(breakable), response);
}

function notice(text) {
  if (job.at === undefined || !text.includes(job.at)) return;
  job.at = undefined;
  if (job.drop) dropConnection();
  else say({ reached: true });
}

async function readAgUi() {
  if (!job.again) {
    const options = { threadId: job.session, initialMessages: job.messages, fetch: fetchForJob };
    client = new HttpAgent({ url: job.url ?? "unused", ...options });
  }
  const textOf = (messages) => messages.map((one) => (one.role === "assistant" && one.content) || "");
  try {
    await client.runAgent(undefined, {
      onEvent: ({ event }) => void result.events.push(event),
      onMessagesChanged: ({ messages }) => notice(textOf(messages).join("")),
    });
  } catch (error) {
    result.thrown = String(error);
  }
  result.messages = client.messages;
}

// `useChat` is this class with React's state in place of ours.
class Chat extends AbstractChat {}

class ChatState {
  status = "ready";
  error = undefined;
  messages = [];
  snapshot = (thing) => structuredClone(thing);
  popMessage = () => this.messages.pop();
  pushMessage = (message) => this.replaceMessage(this.messages.length, message);
  replaceMessage = (index, message) => {
    this.messages[index] = message;
    if (job.at !== undefined && message.role === "assistant") {
      notice(message.parts.map((part) => part.text ?? "").join(""));
    }
  };
}

async function readAiSdk() {
  if (!job.again) {
    client = new Chat({
      id: job.session,
      state: new ChatState(),
      transport: new DefaultChatTransport({ api: job.url ?? "unused", fetch: fetchForJob }),
      onToolCall: ({ toolCall }) => void result.toRun.push(toolCall),
      onData: (part) => void result.events.push(structuredClone(part)),
      onFinish: ({ finishReason }) => (result.finishReason = finishReason),
    });
  }
  if (job.again || job.resume) await client.resumeStream();
  else await client.sendMessage({ text: job.messages.at(-1).content });
  result.messages = client.messages;
  result.chatStatus = client.status;
  result.error = client.error?.message;
}

for await (const line of createInterface({ input: process.stdin })) {
  job = JSON.parse(line);
  result = { events: [], warnings: [], toRun: [] };
  await (job.format === "ag-ui" ? readAgUi() : readAiSdk());
  say(result);
}
