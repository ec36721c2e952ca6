"""Kills a journal's producers, readers and savers, and checks that nothing is lost: `make soak`."""

import argparse
import collections
import contextlib
import dataclasses
import itertools
import logging
import mmap
import os
import pickle
import random
import resource
import signal
import tempfile
import time
from pathlib import Path

from pyobserver import EventHub, Journal, ObserverHost, attach, list_hubs, read_events
from tests.evidence.soak import PAYLOADS, payload, start

FAULTS = ("lost", "torn", "repeated", "out of order", "deaths miscounted", "files left")
TEXTS = [payload(index, random.Random(index)) for index in range(PAYLOADS)]
TAIL_EVENTS = 20_000


class Producer:
    """A process that shows us whether its hub is open, and how many of its emits have returned."""

    def __init__(self, folder, publish, **sizes):
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("Q")
        self.process = start(self._run, folder, publish, sizes)

    def _run(self, folder, publish, sizes):
        host = ObserverHost()
        turn = host.run().turn()
        # A busy machine must not count as a stalled disk.
        host.register(EventHub(name="soak", journal=Journal(folder, wait_s=600), **sizes))
        self._shared[0] = 1
        for number in publish():
            turn.text(TEXTS[number % PAYLOADS])
            self._shared[1] = number + 1
        signal.pause()

    @property
    def is_open(self):
        return bool(self._shared[0])

    @property
    def returned(self):
        return self._shared[1]

    def wait_for(self, count):
        while self.returned < count:
            assert self.process.is_alive(), "a producer failed"
            time.sleep(0.0002)


def slowly():
    for number in itertools.count():
        yield number
        time.sleep(0.001)


def with_a_long_tail():
    """The disk fills in the middle of a block, so that most events are only in the ring."""
    logging.disable()
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    return range(TAIL_EVENTS)


@dataclasses.dataclass
class Tally:
    """What a reader has seen, by the pid of each producer."""

    cursor: str = "oldest"
    last: dict = dataclasses.field(default_factory=collections.Counter)
    deaths: dict = dataclasses.field(default_factory=collections.Counter)
    faults: dict = dataclasses.field(default_factory=collections.Counter)

    def add(self, events):
        for seen in events:
            pid = int(seen.producer.partition("-")[0])
            if seen.missed:
                self.faults["lost"] += seen.missed
            if seen.kind == "producer.lost":
                self.deaths[pid] += 1
                continue
            if seen.seq != self.last[pid] + 1 or pid in self.deaths:
                self.faults["repeated" if seen.seq <= self.last[pid] else "out of order"] += 1
            if seen.event.delta != TEXTS[(seen.seq - 1) % PAYLOADS]:
                self.faults["torn"] += 1
            self.last[pid] = seen.seq


def load(path, default):
    return pickle.loads(path.read_bytes()) if path.exists() else default


def store(path, value):
    """The reader's own transaction."""
    path.with_suffix(".new").write_bytes(pickle.dumps(value))
    path.with_suffix(".new").replace(path)


def read_from_cursor(folder, path):
    tally = load(path, Tally())
    reader = read_events(folder, start=tally.cursor, follow=True)
    while True:
        tally.add(reader.recv_batch())
        tally.cursor = reader.cursor
        store(path, tally)


def read_as_consumer(folder, path):
    """A kill may come just before a commit or just after, so the tallies of both are kept."""
    reader = read_events(folder, consumer="billing", follow=True)
    tally, before = load(path, Tally()), path.with_suffix(".before")
    if tally.cursor not in ("oldest", (folder / "billing.consumer").read_text().strip()):
        tally = load(before, None)
    while True:
        store(path, tally)
        reader.commit()
        events = reader.recv_batch()
        store(before, tally)
        tally.add(events)
        tally.cursor = reader.cursor


def read_by_name(_, path):
    """It is never killed, only stopped, so that it goes from the ring to the file and back."""
    reader, tally = attach("soak", follow=True), Tally()
    while True:
        store(path, tally)
        tally.add(reader.recv_batch())


