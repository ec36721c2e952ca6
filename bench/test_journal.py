"""What a journal costs in time and space, and how fast it is read."""

import contextlib
import itertools
import json
import shutil
import sqlite3
import time

import psutil
import pytest

import pyobserver as po
from bench.tokens import EMPTY, Empty, looping, tokens
from bench.transports import BATCH, RUN_ID, Batched, redis_server
from tests.support import run_python

HOLD_S = 10
SQLITE = f"SQLite in WAL mode, {BATCH} to a transaction"


@contextlib.contextmanager
def journaled(folder, runs=1):
    """Yields the turns of that many runs. Leaving it closes the hub, which saves the rest."""
    shutil.rmtree(folder, ignore_errors=True)
    host = po.ObserverHost()
    turns = [host.run().turn() for _ in range(runs)]
    with po.EventHub(journal=folder) as hub:
        host.register(hub)
        yield turns
        assert hub.flush()


def count_by_columns(source, **options):
    count = 0
    with po.read_events(source, **options) as reader, contextlib.suppress(po.HubClosed):
        while True:
            count += len(reader.recv_columns(8192))
    assert reader.missed == 0
    return count


def repeat_for(seconds, loop):
    """How many times it ran."""
    times, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        loop()
        times += 1
    return times


def test_a_token_into_a_journal(race, tmp_path):
    items = tokens(100_000)

    def ours():
        with journaled(tmp_path) as [turn]:
            began = time.perf_counter_ns()
            count = repeat_for(HOLD_S, looping("text", turn, items)) * len(items)
        cost = (time.perf_counter_ns() - began) / count
        assert count_by_columns(tmp_path) == count
        shutil.rmtree(tmp_path)
        return cost

    def empty():
        began = time.perf_counter_ns()
        count = repeat_for(HOLD_S / 2, looping("method", Empty(), items)) * len(items)
        return (time.perf_counter_ns() - began) / count

    work = f"`turn.text(token)` into a hub with a journal, held for {HOLD_S} s without loss"
    race(
        work,
        ours,
        {EMPTY: empty},
        targets={EMPTY: 1.25},
        rounds=3,
        warm_up=False,
        headline=(1, EMPTY),
    )


def cpu_ns(loop, count, others=lambda: 0):
    began = time.process_time_ns() + others()
    loop()
    return (time.process_time_ns() + others() - began) / count


def sqlite_cpu_ns(path, items):
    for old in path.parent.glob(f"{path.name}*"):
        old.unlink()
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=NORMAL")
        database.execute("CREATE TABLE deltas (run_id TEXT, turn INT, delta TEXT, time_ns INT)")
        # One statement for the whole batch is quicker than `executemany`.
        insert = f"INSERT INTO deltas VALUES {','.join(['(?,?,?,?)'] * BATCH)}"

        def store(rows):
            with database:
                database.execute(insert, list(itertools.chain.from_iterable(rows)))

        return cpu_ns(looping("text", Batched((RUN_ID, 0), store), items), len(items))


def redis_cpu_ns(socket_path, items):
    """With hiredis, over a Unix socket, and with replies off. The server's CPU counts too."""
    import hiredis
    import redis

    with redis.Redis(unix_socket_path=socket_path, protocol=2) as client:
        client.flushall()
        server = psutil.Process(client.info()["process_id"])
        connection = client.connection_pool.get_connection()
        connection.send_command("CLIENT", "REPLY", "OFF")

        def store(rows):
            commands = (
                hiredis.pack_command(
                    ("XADD", "chat", "*", "r", run, "t", turn, "d", delta, "n", at)
                )
                for run, turn, delta, at in rows
            )
            connection.send_packed_command([b"".join(commands)])

        def loop():
            looping("text", Batched((RUN_ID, 0), store), items)()
            connection.send_command("CLIENT", "REPLY", "ON")
            connection.read_response()

        cost = cpu_ns(loop, len(items), lambda: sum(server.cpu_times()[:2]) * 1e9)
        assert client.xlen("chat") == len(items)
        return cost


