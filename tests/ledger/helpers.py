"""What the ledger's tests share."""

import contextlib
import json
import resource
from pathlib import Path

import pyobserver as po

SAMPLES = Path(__file__).parent / "samples"
NOON_NS = 1_798_200_000_000_000_000


def host_of(*observers):
    host = po.ObserverHost(raise_errors=True)
    for observer in observers:
        host.register(observer)
    return host


def rows(folder, name="events.jsonl"):
    """As another tool would read them."""
    return [json.loads(line) for line in (folder / name).read_text("utf-8").splitlines()]


def note(data, name="note"):
    return po.CustomContext(name, data)


def stamped(event, seq, *, producer="p", missed=0):
    return po.ObservedEvent(event, producer, seq, NOON_NS + seq * 1000, missed)


def lines(*numbers):
    """The rows of notes that hold these numbers."""
    return "".join(stamped(note(number), number).to_json() + "\n" for number in numbers).encode()


def notes(events):
    return [seen.event.data for seen in events]


@contextlib.contextmanager
def full_disk(size):
    """No file of this process can grow past `size`. Python ignores the signal that this sends."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def one_of_each_kind():
    """A run with every kind. tests/ledger/samples/format-1 holds it, so it may only grow."""
    query = {"q": "Zürich"}
    events = [
        po.RunStartContext(session_id="s1", parent_run_id="r0", metadata={"user": 7}),
        po.TurnStartContext(0, query="Weather?"),
        po.ThinkingDeltaContext(0, "Hm"),
        po.TextDeltaContext(0, "Wrong"),
        po.StreamFailureContext(0, "TimeoutError: slow", model="m1"),
        po.AttemptResetContext(0, attempt=2),
        po.TransportFallbackContext(0, reason="no stream"),
        po.FallbackContext("m1", "m2", reason="slow", turn=0),
        po.TextDeltaContext(0, "One\nmoment 🙂"),
        po.StreamContext(0, model="m2", duration_ms=812.5, first_token_ms=90.25),
        po.ResponseContext(
            0,
            "One\nmoment 🙂",
            tool_calls=[po.ToolCall("c1", "weather", query)],
            stop_reason="tool_use",
            model="m2",
        ),
        po.ToolCallReceivedContext(0, "c1", "weather", input=query),
        po.UsageContext(0, 120, 30, cached_input_tokens=100, reasoning_tokens=4, model="m2"),
        po.ToolPreContext(0, "c1", "weather", input=query),
        po.GateDecisionContext(0, "c1", "weather", po.Verdict.ALLOWED, rule="r", actor="ann"),
        po.UserEventContext(po.SubAgent("a1", po.Progress("asking")), turn=0, call_id="c1"),
        po.UserEventContext(po.PartialResult("c1", "4", True), turn=0, call_id="c1"),
        po.UserEventContext(po.Structured("map", {"zoom": 3}), turn=0, call_id="c1"),
        po.EffectContext("e1", "tool", "answered", layer="cache", turn=0, call_id="c1"),
        po.ToolPostContext(0, "c1", "weather", output={"c": 4, "id": 2**70}, duration_ms=40.0),
        po.TurnEndContext(0, True, stop_reason="tool_use", duration_ms=900.0),
        po.PreCompactionContext(8200, reason="full"),
        po.CompactionFailedContext("ValueError: empty"),
        po.CompactedContext(8200, 3100, reason="full"),
        po.ModelSwitchedContext("m2", "m3"),
        po.BudgetWarnContext("tokens", 900, 1000),
        po.LoopDetectedContext("weather", 3),
        po.ConvergenceDetectedContext(similarity=0.98, action="stop"),
        po.CustomContext("score", [1, None]),
        po.RunEndContext(True, total_turns=1, duration_ms=1000.0),
        po.ProducerLostContext(4242),
        po.RequestContext(0, model="m1", messages=[{"role": "user", "content": "Weather?"}]),
    ]
    return [stamped(one.__replace__(run_id="r1"), seq) for seq, one in enumerate(events, 1)]
