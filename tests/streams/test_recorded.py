"""Real replies of eleven providers, through every way in and out."""

import asyncio
import json
import random
from collections import defaultdict

import pytest

import pyobserver
from pyobserver import ObservedEvent
from pyobserver.streams import aread_sse, read_sse, tap
from tests.streams.recorded import recordings

SUBSCRIBER = """
    import sys
    from pyobserver import attach

    with attach(sys.argv[1]) as events, open(sys.argv[2], "wb") as out:
        for seen in events:
            row = seen.to_json()
            out.write((row if isinstance(row, bytes) else row.encode()) + b"\\n")
        print(events.missed)
"""


def cut_at_random(body, chance):
    longest = chance.choice([9, 200, 5000])
    start = 0
    while start < len(body):
        yield body[start : (start := start + chance.randint(0, longest))]


def check_all(events, rows):
    by_run = defaultdict(list)
    for seen in events:
        by_run[seen.run_id].append(seen.event)
    assert list(by_run) == [row.file for row in rows]
    for row in rows:
        row.check(by_run[row.file])


def turns(host, rows):
    for row in rows:
        with host.run(run_id=row.file) as run, run.turn() as turn:
            yield row, turn


@pytest.mark.parametrize("is_cut", [False, True], ids=["whole", "cut"])
def test_every_stream_reaches_another_process_and_the_ledger(is_cut, start_process, tmp_path):
    rows, chance = recordings(), random.Random(493)
    assert len(rows) == 493
    host = pyobserver.ObserverHost(raise_errors=True)
    hub = pyobserver.EventHub(name="replies", arena_bytes=16 << 20)
    with hub, pyobserver.EventLedgerObserver(tmp_path) as ledger:
        host.register(hub)
        host.register(ledger)
        subscriber = start_process(SUBSCRIBER, hub.name, tmp_path / "seen")
        hub.wait_for_subscribers(timeout=60)
        for row, turn in turns(host, rows):
            read_sse(cut_at_random(row.body, chance) if is_cut else row.body, turn)
    assert subscriber.communicate(timeout=60)[0] == "0\n"
    check_all(map(ObservedEvent.from_json, (tmp_path / "seen").read_bytes().splitlines()), rows)
    check_all(pyobserver.read_ledger(tmp_path), rows)


def test_every_stream_reads_the_same_async_and_with_its_format_named(host, log):
    async def lines(body):
        for line in body.splitlines(keepends=True):
            yield line

    async def main():
        for row, turn in turns(host, recordings()):
            await aread_sse(lines(row.body), turn, row.format)

    asyncio.run(main())
    check_all(log.events, recordings())


def test_every_stream_reads_the_same_as_dicts(host, log):
    for row, turn in turns(host, recordings()):
        lines = [line for line in row.body.splitlines() if line.startswith(b"data: {")]
        chunks = [json.loads(line[5:]) for line in lines]
        assert list(tap(chunks, turn)) == [json.loads(line[5:]) for line in lines]
    check_all(log.events, recordings())
