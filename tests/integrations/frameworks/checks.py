"""What must hold of the events of any integration."""

import asyncio
import gc
from collections import Counter

from pyobserver import Run, RunEndContext, ToolPostContext, TurnEndContext


def assert_well_formed(log):
    """Every start has one end, and everything happens inside its run and its turn."""
    runs, turns, calls = set(), set(), Counter()
    for seen in log.events:
        run, turn = seen.run_id, (seen.run_id, seen.turn)
        if seen.kind == "run.start":
            assert run not in runs
            runs.add(run)
        elif seen.kind == "turn.start":
            assert turn not in turns
            turns.add(turn)
        assert run in runs, seen
        assert seen.turn is None or turn in turns, seen
        if seen.kind in ("tool.call", "tool.result"):
            call = *turn, seen.event.call_id
            calls[call] += 1 if seen.kind == "tool.call" else -1
            assert calls[call] >= 0, seen
        elif seen.kind == "turn.end":
            turns.remove(turn)
        elif seen.kind == "run.end":
            runs.remove(run)
    assert (runs, turns, +calls) == (set(), set(), Counter())


def assert_nothing_kept(host):
    gc.collect()
    assert [item for item in gc.get_objects() if type(item) is Run and item.host is host] == []


def outcomes(log, kind=RunEndContext):
    """Of each run or turn: "ok", its stop reason, or the type of its error."""
    assert all(
        end.success == (not end.error and end.stop_reason != "cancelled") for end in log.of(kind)
    )
    return [end.stop_reason or (end.error or "ok").partition(":")[0] for end in log.of(kind)]


def turn_outcomes(log):
    return outcomes(log, TurnEndContext)


def results(log):
    """Each tool result by its call's id, which must have only one."""
    by_id = {result.call_id: result for result in log.of(ToolPostContext)}
    assert len(by_id) == len(log.of(ToolPostContext))
    return by_id


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.002)

    await asyncio.wait_for(poll(), 30)