def test_cpu_beside_other_stores(race, tmp_path):
    many, few = tokens(10_000_000), tokens(BATCH * 1000)

    def ours():
        shutil.rmtree(tmp_path / "journal", ignore_errors=True)

        def write():
            with journaled(tmp_path / "journal") as [turn]:
                looping("text", turn, many)()

        return cpu_ns(write, len(many))

    with redis_server("--appendonly", "yes", "--appendfsync", "no") as socket_path:
        peers = {
            SQLITE: lambda: sqlite_cpu_ns(tmp_path / "peer.db", few),
            "Redis Streams with AOF, and its server": lambda: redis_cpu_ns(socket_path, few),
        }
        work = "a token into a hub with a journal, CPU of the whole process"
        race(
            work, ours, peers, targets=dict.fromkeys(peers, 1 / 20), rounds=5, headline=(2, SQLITE)
        )


@pytest.mark.parametrize(
    ("runs", "rate", "limit"), [(1, None, 16), (256, None, 16), (256, 50, 24), (1, 50, None)]
)
def test_bytes_for_a_token(race, tmp_path, runs, rate, limit):
    steps = 1_000_000 // runs if rate is None else rate * 5

    def ours():
        with journaled(tmp_path, runs) as turns:
            began = time.perf_counter()
            for step in range(steps):
                for index, turn in enumerate(turns):
                    # The runs are not in step, as those of a server's clients are not.
                    while rate and time.perf_counter() < began + (step + index / runs) / rate:
                        pass
                    turn.text("word")
        return sum(path.stat().st_size for path in tmp_path.iterdir()) / (steps * runs)

    pace = "in a burst" if rate is None else f"at {rate} tokens a second"
    race(
        f"a token of 4 bytes in a journal, from {runs} run{'s' * (runs > 1)} {pace}",
        ours,
        {"the limit": lambda: limit} if limit else {},
        unit="bytes",
        targets={"the limit": 1},
        rounds=1,
        warm_up=False,
    )


def test_reading_by_columns(race, tmp_path):
    journal, ledger, count = tmp_path / "journal", tmp_path / "ledger", 500_000
    with journaled(journal) as [turn]:
        looping("text", turn, tokens(count))()
    with po.read_events(journal) as events, po.EventLedgerObserver(ledger) as writer:
        po.deliver(events, writer)

    def ours():
        assert count_by_columns(journal) == count

    def by_ledger():
        for _ in po.read_ledger(ledger):
            pass

    peers = {"`read_ledger`": by_ledger}
    targets = dict.fromkeys(peers, 1 / 15)
    race("an event read from a journal by columns", ours, peers, per=count, targets=targets)


# A run that lies across two chapters costs twice as much, so the figure is a mean over many runs.
# The first search only warms up.
FIND = """
    import json, sys, time
    from pyobserver import read_events
    times = []
    for run_id in sys.argv[2:]:
        began = time.perf_counter_ns()
        assert sum(1 for _ in read_events(sys.argv[1], run_id=run_id)) == 1004
        times.append(time.perf_counter_ns() - began)
    peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")]
    print(json.dumps({"ns": sum(times[1:]) / len(times[1:]), "MB": int(peak[0].split()[1]) / 1000}))
"""


@pytest.fixture(scope="module")
def large_journals():
    """Each with the ids of 40 runs from all over it. The first test that needs them fills them."""
    journals = {}
    yield journals
    for folder, *_ in journals.values():
        shutil.rmtree(folder)


def write_runs(folder, count):
    """Runs of 1,000 tokens, 50 at a time."""
    host, ids = po.ObserverHost(), []
    deltas = tokens(50_000)
    with po.EventHub(journal=folder) as hub:
        host.register(hub)
        for _ in range(count // len(deltas)):
            runs = [host.run() for _ in range(50)]
            turns = [run.turn() for run in runs]
            host.text_batch(turns * 1000, deltas)
            for turn in turns:
                turn.end()
                turn.run.end()
            ids.append(runs[0].id)
    return folder, *ids[:: len(ids) // 40]


@pytest.mark.parametrize(
    ("unit", "what", "target"), [("ns", "time", 2), ("MB", "peak memory", 1.1)]
)
def test_finding_one_run(race, large_journals, tmp_path_factory, unit, what, target):
    for count in {10_000_000, 100_000_000} - large_journals.keys():
        large_journals[count] = write_runs(tmp_path_factory.mktemp("journal"), count)

    def find(count):
        return lambda: json.loads(run_python(FIND, *large_journals[count]).stdout)[unit]

    peers = {"the same in 10 million": find(10_000_000)}
    work = f"finding one run in a journal of 100 million tokens: {what}"
    race(work, find(100_000_000), peers, unit=unit, targets=dict.fromkeys(peers, target), rounds=5)
