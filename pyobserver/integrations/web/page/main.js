// Connects to the events, and draws the overview, the list of runs and the audit trail.

const LISTED_RUNS = 200;
let chosenId = null;
let followed = null;
let stale = true;

// Until the reader chooses, it stays with a run to its end and then takes the newest.
function currentRun() {
  if (state.runs.has(chosenId)) return state.runs.get(chosenId);
  if (!followed || followed.end !== null || followed.last < state.latest - 60e3 || !state.runs.has(followed.id)) {
    const runs = [...state.runs.values()];
    followed = runs.findLast((run) => run.id) ?? runs[0];
  }
  return followed;
}

function chooser(runId) {
  const button = el("button", "row");
  button.onclick = () => {
    chosenId = runId;
    draw();
  };
  return button;
}

function drawOverview() {
  const waits = state.firstTokenMs.toSorted((a, b) => a - b);
  const figures = {
    "live-runs": [...state.runs.values()].filter((run) => run.status === "running").length,
    "failed-runs": state.failedRuns, "tool-calls": state.toolCalls,
    "tokens-in": state.tokensIn, "tokens-out": state.tokensOut,
  };
  for (const [id, count] of Object.entries(figures)) setText(byId(id), count === null ? "–" : compact(count));
  setText(byId("first-token"), duration(waits[waits.length >> 1]) || "–");
  const loss = dotted(
    state.missed && `${counted(state.missed, "event")} missed`,
    state.lostProducers && `${counted(state.lostProducers, "producer")} lost`,
  );
  setText(byId("loss"), loss);
  byId("loss").hidden = !loss;
}

function drawRuns(current) {
  const words = byId("search").value.toLowerCase();
  const matches = (run) => `${run.title} ${run.session} ${run.id} ${run.status}`.toLowerCase().includes(words);
  const runs = [...state.runs.values()].filter(matches).slice(-LISTED_RUNS).reverse();
  const total = state.runs.size + state.droppedRuns;
  setText(byId("run-count"), runs.length < total ? `${runs.length} of ${compact(total)}` : `${total}`);
  syncChildren(byId("runs"), runs, (run) => chooser(run.id), (node, run) => {
    node.setAttribute("aria-current", run === current);
    const gist = run.status === "running" && run.tail
      ? run.tail.replace(/^.+?\s(.{0,34})$/su, "…$1")
      : dotted(clock(run.start), run.status, counted(run.turns.size - run.turns.has(null), "turn"));
    const parts = [titleOf(run), run.status, duration(endOf(run) - run.start), gist];
    redrawIfChanged(node, parts, (title, status, length) => [
      el("span", "line", el("i", `dot ${RUN_TONES[status]}`), el("b", "clip", title), el("small", "", length)),
      el("small", "clip", gist),
    ]);
  });
}

function drawAudit(current) {
  const calls = byId("this-run").checked
    ? [...(current?.turns.values() ?? [])].flatMap((turn) => [...turn.calls.values()]).filter((call) => call.audited)
    : state.audit;
  syncChildren(byId("audit"), calls.slice(-LIMITS.audit).reverse(), (call) => chooser(call.runId), (node, call) => {
    const decider = call.decided_by && `decided by ${call.decided_by}`;
    const why = dotted(call.reason, call.rule && `rule ${call.rule}`, call.actor && `by ${call.actor}`, decider);
    const steps = call.steps.length > 2 ? call.steps.join(" → ").replaceAll("_", " ") : "";
    redrawIfChanged(node, [call.status, why, steps, call.input.slice(0, 200)], (status, why, steps, input) => [
      el("span", "line", el("b", "clip code", call.tool), pill(status, toneOf(call)), el("time", "", clock(call.start))),
      input && el("small", "clip code", input),
      why && el("span", `note ${toneOf(call) === "good" ? "plain" : toneOf(call)}`, why),
      steps && el("small", "clip", steps),
    ]);
  });
}

function draw() {
  const current = currentRun();
  stale = false;
  drawOverview();
  drawPlot();
  drawRuns(current);
  drawRun(current);
  drawAudit(current);
}

function showStatus(text, tone) {
  byId("status").className = `pill ${tone}`;
  setText(byId("status"), text);
}

// JSON.parse rounds integers beyond 2**53, which in a tool's input are often ids.
function parseRow(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value);
  return JSON.parse(text, (_, value, { source }) => (isRounded(value) ? JSON.rawJSON(source) : value));
}

function connect(after) {
  const token = new URLSearchParams(location.search).get("token");
  const query = new URLSearchParams({ ...(token && { token }), ...(after && { after }) });
  state.seenBefore = new Map(state.lastSeq);
  const events = new EventSource(`events?${query}`);
  events.onopen = () => showStatus("connected", "good");
  events.onmessage = ({ data, lastEventId }) => {
    after = lastEventId;
    stale = true;
    takeRow(parseRow(data), data.length);
  };
  events.addEventListener("missed", ({ data, lastEventId }) => {
    after = lastEventId;
    state.missed += JSON.parse(data).missed;
    stale = true;
  });
  events.onerror = () => {
    showStatus("reconnecting", "warn");
    // A browser gives up for good on an answer such as a proxy's 502.
    events.close();
    setTimeout(connect, 1000, after);
  };
}

byId("search").oninput = byId("this-run").onchange = window.onresize = draw;
setInterval(() => (stale = true), 1000);
setInterval(() => stale && !document.hidden && draw(), 100);
connect("");
