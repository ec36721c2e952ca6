"""Makes up what some agents did, and keeps the truth beside the events that tell of it."""

import collections
import random
from dataclasses import dataclass, field

import pyobserver as po
from pyobserver.events.reader import EventReader
from tests.cli.helpers import START_NS

ENDS = {
    "success": {"success": True},
    "failure": {"success": False, "error": "Boom: it broke"},
    "cancelled": {"success": False, "stop_reason": "cancelled"},
    "pause": {"success": True, "stop_reason": "interrupted"},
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
    parent: str | None = None
    texts: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    tokens: int = 0
    cost: float = 0
    missed: int = 0
    messages: int = 0
    # Whether its turn has had a request or a delta that no usage has followed yet.
    is_unbilled: bool = False
    unpriced: int = 0
    has_start: bool = True
    # Its end was missed, so it says no more.
    is_silent: bool = False

    @property
    def turn(self):
        return len(self.texts) - 1


class StoryReader(EventReader):
    _source_name, missed, orphaned, cursor = "a story", 1, 0, ""

    def __init__(self, events, closed, alive):
        self._events, self._closed, self._alive = list(events), [closed], alive

    def _take_batch(self, max_events):
        batch, self._events = self._events[:max_events], self._events[max_events:]
        return batch

    def _is_over(self):
        return not self._events

    def _backlog(self):
        return lambda: bool(self._events)

    def _pause(self, seconds):
        pass

    async def _apause(self, seconds):
        pass

    def close(self):
        self._events = []

    def take_ended(self):
        return [self._closed.pop()] if self._closed and not self._events else []

    def open_runs(self, producer):
        return None if self._events else self._alive


class Story:
    def __init__(self, seed, steps=150):
        self.events, self.runs, self._open = [], [], {}
        self._random, self._producers = random.Random(seed), ["1-a", "2-b"]
        self._seq, self._losses = collections.Counter(), collections.Counter()
        acts = [self._speak, self._retry, self._bill, self._next_turn, self._ask, self._refuse]
        acts += [self._request, self._respond, self._stop, self._delegate, self._ask_again]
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
        run.outcome = "success" if outcome == "pause" else outcome
        run.unpriced += run.is_unbilled
        del self._open[run.id]
        for call in run.calls:
            if call.outcome in ("running", "waiting"):
                call.outcome = "waiting" if outcome == "pause" else "unfinished"

    def reader(self):
        """Also tells what no event does: one producer has closed, and which runs are open."""
        closed = self._producers[0]
        alive = {run.id for run in self._open.values() if not run.is_silent}
        for run in list(self._open.values()):
            if run.producer == closed or run.is_silent:
                self._close(run, "lost")
        return StoryReader(self.events, closed, alive)

    def _start(self):
        is_reused = self.runs and self._chance(0.3)
        run_id = self._random.choice(self.runs).id if is_reused else f"run-{len(self.runs)}"
        run = Run(run_id, self._random.choice(self._producers))
        run.has_start = bool(is_reused) or self._chance(0.9)
        if self._open and not is_reused and run.has_start and self._chance(0.4):
            run.parent = self._random.choice(list(self._open))
        self._emit(run, po.RunStartContext(parent_run_id=run.parent), is_missed=not run.has_start)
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

    def _tell_of_death(self, producer):
        time_ns = START_NS + len(self.events) * 10**6
        self.events.append(po.ObservedEvent(po.ProducerLostContext(1), producer, 0, time_ns))

    def _die(self):
        dead = self._producers.pop(0)
        self._producers.append(f"{len(self.events)}-c")
        self._tell_of_death(dead)
        for run in [run for run in self._open.values() if run.producer == dead]:
            self._close(run, "lost")

    def _next_turn(self, run):
        if run.texts:
            self._emit(run, po.TurnEndContext(run.turn, True))
        run.unpriced += run.is_unbilled
        run.is_unbilled = False
        run.texts.append("")
        self._emit(run, po.TurnStartContext(run.turn))

    def _request(self, run):
        """It has a turn of its own, which ends without a usage."""
        self._next_turn(run)
        self._emit(run, po.RequestContext(run.turn, messages=["SECRET"], kept=run.messages))
        run.messages += 1
        self._next_turn(run)
        run.unpriced += 1

    def _respond(self, run):
        run.calls.append(call := Call(self._fresh_id(), run.turn, "requested"))
        asked = [po.ToolCall(call.id, "t", {})]
        self._emit(run, po.ResponseContext(run.turn, "whole", tool_calls=asked))
        run.texts[-1] = "whole"
        if self._chance(0.5):
            self._emit(run, po.ToolPreContext(run.turn, call.id, "t", input={}))
            call.outcome = "running"
        if self._chance(0.5):
            self._bill(run)
        else:
            run.is_unbilled = True
            self._next_turn(run)

    def _delegate(self, run):
        """A child process runs a tool in its parent's run."""
        run.calls.append(call := Call(self._fresh_id(), run.turn, "ok", has_result=True))
        child = Run(run.id, f"{len(self.events)}-child")
        self._emit(child, po.ToolPreContext(run.turn, call.id, "t"))
        if self._chance(0.7):
            self._emit(child, po.ToolPostContext(run.turn, call.id, "t"))
        else:
            self._tell_of_death(child.producer)
            call.outcome, call.has_result = "unfinished", False

    def _speak(self, run):
        for letter in self._random.choices("abc", k=4):
            self._emit(run, po.TextDeltaContext(run.turn, letter), is_missed := self._chance(0.1))
            run.texts[-1] += "" if is_missed else letter
            run.is_unbilled |= not is_missed

    def _retry(self, run):
        self._emit(run, po.StreamFailureContext(run.turn, "Overloaded: later"))
        self._emit(run, po.AttemptResetContext(run.turn))
        run.texts[-1] = ""
        run.unpriced += run.is_unbilled
        run.is_unbilled = False

    def _bill(self, run):
        tokens = self._random.randrange(1, 100)
        self._emit(run, po.StreamContext(run.turn))
        self._emit(run, po.UsageContext(run.turn, tokens, 1, model="m", cost=tokens / 4))
        run.tokens += tokens
        run.cost += tokens / 4
        run.is_unbilled = False
        self._next_turn(run)

    def _fresh_id(self):
        return f"unique-{len(self.events)}-{self._random.random()}"

    def _ask(self, run):
        run.calls.append(call := Call(self._fresh_id(), run.turn, "requested"))
        self._emit(run, po.ToolCallReceivedContext(run.turn, call.id, "t"))

    def _ask_again(self, run):
        """A retried reply uses an id again with other input, and the loop runs that call."""
        call_id = self._fresh_id()
        for number, outcome in enumerate(("requested", "ok")):
            run.calls.append(Call(call_id, run.turn, outcome, has_result=outcome == "ok"))
            self._emit(run, po.ToolCallReceivedContext(run.turn, call_id, "t", input=[number]))
        self._emit(run, po.ToolPreContext(run.turn, call_id, "t", input=[1]))
        self._emit(run, po.ToolPostContext(run.turn, call_id, "t"))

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

    def _stop(self, run):
        self._refuse(run, "stopped", "stopped")

    def _refuse(self, run, verdict="denied", outcome="refused"):
        # Beside an open call of its id, nothing could tell whose the refusal is.
        run.calls.append(call := Call(self._fresh_id(), run.turn, outcome, has_result=True))
        self._emit(run, po.ToolPreContext(run.turn, call.id, "t"), is_missed=self._chance(0.2))
        self._emit(run, po.GateDecisionContext(run.turn, call.id, "t", verdict))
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