class Soak:
    def __init__(self, scratch, seed):
        self.scratch, self.folder = scratch, scratch / "runs"
        self.rng, self.totals = random.Random(seed), collections.Counter()
        self.dead, self.readers = [], {}
        EventHub(name="soak", journal=self.folder).close()
        for read in read_from_cursor, read_as_consumer, read_by_name:
            self.start_reader(read)
        while not (scratch / "read_by_name").exists():
            time.sleep(0.01)
        self.slow = Producer(self.folder, slowly)

    def start_reader(self, read):
        self.readers[read] = start(read, self.folder, self.scratch / read.__name__)

    def kill(self, process, role):
        process.kill()
        process.join()
        assert process.exitcode in (-signal.SIGKILL, 0), f"one of the {role} failed"
        self.totals.update(["kills", role] if process.exitcode else [])

    def kill_producer(self, producer):
        self.kill(producer.process, "producers")
        self.dead.append((producer.process.pid, producer.is_open, producer.returned))
        producer.process.close()

    @contextlib.contextmanager
    def stopped(self, *readers):
        for reader in readers:
            os.kill(reader.pid, signal.SIGSTOP)
        yield
        for reader in readers:
            os.kill(reader.pid, signal.SIGCONT)

    def kill_in_a_burst(self):
        with self.stopped(*self.rng.sample(list(self.readers.values()), self.rng.randrange(3))):
            producer = Producer(self.folder, itertools.count, capacity=512, arena_bytes=1 << 15)
            producer.wait_for(self.rng.randrange(1, 10_000))
            self.kill_producer(producer)

    def kill_while_opening(self):
        producer = Producer(self.folder, slowly)
        time.sleep(self.rng.random() / 100)
        self.kill_producer(producer)

    def kill_the_slow_producer(self):
        self.kill_producer(self.slow)
        self.slow = Producer(self.folder, slowly)

    def kill_a_reader(self):
        read = self.rng.choice([read_from_cursor, read_as_consumer])
        time.sleep(self.rng.random() / 20)
        self.kill(self.readers[read], "readers")
        self.start_reader(read)

    def kill_savers(self):
        """The readers are stopped meanwhile, or they would be the first to save the ring."""
        with self.stopped(*self.readers.values()):
            producer = Producer(self.folder, with_a_long_tail)
            producer.wait_for(TAIL_EVENTS)
            pid = b"%d-" % producer.process.pid
            marker = next(path for path in self.folder.glob("*.open") if labelled(path, pid))
            self.kill_producer(producer)
            for number in 1, 2, 3:
                part = self.folder / f"{marker.stem}-{number:06}.journal"
                saver = start(list_hubs)
                while saver.is_alive() and not part.exists():
                    pass
                self.kill(saver, "savers")
                self.totals["in mid-save"] += part.exists() and marker.exists()

    def run(self, kills):
        steps = [self.kill_in_a_burst, self.kill_a_reader] * 3
        steps += [self.kill_while_opening, self.kill_the_slow_producer, self.kill_savers]
        while self.totals["kills"] < kills - 1:
            for step in self.rng.sample(steps, len(steps)):
                step()
        self.kill_producer(self.slow)

    def check(self):
        stored = Tally()
        with read_events(self.folder) as reader:
            stored.add(reader)
        self.totals.update(stored.faults, events=stored.last.total())
        for pid, was_open, returned in self.dead:
            # One more emit may have been under way, and a hub that was opening may leave no trace.
            self.totals["lost"] += max(returned - stored.last[pid], 0)
            self.totals["repeated"] += stored.last[pid] > returned + 1
            self.totals["deaths miscounted"] += not was_open <= stored.deaths[pid] <= 1
        for read in self.readers:
            self.check_reader(read, stored)

    def check_reader(self, read, stored):
        opened = [pid for pid, was_open, _ in self.dead if was_open]
        tally, give_up_at = Tally(), time.monotonic() + 60
        while time.monotonic() < give_up_at and not all(tally.deaths[pid] for pid in opened):
            assert self.readers[read].is_alive(), f"{read.__name__} failed"
            time.sleep(0.05)
            tally = load(self.scratch / read.__name__, tally)
        self.totals.update(tally.faults)
        self.totals["lost"] += (stored.last - tally.last).total()
        self.totals["repeated"] += (tally.last - stored.last).total()
        for pid, was_open, _ in self.dead:
            self.totals["deaths miscounted"] += not was_open <= tally.deaths[pid] <= 1

    def close(self):
        for process in self.readers.values():
            process.kill()
            process.join()


def labelled(path, text):
    with contextlib.suppress(FileNotFoundError):
        return b"\0" + text in path.read_bytes()[:64]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        tmpfs = "/dev/shm" if os.path.isdir("/dev/shm") else None
        hubs = stack.enter_context(tempfile.TemporaryDirectory(dir=tmpfs))
        os.environ["PYOBSERVER_DIR"] = hubs
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with contextlib.closing(Soak(scratch, options.seed)) as soak:
            soak.run(options.kills)
            soak.check()
        list_hubs()
        soak.totals["files left"] = len([*os.listdir(hubs), *soak.folder.glob("*.open")])
    shown = ("kills", "producers", "readers", "savers", "in mid-save", "events", *FAULTS)
    print(", ".join(f"{soak.totals[key]:,} {key}" for key in shown))
    return any(soak.totals[fault] for fault in FAULTS)


if __name__ == "__main__":
    raise SystemExit(main())
