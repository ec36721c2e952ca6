// Folds rows into runs, an audit trail and a count of tokens for each second. All of it is bounded.

const LIMITS = {
  runs: 1000, turns: 200, calls: 100, notes: 50, audit: 300, seconds: 100_000, producers: 10_000,
  reply: 200_000, value: 10_000, label: 300, allText: 30_000_000,
};

const VERDICT_TONES = new Map([
  ["allowed", "good"], ["confirmed", "good"], ["executed", "good"], ["ok", "good"],
  ["denied", "bad"], ["rejected", "bad"], ["failed", "bad"], ["policy_failed", "bad"],
  ["error", "bad"], ["confirmation_requested", "warn"], ["stopped", "warn"], ["running", "live"],
]);

const state = {
  runs: new Map(), audit: [], tokensBySecond: new Map(), firstTokenMs: [],
  lastSeq: new Map(), seenBefore: new Map(), lost: new Map(),
  missed: 0, lostProducers: 0, droppedRuns: 0, failedRuns: 0, toolCalls: 0,
  tokensIn: null, tokensOut: null, latest: 0, chars: 0,
};

const amount = (value) => (Number.isFinite(value) && value >= 0 ? value : null);

function shown(value, limit = LIMITS.label) {
  const text = typeof value === "string" ? value : value == null ? "" : JSON.stringify(value);
  if (text.length <= limit) return text;
  // A slice alone would keep the whole string alive.
  return structuredClone(`${text.slice(0, limit)}… (${counted(text.length - limit, "more character")})`);
}

// Date.parse stops at milliseconds.
const timeOf = (ts) => Date.parse(ts) + Number(/\.\d{3}(\d{3})/.exec(ts)?.[1] ?? 0) / 1000;

function pushBounded(list, item, limit) {
  if (list.push(item) > limit) list.shift();
  return item;
}

function setBounded(map, key, item, limit) {
  map.set(key, item);
  if (map.size > limit) map.delete(map.keys().next().value);
  return item;
}

function runOf(row, at) {
  return state.runs.get(row.run_id) ?? state.runs.set(row.run_id, {
    id: row.run_id, start: at, last: at, end: null, status: row.run_id ? "running" : "no run",
    hasStart: row.kind === "run.start" || !row.run_id, title: "", session: "", parent: "",
    model: "", error: "", turns: new Map(), tail: "", tokensIn: null, tokensOut: null, chars: 0,
  }).get(row.run_id);
}

function turnOf(run, index, at) {
  return run.turns.get(index) ?? setBounded(run.turns, index, {
    index, start: at, end: null, firstToken: null, replied: null, failed: false, deltas: 0,
    query: "", thinking: "", text: "", calls: new Map(), notes: [],
  }, LIMITS.turns);
}

function callOf({ run, turn, data, at }) {
  const id = shown(data.call_id);
  return turn.calls.get(id) ?? setBounded(turn.calls, id, {
    runId: run.id, tool: shown(data.tool), start: at, end: null, status: "requested",
    input: "", output: "", progress: "", steps: [], reason: "", rule: "", actor: "", decided_by: "", audited: false,
  }, LIMITS.calls);
}

function audited(call) {
  if (!call.audited) {
    call.audited = true;
    state.toolCalls++;
    pushBounded(state.audit, call, LIMITS.audit);
  }
  return call;
}

function countTokens(second, count) {
  const total = (state.tokensBySecond.get(second) ?? 0) + count;
  setBounded(state.tokensBySecond, second, total, LIMITS.seconds);
}

function addDelta({ run, turn, data, at }, field) {
  const text = turn[field] + shown(data.delta, LIMITS.reply);
  turn[field] = text.length > LIMITS.reply ? `…${text.slice(-LIMITS.reply * 0.9)}` : text;
  run.tail = (run.tail + shown(data.delta)).slice(-60);
  turn.firstToken ??= at;
  turn.replied = null;
  turn.deltas++;
  countTokens(Math.floor(at / 1000), 1);
}

// A delta stands for one token until the provider's own count comes, which a ledger without deltas
// has too. What the deltas fell short by is spread over the time of the reply.
function addUsage({ run, turn, data, at }) {
  for (const [field, count] of [["tokensIn", data.input_tokens], ["tokensOut", data.output_tokens]]) {
    if (amount(count) === null) continue;
    run[field] += count;
    state[field] += count;
  }
  const last = Math.floor((turn.replied ?? at) / 1000);
  const first = Math.max(Math.floor((turn.firstToken ?? turn.start) / 1000), last - 3600);
  const rest = Math.max((amount(data.output_tokens) ?? 0) - turn.deltas, 0);
  for (let second = first; rest && second <= last; second++) countTokens(second, rest / (last - first + 1));
  turn.deltas = 0;
}

function note(turn, tone, ...parts) {
  pushBounded(turn.notes, { tone, text: dotted(...parts.map((part) => shown(part))) }, LIMITS.notes);
}

function endRun({ run, data, at }) {
  if (run.end !== null) return;
  run.end = data.stop_reason === "lost" ? run.last : at;
  run.error = shown(data.error, LIMITS.value);
  run.status = data.success ? "done" : data.stop_reason === "cancelled" ? "cancelled" : "failed";
  if (run.status === "failed") state.failedRuns++;
  for (const turn of run.turns.values()) {
    if (turn.end === null) Object.assign(turn, { end: run.end, failed: !data.success });
    for (const call of turn.calls.values()) {
      if (call.end === null) Object.assign(call, { end: run.end, status: "unfinished" });
    }
  }
}

const RUN_HANDLERS = new Map(Object.entries({
  "run.start": ({ run, data }) => {
    Object.assign(run, { session: shown(data.session_id), parent: shown(data.parent_run_id) });
    if (run.end !== null) Object.assign(run, { end: null, status: "running", error: "", turns: new Map() });
  },
  "run.end": endRun,
}));

