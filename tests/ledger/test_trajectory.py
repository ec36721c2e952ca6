import asyncio
import gc
import tracemalloc

import pytest

import pyobserver as po
from pyobserver.ledger import sink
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
    monkeypatch.setattr(sink, "MAX_WAITING_BYTES", 2000)
    with full_disk(100):
        for _ in range(20):
            host_of(trajectory).run().end()
    trajectory.close()
    assert 0 < trajectory.dropped == 20 - len(records(trajectory)) < 20
