// The chosen run: its heading, its timeline and its transcript.

const RUN_TONES = { running: "live", done: "good", failed: "bad", cancelled: "warn", "no run": "plain" };
const toneOf = (call) => VERDICT_TONES.get(call.status) ?? "plain";
const turnName = (turn) => (turn.index === null ? "Outside a turn" : `Turn ${turn.index}`);
const titleOf = (run) => run.title || run.id || "Events outside any run";
// An old ledger may hold runs that never ended, and those do not go on until today.
const endOf = (run) => run.end ?? (isLive() && run.id ? Math.max(Date.now(), run.last) : run.last);

function drawRun(run) {
  if (!run) return;
  drawHead(run);
  drawTimeline(run);
  const transcript = byId("transcript");
  const isNew = transcript.run !== run;
  const atBottom = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  transcript.run = run;
  syncChildren(transcript, [...run.turns.values()], makeTurn, updateTurn);
  if (isNew ? run.end === null : atBottom) transcript.scrollTop = transcript.scrollHeight;
  else if (isNew) transcript.scrollTop = 0;
}

function drawHead(run) {
  const facts = dotted(
    shown(run.id), calendar(run.start), run.model, run.session && `session ${run.session}`,
    run.parent && `under ${run.parent}`,
    run.tokensIn !== null && `${compact(run.tokensIn)} in`,
    run.tokensOut !== null && `${compact(run.tokensOut)} out`,
  );
  const parts = [titleOf(run), run.status, facts, run.error, run.hasStart];
  redrawIfChanged(byId("run-head"), parts, (title, status, facts, error, hasStart) => [
    el("div", "line", el("b", "clip", title), pill(status, RUN_TONES[status])),
    el("small", "", facts),
    !hasStart && el("p", "note warn", "The start of this run is not held."),
    error && el("p", "error", error),
  ]);
}

function drawTimeline(run) {
  const end = endOf(run);
  const percent = (ms) => `${(100 * Math.max(ms, 0)) / Math.max(end - run.start, 1)}%`;
  const spans = [...run.turns.values()].flatMap((turn) =>
    [...(turn.index === null ? [] : [turn]), ...turn.calls.values()]).slice(-300);
  const makeLane = (span) => el("div", span.calls ? "lane" : "lane of-call",
    el("span", span.calls ? "clip" : "clip code", span.calls ? turnName(span) : span.tool),
    el("div", "track", el("div"), el("div")), el("small"));
  syncChildren(byId("timeline"), spans, makeLane, (lane, span) => {
    const [from, to] = [span.start, Math.min(span.end ?? end, end)];
    const failed = span.calls ? span.failed : toneOf(span) === "bad";
    const tone = failed ? "bad" : span.calls ? "live" : "tool";
    // The pale bar is the whole turn, and the solid one the time in which tokens came.
    const solid = span.calls ? [span.firstToken, span.replied ?? to] : [from, to];
    const [pale, bar] = lane.children[1].children;
    pale.className = `bar waiting ${tone}`;
    bar.className = `bar ${tone}`;
    bar.hidden = solid[0] === null;
    Object.assign(pale.style, { left: percent(from - run.start), width: percent(to - from) });
    Object.assign(bar.style, { left: percent(solid[0] - run.start), width: percent(solid[1] - solid[0]) });
    setText(lane.lastChild, duration(to - from));
  });
}

function makeTurn(turn) {
  return el("article", "turn", el("div", "line", el("b", "", turnName(turn)), el("small", "clip")),
    el("p", "query"), el("p", "thinking"), el("p", "reply"), el("div"), el("div"));
}

function updateTurn(node, turn) {
  const [head, query, thinking, reply, calls, notes] = node.children;
  const wait = turn.firstTokenMs ?? (turn.firstToken === null ? null : turn.firstToken - turn.start);
  setText(head.lastChild, dotted(clock(turn.start), wait !== null && `first token after ${duration(wait)}`));
  for (const [part, text] of [[query, turn.query], [thinking, turn.thinking], [reply, turn.text]]) {
    part.hidden = !text;
    setText(part, text);
  }
  reply.classList.toggle("streaming", turn.end === null && turn.replied === null);
  const makeCall = () => el("details", "", el("summary", "line"), el("pre"), el("pre"));
  syncChildren(calls, [...turn.calls.values()], makeCall, updateCall);
  syncChildren(notes, turn.notes, ({ tone, text }) => el("p", `note ${tone}`, text));
  calls.hidden = !turn.calls.size;
  notes.hidden = !turn.notes.length;
}

function updateCall(node, call) {
  const [summary, input, output] = node.children;
  const gist = ((call.end === null && call.progress) || call.input).slice(0, 200);
  redrawIfChanged(summary, [call.status, gist], (status) => [
    el("b", "clip code", call.tool), el("small", "clip code", gist), pill(status, toneOf(call)),
  ]);
  setText(input, call.input);
  setText(output, call.output);
  [input.hidden, output.hidden] = [!call.input, !call.output];
}
