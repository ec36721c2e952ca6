import json
import random

import pytest

import pyobserver as po
from tests.ledger.helpers import NOON_NS
from tests.support import shared

END = {"duration_ms": 10, "error": None, "stop_reason": "EndTurn", "success": True}


def row(kind, turn=None, session="s", **data):
    envelope = {"seq": 1, "ts": "2026-12-25T12:00:00Z", "run_id": 1, "session_id": session}
    return envelope | {"turn": turn, "kind": kind, "data": data}


@pytest.fixture
def read(tmp_path):
    def read(*rows, strict=True):
        (tmp_path / "events.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))
        return list(po.read_ledger(tmp_path, strict=strict))

    return read


def test_the_sample_reads_into_our_contexts():
    events = list(po.read_ledger(shared("ledgers", "loopctl"), strict=True))
    session = events[0].event.session_id
    decision = {"rule": "allow-lookups", "session_id": session, "args_digest": "f39f3cf9e97882af"}
    assert [seen.event for seen in events[2:7]] == [
        po.ToolPreContext(0, "call_1", "lookup_stock"),
        po.GateDecisionContext(
            0, "call_1", "lookup_stock", "allowed", time_ns=1791192601240 * 10**6, **decision
        ),
        po.ToolPostContext(0, "call_1", "lookup_stock", duration_ms=40),
        po.UsageContext(0, 120, 30),
        po.TurnEndContext(0, True, stop_reason="ToolCall", duration_ms=1245),
    ]
    assert [seen.event for seen in events[12:17]] == [
        po.CompactedContext(8200, 3100, reason="ThresholdExceeded"),
        po.FallbackContext("model-a", "model-b"),
        po.ModelSwitchedContext("model-a", "model-b"),
        po.LoopDetectedContext("lookup_stock repeated", 3),
        po.ConvergenceDetectedContext(action="stop"),
    ]
    assert [seen.seq for seen in events] == [*range(1, 12), *range(1, 8)]
    assert len({(seen.producer, seen.run_id) for seen in events}) == 2
    assert not any(seen.missed for seen in events)


def test_runs_with_one_id_stay_apart_between_processes(read):
    start, end = row("run.started"), row("run.ended", success=True)
    other_start, other_end = row("run.started", session="t"), row("run.ended", None, "t", **END)
    events = read(start, other_start, end, other_end, start, start, end)
    runs = list(dict.fromkeys(seen.run_id for seen in events))
    assert [runs.index(seen.run_id) for seen in events] == [0, 1, 0, 1, 2, 3, 3]
    assert len({(seen.producer, seen.seq) for seen in events}) == 7


@pytest.mark.parametrize(("tokens", "usage"), [((0, 0), []), ((5, 0), [(5, None)])])
def test_a_count_of_zero_is_unknown(tokens, usage, read):
    *first, last = read(
        row("turn.ended", 0, **END, input_tokens=tokens[0], output_tokens=tokens[1])
    )
    assert [(seen.event.input_tokens, seen.event.output_tokens) for seen in first] == usage
    assert (last.kind, last.time_ns) == ("turn.end", NOON_NS)


def test_a_turn_that_an_older_version_ended_twice_counts_once(read):
    end = row("turn.ended", 0, **END, input_tokens=5, output_tokens=2)
    events = read(end, row("tool.call", 0, tool="t", tool_call_id="c"), end, row("turn.started", 1))
    assert [seen.kind for seen in events] == ["tool.call", "usage", "turn.end", "turn.start"]
    assert (events[1].event.input_tokens, events[2].event.duration_ms) == (5, 20)


@pytest.mark.parametrize(
    ("theirs", "ours", "reason"),
    [
        ("deny", "denied", ""),
        ("ask", "confirmation_requested", ""),
        ("ask_allowed", "confirmed", ""),
        ("ask_expired", "rejected", "ask_expired"),
        ("cancelled", "stopped", ""),
        ("newer", "newer", ""),
    ],
)
def test_verdicts_become_ours(theirs, ours, reason, read):
    (seen,) = read(
        row("gate.decision", 0, call_id="c", tool="t", verdict=theirs, reason=None, ts=0)
    )
    assert (seen.event.verdict, seen.event.reason, seen.event.time_ns) == (ours, reason, None)


@pytest.mark.parametrize("unknown", [row("memory.saved", n=1), row("detection", detector="new")])
def test_an_unknown_kind_keeps_its_row(unknown, read):
    assert read(unknown)[0].event == po.Unknown(unknown["kind"], unknown)


def test_any_value_in_any_place_is_read_or_reported(read, caplog):
    chance = random.Random(1)
    sample = shared("ledgers", "loopctl", "events.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in sample * 200]
    for one in rows:
        target = chance.choice([one, one["data"] or one])
        target[chance.choice(list(target))] = chance.choice([None, -1, 2**70, 0.5, "", [], {}, [1]])
    assert len(read(*rows, strict=False)) > 1000
    assert "damaged lines in all" in caplog.text
