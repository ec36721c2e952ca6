import asyncio
import gc
import tracemalloc

import pytest

import pyobserver as po
from pyobserver.ledger.trajectories import observer as module
from pyobserver.ledger.writing import record_sink
from tests.ledger.helpers import SAMPLES, full_disk, host_of, one_of_each_kind, rows, stamped


@pytest.fixture
def trajectory(tmp_path):
    with po.TrajectoryObserver(tmp_path) as trajectory:
        yield trajectory


def records(trajectory):
    return rows(trajectory.path.parent, trajectory.path.name)


def test_format_1_is_still_written(trajectory):
    po.deliver(one_of_each_kind(), trajectory, raise_errors=True)
    assert records(trajectory) == rows(SAMPLES / "format-1", "trajectory.jsonl")


def test_interleaved_runs_each_get_their_own_record(trajectory):
    host = host_of(trajectory)

    async def agent(name):
        with host.run(run_id=name) as run:
            for index in range(2):
                with run.turn(name) as turn:
                    call = turn.tool("echo", [name], call_id="c")
                    for letter in name:
                        await asyncio.sleep(0)
                        turn.text(letter)
                    host.emit(po.GateDecisionContext(index, "c", "echo", name))
                    call.result(name * index)
                    turn.usage(len(name), 1)

    async def main():
        await asyncio.gather(*map(agent, ["three", "a", "to"]))

    asyncio.run(main())
    assert [record["run_id"] for record in records(trajectory)] == ["a", "to", "three"]
    for record in records(trajectory):
        name = record["run_id"]
        assert (record["outcome"], record["total_turns"]) == ("success", 2)
        assert list(record["usage"].values()) == [2 * len(name), 2, None, None, None]
        for index, turn in enumerate(record["turns"]):
            (call,), (response,) = turn["tool_calls"], turn["responses"]
            assert turn["query"] == response["text"] == call["verdict"] == name
            assert (call["input"], call["output"]) == ([name], name * index)


def test_retries_unfinished_calls_and_calls_outside_a_turn(trajectory):
    host, mutable = host_of(trajectory), {"n": 1}
    run = host.run()
    for event in [
        po.TextDeltaContext(0, "void"),
        po.AttemptResetContext(0),
        po.TextDeltaContext(0, "kept"),
        po.ToolPreContext(0, "c", "t", input=mutable),
        po.ToolPostContext(0, "c", "t", is_error=True),
        po.ToolPreContext(0, "c", "t"),
        po.ToolPreContext(None, "d", "t"),
    ]:
        host.emit(event)
    mutable.clear()
    run.end(stop_reason="cancelled")
    (record,) = records(trajectory)
    first, second = record["turns"][0]["tool_calls"]
    assert (first["input"], first["is_error"], second["finished"]) == ({"n": 1}, True, False)
    assert record["turns"][0]["responses"][0]["text"] == "kept"
    assert (record["outcome"], record["tool_calls"][0]["call_id"]) == ("cancelled", "d")


def test_nothing_is_held_once_a_run_has_ended(trajectory):
    def runs(count):
        for _ in range(count):
            with host.run() as run, run.turn("q" * 1000) as turn:
                turn.tool("t", ["x"] * 100)
            turn.text("a straggler")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    host = host_of(trajectory)
    tracemalloc.start()
    try:
        before = runs(10)
        assert runs(300) - before < 20_000
    finally:
        tracemalloc.stop()


def test_losses_show_and_the_runs_of_a_lost_producer_end(trajectory):
    events = [
        stamped(po.RunStartContext(run_id="other"), 1, producer="q"),
        stamped(po.TurnStartContext(3, run_id="joined late"), 7),
        stamped(po.TextDeltaContext(3, "a", run_id="joined late"), 10, missed=2),
        stamped(po.ProducerLostContext(1), 0),
    ]
    po.deliver(events, trajectory, raise_errors=True)
    (record,) = records(trajectory)
    assert (record["run_id"], record["outcome"]) == ("joined late", "lost")
    assert (record["started_at"], record["missed"]) == (None, 2)


