"""What the fold costs its users, and how fast `stats`, `runs` and `show` are on a journal."""

import contextlib
import functools
import io
import json
import time

import pytest

import pyobserver as po
from pyobserver.cli import main
from pyobserver.runs import RunTracker

EVENTS = 500_000
AT_ONCE = 20
ON_JSONL = "`stats` on the same events in JSONL"


def emit_runs(host, runs, deltas):
    """Interleaved runs, each with its usage and a tool call: eight events beside the deltas."""
    for _ in range(runs // AT_ONCE):
        turns = [host.run().turn("What is in the file?") for _ in range(AT_ONCE)]
        for _ in range(deltas):
            host.text_batch(turns, [" token"] * AT_ONCE)
        for turn in turns:
            turn.emit(po.StreamContext(0, model="gpt-4o"))
            turn.usage(1200, deltas, model="gpt-4o")
            turn.tool("read_file", {"path": "notes.txt"}).result("the file's text")
            turn.run.end()
    return turns[0].run.id


def write_journal(folder, runs, deltas):
    """Returns the id of one of its runs."""
    host = po.ObserverHost()
    with po.EventHub(journal=folder) as hub:
        host.register(hub)
        return emit_runs(host, runs, deltas)


def command(*args):
    """Its CPU time in ns, and what it printed. Imports are left out, by the race's warm-up."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        began = time.process_time_ns()
        assert main([*map(str, args), "--json"]) == 0
        cost = time.process_time_ns() - began
    return cost, json.loads(out.getvalue())


@pytest.fixture(scope="module", params=[92, 992])
def stores(request, tmp_path_factory):
    journal, ledger = tmp_path_factory.mktemp("journal"), tmp_path_factory.mktemp("ledger")
    write_journal(journal, runs := EVENTS // (request.param + 8), request.param)
    with po.read_events(journal) as events, po.EventLedgerObserver(ledger) as writer:
        po.deliver(events, writer)
    return journal, ledger, runs, request.param


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["stats", "runs"])
def test_a_report_on_a_journal(race, stores, name):
    journal, ledger, runs, deltas = stores

    def cost(name, source):
        cpu_ns, report = command(name, source)
        assert (report["runs"] if name == "stats" else len(report)) == runs
        return cpu_ns / EVENTS

    race(
        f"`{name}` on a journal with {deltas} deltas to a run, CPU for an event",
        functools.partial(cost, name, journal),
        {ON_JSONL: functools.partial(cost, "stats", ledger)},
        targets={ON_JSONL: 0.1},
        rounds=3,
    )


@pytest.mark.timeout(600)
def test_show_hardly_slows_as_the_journal_grows(race, tmp_path):
    def showing(runs):
        run_id = write_journal(folder := tmp_path / str(runs), runs, 20)

        def cost():
            cpu_ns, record = command("show", folder, run_id[:8])
            assert (record["run_id"], record["outcome"]) == (run_id, "success")
            return cpu_ns / 1e6

        return cost

    smaller = "itself on 10,000 runs"
    peers = {smaller: showing(10_000)}
    race("`show` on 100,000 runs, CPU", showing(100_000), peers, unit="ms", targets={smaller: 2})


@pytest.mark.parametrize("holds_text", [True, False])
def test_the_fold(race, holds_text):
    host = po.ObserverHost()
    with po.EventHub() as hub, hub.subscribe() as reader:
        host.register(hub)
        emit_runs(host, 200, 92)
        events = reader.recv_batch(1 << 16)

    class Idle(po.EventObserver):
        def on_event(self, seen):
            pass

    options = {} if holds_text else {"keep": None, "history": False}
    race(
        f"`deliver` to a `RunTracker` {'with' if holds_text else 'without'} text, for an event",
        lambda: po.deliver(events, RunTracker(**options)),
        {"an observer that does nothing": lambda: po.deliver(events, Idle())},
        per=len(events),
    )