const TURN_HANDLERS = new Map(Object.entries({
  "turn.start": ({ run, turn, data }) => {
    turn.query = shown(data.query, LIMITS.value);
    run.title ||= shown(data.query);
  },
  "turn.end": ({ turn, data, at }) => {
    Object.assign(turn, { end: at, failed: !data.success });
    if (data.error) note(turn, "bad", data.error);
  },
  "text.delta": (event) => addDelta(event, "text"),
  "thinking.delta": (event) => addDelta(event, "thinking"),
  "attempt.reset": ({ turn }) => {
    Object.assign(turn, { text: "", thinking: "", firstToken: null });
    note(turn, "warn", "the model call was tried again");
  },
  "stream.success": ({ turn, data, at }) => {
    turn.replied = at;
    if (amount(data.first_token_ms) !== null) turn.firstTokenMs = data.first_token_ms;
    if (turn.firstTokenMs !== undefined) turn.firstToken ??= Math.min(turn.start + turn.firstTokenMs, at);
  },
  "stream.failure": ({ turn, data, at }) => {
    turn.replied = at;
    note(turn, "bad", "the reply failed", data.error);
  },
  // It is whole even where deltas were lost.
  response: ({ run, turn, data, at }) => {
    turn.text = shown(data.text, LIMITS.reply) || turn.text;
    turn.thinking = shown(data.thinking, LIMITS.reply) || turn.thinking;
    turn.replied ??= at;
    run.tail = turn.text.slice(-60) || run.tail;
  },
  usage: addUsage,
  "tool.received": (event) => (callOf(event).input = shown(event.data.input, LIMITS.value)),
  "tool.call": (event) => {
    const call = audited(callOf(event));
    Object.assign(call, { start: event.at, end: null, status: "running" });
    call.input = shown(event.data.input, LIMITS.value) || call.input;
    event.turn.replied ??= event.at;
  },
  "gate.decision": (event) => {
    const call = audited(callOf(event));
    call.status = pushBounded(call.steps, shown(event.data.verdict), 10);
    // Beside a name, the policy's words would read as that person's.
    if (event.data.decided_by) call.reason = "";
    for (const field of ["reason", "rule", "actor", "decided_by"]) call[field] = shown(event.data[field]) || call[field];
  },
  "tool.result": (event) => {
    const call = audited(callOf(event));
    Object.assign(call, { end: event.at, output: shown(event.data.output, LIMITS.value) });
    const gateHasSpoken = ["executed", "denied", "rejected", "failed", "policy_failed", "stopped"];
    if (!gateHasSpoken.includes(call.status)) call.status = event.data.is_error ? "error" : "ok";
  },
  "user.event": ({ turn, data }) => {
    const text = shown(data.event?.text ?? data.event?.content ?? data.event);
    const call = turn.calls.get(data.call_id);
    if (call) call.progress = text;
    else note(turn, "plain", text);
  },
}));

function noteOther({ turn, data, kind }) {
  const fields = Object.entries(data).filter(([, value]) => value != null && value !== "");
  const tone = /^(budget|loop|fallback)\.|failed$/.test(kind) ? "warn" : "plain";
  note(turn, tone, kind, fields.map(([name, value]) => `${name}: ${shown(value)}`).join(", "));
}

// After a restart the server may send some rows again.
function isRepeat(row) {
  if (row.kind === "producer.lost") {
    if (state.lost.has(row.producer)) return true;
    setBounded(state.lost, row.producer, true, LIMITS.producers);
  }
  if (!row.seq) return false;
  if (row.seq <= (state.seenBefore.get(row.producer) ?? 0)) return true;
  setBounded(state.lastSeq, row.producer, row.seq, LIMITS.producers);
  return false;
}

function takeRow(row, size) {
  if (isRepeat(row)) return;
  state.missed += amount(row.missed) ?? 0;
  if (row.kind === "producer.lost") return void state.lostProducers++;
  const at = timeOf(row.ts) || state.latest;
  const data = Object(row.data ?? {});
  const run = runOf({ kind: row.kind, run_id: row.run_id ?? "" }, at);
  const event = { run, data, at, kind: row.kind };
  if (RUN_HANDLERS.has(row.kind)) RUN_HANDLERS.get(row.kind)(event);
  else foldIntoTurn(event, row);
  if (row.seq) state.latest = Math.max(state.latest, (run.last = at));
  if (data.model) run.model = shown(data.model);
  const kept = row.kind.endsWith(".delta") ? (amount(data.delta?.length) ?? 0) : size;
  run.chars += kept;
  state.chars += kept;
  if (state.runs.size > LIMITS.runs || state.chars > LIMITS.allText) dropOldRuns();
}

function foldIntoTurn(event, row) {
  const turn = (event.turn = turnOf(event.run, amount(row.turn), event.at));
  (TURN_HANDLERS.get(row.kind) ?? noteOther)(event);
  if (row.truncated) note(turn, "warn", `a ${row.kind} event was too large, and was cut`);
  if (row.kind === "turn.end" && turn.firstToken !== null) {
    pushBounded(state.firstTokenMs, turn.firstTokenMs ?? turn.firstToken - turn.start, 1000);
  }
}

function dropOldRuns() {
  const endedFirst = [...state.runs.values()].sort((a, b) => (a.end === null) - (b.end === null));
  for (const run of endedFirst) {
    if (state.runs.size <= LIMITS.runs * 0.9 && state.chars <= LIMITS.allText * 0.9) return;
    state.runs.delete(run.id);
    state.chars -= run.chars;
    state.droppedRuns++;
  }
}
