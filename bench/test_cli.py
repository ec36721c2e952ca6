"""How `stats` grows with its ledger, and what reading by columns saves `top`.

BENCH_FULL=1 takes ten million rows, which need 2 GB of temporary space, in place of one million.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import time

import pytest

import pyobserver as po
from pyobserver.cli.top.board import Board

ROWS = 10_000_000 if os.environ.get("BENCH_FULL") else 1_000_000
RUN_ROWS = 100
RUNS_AT_ONCE = 20

# Imports are left out of the time: they would flatter the larger ledger.
MEASURED_STATS = """
import sys, time
import pyobserver.cli.stats
began = time.process_time_ns()
code = pyobserver.cli.main(["stats", sys.argv[1], "--json"])
cpu_ns = time.process_time_ns() - began
peak_kib = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
print(cpu_ns, peak_kib, file=sys.stderr)
sys.exit(code)
"""


def emit_runs(host, rows):
    """Interleaved runs of 92 deltas, a tool call and their usage."""
    for _ in range(rows // (RUN_ROWS * RUNS_AT_ONCE)):
        turns = [host.run().turn("What is in the file?") for _ in range(RUNS_AT_ONCE)]
        for _ in range(RUN_ROWS - 8):
            for turn in turns:
                turn.text(" token")
        for turn in turns:
            turn.emit(po.StreamContext(0, model="model"))
            turn.usage(1200, 92, model="model")
            turn.tool("read_file", {"path": "notes.txt"}).result("the file's text")
            turn.run.end()


@pytest.fixture(scope="module")
def ledgers(tmp_path_factory):
    paths = {}
    for rows in ROWS // 10, ROWS:
        host = po.ObserverHost()
        with po.EventLedgerObserver(tmp_path_factory.mktemp("ledger")) as ledger:
            host.register(ledger)
            emit_runs(host, rows)
        paths[rows] = ledger.path
    yield paths
    for path in paths.values():
        path.unlink()


def run_stats(ledgers, rows):
    """CPU nanoseconds for a row, and the peak memory in MB."""
    command = [sys.executable, "-c", MEASURED_STATS, str(ledgers[rows])]
    done = subprocess.run(command, capture_output=True, check=True)
    report = json.loads(done.stdout)
    assert (report["events"], report["runs"]) == (rows, rows // RUN_ROWS)
    cpu_ns, peak_kib = map(int, done.stderr.split())
    return cpu_ns / rows, peak_kib * 1024 / 1e6


@pytest.mark.timeout(1200)
def test_stats_time_is_in_proportion_to_the_rows(race, ledgers):
    smaller = f"itself on {ROWS // 10:,} rows"
    race(
        f"stats on {ROWS:,} rows, CPU for a row",
        lambda: run_stats(ledgers, ROWS)[0],
        {smaller: lambda: run_stats(ledgers, ROWS // 10)[0]},
        targets={smaller: 1.2},
        rounds=3,
        warm_up=False,
    )


@pytest.mark.timeout(1200)
def test_stats_memory_stays_under_its_limit(race, ledgers):
    peers = {
        f"itself on {ROWS // 10:,} rows": lambda: run_stats(ledgers, ROWS // 10)[1],
        "the limit": lambda: 200.0,
    }
    race(
        f"stats on {ROWS:,} rows, peak memory",
        lambda: run_stats(ledgers, ROWS)[1],
        peers,
        unit="MB",
        targets={"the limit": 1.0},
        rounds=1,
        warm_up=False,
    )


def test_top_takes_in_deltas_by_columns(race):
    events, host = 64_000, po.ObserverHost()

    def cost(take_in):
        with hub.subscribe() as subscription:
            for _ in range(events // len(turns)):
                host.text_batch(turns, [" token"] * len(turns))
            board, began = Board(), time.thread_time_ns()
            while board.events < events:
                take_in(board, subscription)
            return (time.thread_time_ns() - began) / events

    def by_columns(board, subscription):
        board.add_columns(subscription.recv_columns(8192))

    def by_objects(board, subscription):
        board.add_events(subscription.recv_batch(8192))

    with po.EventHub() as hub:
        turns = [host.run().turn() for _ in range(64)]
        host.register(hub)
        race(
            "top's board, CPU for a delta of 64 runs",
            functools.partial(cost, by_columns),
            {"itself by event objects": functools.partial(cost, by_objects)},
            rounds=7,
        )