def test_a_full_disk_spares_the_run_and_is_counted(trajectory, monkeypatch):
    monkeypatch.setattr(record_sink, "MAX_WAITING_BYTES", 2000)
    with full_disk(100):
        for _ in range(20):
            host_of(trajectory).run().end()
    trajectory.close()
    assert 0 < trajectory.dropped == 20 - len(records(trajectory)) < 20


def of_run(event, seq, producer="parent", run_id="r"):
    return stamped(event.__replace__(run_id=run_id), seq, producer=producer)


@pytest.mark.parametrize("opens_turn", [False, True])
def test_events_of_a_child_that_come_before_the_start_are_kept(trajectory, opens_turn):
    child = [po.TurnStartContext(0)] * opens_turn
    child += [po.ToolPostContext(0, "c", "t", output=1), po.UsageContext(0, 5, 6)]
    events = [of_run(event, seq, "child") for seq, event in enumerate(child, 3)]
    events += [of_run(po.RunStartContext(session_id="s"), 1)]
    events += [of_run(po.ToolPreContext(0, "c", "t"), 2), of_run(po.RunEndContext(True), 9)]
    po.deliver(events, trajectory, raise_errors=True)
    (record,) = records(trajectory)
    assert (record["session_id"], record["usage"]["input_tokens"]) == ("s", 5)
    assert [call["output"] for call in record["turns"][0]["tool_calls"]] == [1]
    assert trajectory.unrecorded == 0


def test_events_that_come_after_the_end_are_counted_and_logged(trajectory, caplog):
    events = [of_run(po.RunStartContext(), 1), of_run(po.RunEndContext(True), 9)]
    late = [po.TurnStartContext(0), po.UsageContext(0, 5, 6), po.CustomContext("in no record", 1)]
    po.deliver(events + [of_run(event, 2, "child") for event in late], trajectory)
    assert (len(records(trajectory)), trajectory.unrecorded) == (1, 2)
    assert "after the end of their run" in caplog.text


def test_early_events_are_bounded_and_counted_if_they_wait_in_vain(trajectory, monkeypatch, caplog):
    monkeypatch.setattr(module, "_MAX_EARLY_EVENTS", 3)
    po.deliver(
        [of_run(po.UsageContext(0, 1, 1), n, run_id=str(n)) for n in range(1, 6)], trajectory
    )
    assert trajectory.unrecorded == 2
    trajectory.close()
    assert trajectory.unrecorded == 5
    assert "neither the start nor the end" in caplog.text


def test_a_call_whose_events_name_different_turns_stands_once(trajectory):
    host = host_of(trajectory)
    with host.run():
        for event in [
            po.ToolPreContext(0, "x", "across"),
            po.GateDecisionContext(None, "x", "across", "allowed"),
            po.ToolCallReceivedContext(0, "z", "no turn"),
            po.ToolPreContext(None, "z", "no turn"),
            po.ToolPostContext(None, "z", "no turn"),
            po.ToolPreContext(0, "again", "never ends"),
            po.ToolPostContext(1, "x", "across"),
            po.ToolPreContext(1, "again", "never ends"),
            po.ToolPostContext(1, "again", "never ends"),
        ]:
            host.emit(event)
    (record,) = records(trajectory)
    assert record["tool_calls"] == []
    assert [
        [(call["call_id"], call["verdict"], call["finished"]) for call in turn["tool_calls"]]
        for turn in record["turns"]
    ] == [
        [("x", "allowed", True), ("z", None, True), ("again", None, False)],
        [("again", None, True)],
    ]


def test_runs_that_are_open_at_close_are_logged(trajectory, caplog):
    po.deliver([of_run(po.RunStartContext(), 1)], trajectory)
    trajectory.close()
    assert "lacks 1 runs that were open" in caplog.text
