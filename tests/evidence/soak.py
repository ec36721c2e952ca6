"""Kills producers at random moments while readers check every event: `make soak`."""

import argparse
import collections
import contextlib
import mmap
import multiprocessing
import os
import random
import signal
import tempfile
import time
import zlib

from pyobserver import EventHub, ObserverHost, attach, list_hubs

# A prime, so that what overwrites a record is never the same payload again.
PAYLOADS = 4099
FAULTS = ("torn", "repeated", "out of order", "miscounted")


def payload(index, rng):
    size = rng.randrange(4000) if index % 64 == 0 else rng.randrange(24)
    body = f"{index:04x}" + "".join(rng.choices("abcdefg" if index % 8 else "aé日🙂", k=size))
    return f"{zlib.crc32(body.encode()):08x}{body}"


def is_whole(delta, seq):
    body = delta[8:]
    checksum = f"{zlib.crc32(body.encode()):08x}"
    return delta[:8] == checksum and body[:4] == f"{(seq - 1) % PAYLOADS:04x}"


def produce(payloads, rounds_done):
    host = ObserverHost()
    turn = host.run().turn()
    host.register(EventHub(512, name="soak", arena_bytes=1 << 15))
    turns = [turn] * PAYLOADS
    while True:
        if rounds_done[0] % 2:
            host.text_batch(turns, payloads)
        else:
            for delta in payloads:
                turn.text(delta)
        rounds_done[0] += 1


def read(results):
    """Sends a tally for each producer when it is lost."""
    tallies = collections.defaultdict(collections.Counter)
    sub = attach("soak", follow=True)
    results.send("attached")
    for seen in sub:
        tally = tallies[seen.producer]
        last = tally["received"] + tally["missed"]
        tally["missed"] += seen.missed
        if seen.kind == "producer.lost":
            results.send(tallies.pop(seen.producer))
            continue
        tally["received"] += 1
        tally["torn"] += not is_whole(seen.event.delta, seen.seq)
        tally["repeated"] += seen.seq == last
        tally["out of order"] += seen.seq < last
        tally["miscounted"] += seen.seq != last + seen.missed + 1


def start(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args, daemon=True)
    process.start()
    return process


def start_reader():
    ours, theirs = multiprocessing.Pipe()
    process = start(read, theirs)
    theirs.close()
    ours.recv()
    return process, ours


def published_by_the_dead(producer):
    """Stop it where it is, read its count, and kill it there."""
    os.kill(producer.pid, signal.SIGSTOP)
    os.waitpid(producer.pid, os.WUNTRACED)
    [hub] = list_hubs()
    producer.kill()
    producer.join()
    return next(ring.published for ring in hub.producers if ring.pid == producer.pid)


def one_life(payloads, rounds, readers, rng, totals):
    rounds_done = memoryview(mmap.mmap(-1, 8)).cast("Q")
    producer = start(produce, payloads, rounds_done)
    stalled = readers[-1][0]
    while rounds_done[0] < rounds:
        assert producer.is_alive()
        os.kill(stalled.pid, rng.choice([signal.SIGSTOP, signal.SIGCONT]))
        time.sleep(rng.random() / 500)
    published = published_by_the_dead(producer)
    os.kill(stalled.pid, signal.SIGCONT)
    totals["miscounted"] += not 0 <= published - rounds_done[0] * PAYLOADS <= PAYLOADS
    totals.update(kills=1, published=published)
    for _, results in readers:
        assert results.poll(60), "a reader never heard of the death"
        tally = results.recv()
        tally["miscounted"] += tally["received"] + tally["missed"] != published
        totals.update(tally)


def soak(kills, events):
    rng, totals = random.Random(0), collections.Counter()
    payloads = [payload(index, rng) for index in range(PAYLOADS)]
    readers = [start_reader(), start_reader()]
    try:
        for left in range(kills, 0, -1):
            share = (events - totals["published"]) / left * (1 if left == 1 else rng.random() * 2)
            one_life(payloads, max(share, 0) // PAYLOADS + 1, readers, rng, totals)
            if left % 10 == 0:
                readers[0][0].kill()
                readers[0] = start_reader()
    finally:
        for process, _ in readers:
            process.kill()
            process.join()
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--events", type=int, default=1_000_000_000)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        tmpfs = "/dev/shm" if os.path.isdir("/dev/shm") else None
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=tmpfs))
        os.environ["PYOBSERVER_DIR"] = folder
        totals = soak(options.kills, options.events)
        list_hubs()
        totals["files left"] = len(os.listdir(folder))
    faults = (*FAULTS, "files left")
    print(
        ", ".join(f"{totals[key]:,} {key}" for key in ("kills", "published", "received", *faults))
    )
    return any(totals[fault] for fault in faults)


if __name__ == "__main__":
    raise SystemExit(main())
