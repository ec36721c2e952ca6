"""Makes up what some agents did, and keeps the truth beside the events that tell of it."""

import collections
import random
from dataclasses import dataclass, field

import pyobserver as po
from tests.cli.helpers import START_NS

ENDS = {
    "success": {"success": True},
    "failure": {"success": False, "error": "Boom: it broke"},
    "cancelled": {"success": False, "stop_reason": "cancelled"},
}


@dataclass
class Call:
    id: str
    turn: int
    outcome: str
    has_result: bool = False
    is_gated: bool = False


@dataclass
class Run:
    id: str
    producer: str
    outcome: str = "running"
    texts: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    tokens: int = 0
    cost: float = 0
    missed: int = 0
    # Its end was missed, so it says no more.
    is_silent: bool = False

    @property
    def turn(self):
        return len(self.texts) - 1


class Story:
    def __init__(self, seed, steps=150):
        self.events, self.runs, self._open = [], [], {}
        self._random, self._producers = random.Random(seed), ["1-a", "2-b"]
        self._seq, self._losses = collections.Counter(), collections.Counter()
        acts = [self._speak, self._retry, self._bill, self._next_turn, self._ask, self._refuse]
        acts += [self._call, self._finish] * 3 + [self._end]
        for _ in range(steps):
            talkers = [run for run in self._open.values() if not run.is_silent]
            if not talkers or self._chance(0.1):
                self._start()
            elif self._chance(0.01):
                self._die()
            else:
                self._random.choice(acts)(self._random.choice(talkers))

    def _chance(self, odds):
        return self._random.random() < odds

    def _emit(self, run, event, is_missed=False):
        self._seq[producer := run.producer] += 1
        if is_missed:
            self._losses[producer] += 1
            return
        missed, time_ns = self._losses.pop(producer, 0), START_NS + len(self.events) * 10**6
        for other in self._open.values():
            other.missed += missed * (other.producer == producer)
        event = event.__replace__(run_id=run.id)
        self.events.append(po.ObservedEvent(event, producer, self._seq[producer], time_ns, missed))

    def _close(self, run, outcome):
        run.outcome = outcome
        del self._open[run.id]
        for call in run.calls:
            if call.outcome in ("running", "waiting"):
                call.outcome = "unfinished"

    def _start(self):
        is_reused = self.runs and self._chance(0.3)
        run_id = self._random.choice(self.runs).id if is_reused else f"run-{len(self.runs)}"
        run = Run(run_id, self._random.choice(self._producers))
        self._emit(run, po.RunStartContext(), is_missed=not is_reused and self._chance(0.1))
        if run_id in self._open:
            self._close(self._open[run_id], "lost")
        self._open[run_id] = run
        self.runs.append(run)
        self._next_turn(run)

    def _end(self, run):
        outcome = self._random.choice(list(ENDS))
        run.is_silent = self._chance(0.2)
        self._emit(run, po.RunEndContext(**ENDS[outcome]), is_missed=run.is_silent)
        if not run.is_silent:
            self._close(run, outcome)

    def _die(self):
        dead = self._producers.pop(0)
        self._producers.append(f"{len(self.events)}-c")
        time_ns = START_NS + len(self.events) * 10**6
        self.events.append(po.ObservedEvent(po.ProducerLostContext(1), dead, 0, time_ns))
        for run in [run for run in self._open.values() if run.producer == dead]:
            self._close(run, "lost")

    def _next_turn(self, run):
        if run.texts:
            self._emit(run, po.TurnEndContext(run.turn, True))
        run.texts.append("")
        self._emit(run, po.TurnStartContext(run.turn))

    def _speak(self, run):
        for letter in self._random.choices("abc", k=4):
            self._emit(run, po.TextDeltaContext(run.turn, letter), is_missed := self._chance(0.1))
            run.texts[-1] += "" if is_missed else letter

    def _retry(self, run):
        self._emit(run, po.StreamFailureContext(run.turn, "Overloaded: later"))
        self._emit(run, po.AttemptResetContext(run.turn))
        run.texts[-1] = ""

    def _bill(self, run):
        tokens = self._random.randrange(1, 100)
        self._emit(run, po.UsageContext(run.turn, tokens, 1, model="m", cost=tokens / 4))
        run.tokens += tokens
        run.cost += tokens / 4

    def _fresh_id(self):
        return f"unique-{len(self.events)}-{self._random.random()}"

    def _ask(self, run):
        run.calls.append(call := Call(self._fresh_id(), run.turn, "requested"))
        self._emit(run, po.ToolCallReceivedContext(run.turn, call.id, "t"))

    def _begin_call(self, run, outcome):
        call = Call(self._random.choice(["", "shared", self._fresh_id()]), run.turn, outcome)
        run.calls.append(call)
        if self._chance(0.5):
            given = {"number": len(run.calls)}
            self._emit(run, po.ToolCallReceivedContext(run.turn, call.id, "t", input=given))
        self._emit(run, po.ToolPreContext(run.turn, call.id, "t"))
        return call

    def _call(self, run):
        call = self._begin_call(run, "running")
        if call.id.startswith("unique") and self._chance(0.6):
            call.is_gated = True
            call.outcome = self._random.choice(["running", "waiting"])
            verdict = "allowed" if call.outcome == "running" else "confirmation_requested"
            self._emit(run, po.GateDecisionContext(run.turn, call.id, "t", verdict))

    def _refuse(self, run):
        # Beside an open call of its id, nothing could tell whose the refusal is.
        run.calls.append(call := Call(self._fresh_id(), run.turn, "refused", has_result=True))
        self._emit(run, po.ToolPreContext(run.turn, call.id, "t"), is_missed=self._chance(0.2))
        self._emit(run, po.GateDecisionContext(run.turn, call.id, "t", "denied"))
        self._emit(run, po.ToolPostContext(run.turn, call.id, "t", is_error=True))

    def _finish(self, run):
        running = [call for call in run.calls if call.outcome == "running"]
        if not running:
            return
        call_id = self._random.choice(running).id
        namesakes = [call for call in running if call.id == call_id]
        call = next((call for call in namesakes if call.turn == run.turn), namesakes[0])
        call.outcome, call.has_result = self._random.choice(["ok", "error"]), True
        if call.is_gated:
            verdict = "executed" if call.outcome == "ok" else "failed"
            self._emit(run, po.GateDecisionContext(run.turn, call_id, "t", verdict))
        is_error = call.outcome == "error"
        self._emit(run, po.ToolPostContext(run.turn, call_id, "t", is_error=is_error))
