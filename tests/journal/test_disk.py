"""A disk that is full, slow, hung or read-only, and the rings that wait for it."""

import itertools
import os
import shutil
import subprocess
import textwrap

import pytest

from pyobserver import list_hubs, read_events
from tests.evidence.toolchain import STRICT, program, run
from tests.hub.helpers import drain, numbers
from tests.journal.helpers import deaths, read_all, snapshot
from tests.support import ROOT, cli_command, python_command, released

RING = 256
# `disk` sets the variables of faulty_disk.c. A wait that must not happen is one of an hour.
PRELUDE = f"""
import ctypes, errno, os, signal, sys, threading, time
from pyobserver import *
from pyobserver.tools import *
folder, HOUR = sys.argv[1], 3600
host = ObserverHost(raise_errors=True)
turn = host.run().turn()

def disk(**faults):
    for name, value in faults.items():
        ctypes.c_long.in_dll(ctypes.CDLL(None), name).value = value

def open_hub(capacity={RING}, wait_s=HOUR, **settings):
    journal = Journal(folder, wait_s=wait_s, **settings)
    hub = EventHub(capacity, name="chat", arena_bytes=1 << 16, journal=journal)
    host.register(hub)
    return hub

def publish(start, stop):
    for number in range(start, stop):
        turn.text(str(number))

def recover(hub):
    disk(write_errno=0, sync_errno=0, is_hung=0)
    saver = hub._publisher._saving.saver
    while saver.is_failing or saver.has_stalled or saver.saved < saver.head:
        time.sleep(0.005)
"""


@pytest.fixture(scope="module")
def faulty_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("disk") / "faulty_disk.so"
    source = ROOT / "tests/journal/faulty_disk.c"
    run(program("cc"), *STRICT, "-shared", "-fPIC", source, "-o", library, "-ldl")
    return library


@pytest.fixture
def on_faulty_disk(faulty_disk, folder):
    def on_faulty_disk(code):
        preloaded = f"{os.environ.get('LD_PRELOAD', '')} {faulty_disk}"
        environment = os.environ | {"LD_PRELOAD": preloaded, "FAULTY_FOLDER": str(folder)}
        command = python_command(PRELUDE + textwrap.dedent(code), folder)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done

    return on_faulty_disk


def check_accounted_for(folder, count, kept):
    """Every event is read or counted where it was lost, and those of `kept` are read."""
    events, reader = read_all(folder)
    assert [seen.seq - 1 for seen in events] == numbers(events)
    assert [seen.seq for seen in events] == [*itertools.accumulate(e.missed + 1 for e in events)]
    assert len(events) + reader.missed == count
    assert set(kept) <= set(numbers(events))
    return reader.missed


def check_whole(source, count, *, died):
    events, reader = read_all(source)
    assert (numbers(events), reader.missed, deaths(events)) == (list(range(count)), 0, died)


def states():
    return [producer.state for hub in list_hubs(unsaved=True) for producer in hub.producers]


@pytest.mark.parametrize(
    ("code", "cause"), [("ENOSPC", "No space left"), ("EIO", "Input/output error")]
)
def test_a_failing_disk_holds_nothing_up_and_its_loss_is_counted(
    on_faulty_disk, folder, code, cause
):
    done = on_faulty_disk(f"""
        hub = open_hub()
        live = hub.subscribe()
        publish(0, 100)
        assert hub.flush()
        disk(write_errno=errno.{code})
        assert len(live.recv_batch()) == 100
        for number in range(100, 2000):
            turn.text(str(number))
            assert live.recv().event.delta == str(number)
        assert not hub.flush()
        recover(hub)
        publish(2000, 3000)
        assert hub.flush()
    """)
    assert done.stderr.count(f"the journal {folder} cannot be written ({cause}") == 1
    assert check_accounted_for(folder, 3000, [*range(100), *range(2000 - RING, 3000)]) > 1000


def test_a_block_that_the_disk_cut_short_is_completed(on_faulty_disk, folder, caplog):
    on_faulty_disk("""
        from resource import *
        hub = open_hub()
        for start, room in enumerate([1, 31, 32, 40]):
            size = os.path.getsize(f"{folder}/000001-000000.journal")
            setrlimit(RLIMIT_FSIZE, (size + room, RLIM_INFINITY))
            publish(start * 50, start * 50 + 50)
            assert not hub.flush()
            setrlimit(RLIMIT_FSIZE, (RLIM_INFINITY, RLIM_INFINITY))
            recover(hub)
    """)
    check_whole(folder, 200, died=False)
    assert not caplog.text


def test_a_failed_sync_is_no_flush(on_faulty_disk):
    on_faulty_disk("""
        hub = open_hub(fsync=HOUR)
        disk(sync_errno=errno.EIO)
        publish(0, 10)
        assert not hub.flush()
        recover(hub)
        publish(10, 20)
        assert hub.flush()
    """)


def test_a_disk_that_is_full_at_the_opening(on_faulty_disk, folder):
    done = on_faulty_disk("""
        disk(write_errno=errno.ENOSPC)
        hub = open_hub()
        publish(0, 1000)
        assert not hub.flush()
        recover(hub)
        publish(1000, 2000)
    """)
    assert "No space left" in done.stderr
    assert check_accounted_for(folder, 2000, range(1000 - RING, 2000)) == 1000 - RING


@pytest.mark.parametrize("ending", ["hub.close()", "sys.exit()", "os._exit(0)"])
@pytest.mark.parametrize("since", ["the opening", "later"])
def test_a_hub_that_ends_on_a_full_disk_leaves_its_ring_to_be_saved(
    on_faulty_disk, folder, hub_folder, ending, since
):
    on_faulty_disk(f"""
        disk(write_errno=errno.ENOSPC * {since == "the opening"})
        hub = open_hub()
        disk(write_errno=errno.ENOSPC)
        publish(0, 200)
        {ending}
    """)
    assert len(list(hub_folder.glob("*.ring"))) == 1
    check_whole(folder, 200, died="os." in ending)
    assert not [*hub_folder.iterdir(), *folder.glob("*.open")]
    check_whole(folder, 200, died="os." in ending)


def test_a_slow_disk_paces_the_producer(on_faulty_disk, folder):
    on_faulty_disk("""
        open_hub()
        disk(write_delay_us=5000)
        publish(0, 5000)
        host.text_batch([turn] * 5000, [str(number) for number in range(5000, 10_000)])
    """)
    check_whole(folder, 10_000, died=False)


def test_the_producer_waits_only_a_ring_ahead_while_threads_and_handlers_run(
    on_faulty_disk, folder
):
    on_faulty_disk(f"""
        hub = open_hub()
        disk(is_hung=1)
        publish(0, {RING})

        def free_the_disk(*_):
            global freed_ns
            assert list_hubs()[0].producers[0].published == {RING}
            freed_ns = time.time_ns()
            disk(is_hung=0)

        signal.signal(signal.SIGUSR1, free_the_disk)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        live = hub.subscribe()
        publish({RING}, {RING + 1})
        assert live.recv().time_ns >= freed_ns - 1_000_000
        publish({RING + 1}, 1000)
    """)
    check_whole(folder, 1000, died=False)


def test_ctrl_c_ends_the_wait(on_faulty_disk, folder):
    on_faulty_disk(f"""
        hub = open_hub()
        disk(is_hung=1)
        publish(0, {RING})
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            turn.text("never")
        except KeyboardInterrupt:
            disk(is_hung=0)
        publish({RING}, 300)
    """)
    assert numbers(read_all(folder)[0]) == list(range(300))


def test_after_a_stall_nobody_waits_until_the_journal_has_caught_up(on_faulty_disk, folder):
    """If each event waited, this would take a quarter of an hour."""
    done = on_faulty_disk("""
        hub = open_hub(wait_s=0.5)
        disk(is_hung=1)
        began = time.monotonic()
        publish(0, 2000)
        assert time.monotonic() - began >= 0.5
        assert not hub.flush(0.05)
        recover(hub)
        disk(write_delay_us=2000)
        publish(2000, 5000)
        assert hub.flush()
    """)
    assert "freed no room for 0.5 s" in done.stderr
    assert check_accounted_for(folder, 5000, range(2000 - RING, 5000)) > 1000


def test_a_wait_of_zero_never_waits_and_a_flush_owns_up(on_faulty_disk, folder):
    on_faulty_disk("""
        hub = open_hub(wait_s=0)
        disk(is_hung=1)
        publish(0, 2000)
        recover(hub)
        assert not hub.flush()
        publish(2000, 2010)
        assert hub.flush()
    """)
    assert check_accounted_for(folder, 2010, range(2000 - RING, 2010)) > 1000


@pytest.mark.parametrize("ending", ["hub.close()", "sys.exit()"])
def test_closing_gives_up_on_a_hung_disk_and_leaves_the_ring(on_faulty_disk, folder, ending):
    on_faulty_disk(f"""
        hub = open_hub(wait_s=0.1)
        disk(is_hung=1)
        publish(0, 200)
        assert not hub.flush(0.05)
        {ending}
    """)
    check_whole(folder, 200, died=False)


@pytest.mark.parametrize("fault", ["write_errno=errno.ENOSPC", "is_hung=1"])
def test_the_gate_stops_a_call_that_the_journal_lacks(on_faulty_disk, fault):
    on_faulty_disk(f"""
        import pyobserver.tools.audit
        hub, ran = open_hub(wait_s=1), []
        gate = ToolGate(lambda call: Allow(), audit=hub)

        def verdict():
            with hub.subscribe(kinds=["gate.decision"]) as live:
                gate.run(ran.append, ToolCall("c", "pay", {{}}), ToolContext("s", host=host))
                return live.recv_batch()[-1].event.verdict

        disk({fault})
        pyobserver.tools.audit._JOURNAL_WAIT_S = 0.1
        assert (verdict(), len(ran)) == ("stopped", 0)
        recover(hub)
        pyobserver.tools.audit._JOURNAL_WAIT_S = HOUR
        assert (verdict(), len(ran)) == ("executed", 1)
    """)


DIE_WITH_A_TAIL = """
hub = open_hub()
publish(0, 100)
hub.flush()
disk(is_hung=1)
publish(100, 300)
os._exit(0)
"""


@pytest.fixture
def dead_ring(on_faulty_disk, hub_folder):
    """Its producer published 300 events, of which the journal has 100."""
    on_faulty_disk(DIE_WITH_A_TAIL)
    [ring] = hub_folder.glob("*.ring")
    return ring


DIE_WITHOUT_A_FILE = """
disk(write_errno=errno.ENOSPC)
open_hub(capacity=300)
publish(0, 300)
"""


@pytest.mark.parametrize("life", [DIE_WITH_A_TAIL, DIE_WITHOUT_A_FILE], ids=["tail", "no file"])
def test_a_saver_killed_at_any_step_leaves_the_rest_to_the_next(on_faulty_disk, life):
    done = on_faulty_disk(f"""
        import itertools, shutil

        def in_child(code):
            if not (pid := os.fork()):
                exec(code, globals())
                os._exit(0)
            return os.waitpid(pid, 0)[1]

        for step in itertools.count(1):
            in_child({life!r})
            status = in_child("disk(steps_to_live=step); list_hubs()")
            for _ in "while it is saved", "from the file":
                *events, last = reader = read_events(folder)
                assert [int(seen.event.delta) for seen in events] == list(range(300)), step
                assert (last.kind, reader.missed) == ("producer.lost", 0), step
                reader.close()
            assert not list_hubs(unsaved=True), step
            assert not [name for name in os.listdir(folder) if name.endswith(".open")], step
            if not status:
                break
            shutil.rmtree(folder)
        print(step)
    """)
    assert int(done.stdout) > 8
    assert "damaged" not in done.stderr


def test_a_producer_killed_at_any_step_is_read_and_sealed(on_faulty_disk):
    done = on_faulty_disk("""
        import itertools, mmap, shutil
        returned = memoryview(mmap.mmap(-1, 8)).cast("Q")
        for step in itertools.count(1):
            returned[0] = 0
            if not (pid := os.fork()):
                disk(steps_to_live=step)
                hub = open_hub(max_bytes=100_000)
                for returned[0] in range(0, 3000, 200):
                    publish(returned[0], returned[0] + 200)
                hub.close()
                os._exit(0)
            status = os.waitpid(pid, 0)[1]
            with EventHub(journal=folder):
                pass
            with read_events(folder) as reader:
                found = [int(seen.event.delta) for seen in reader if seen.kind == "text.delta"]
            assert found == list(range(max(len(found), returned[0]))) and not reader.missed, step
            assert not list_hubs(unsaved=True), step
            assert not [name for name in os.listdir(folder) if name.endswith(".open")], step
            if not status:
                break
            shutil.rmtree(folder)
        print(step)
    """)
    assert int(done.stdout) > 20


def test_when_the_shared_memory_goes_too_the_file_is_read_and_sealed(dead_ring, folder, hub_folder):
    for path in hub_folder.iterdir():
        path.unlink()
    for _ in "before it is sealed", "afterwards":
        check_whole(folder, 100, died=True)
    assert not list(folder.glob("*.open"))


def test_a_reader_that_cannot_write_changes_nothing(dead_ring, on_faulty_disk, folder):
    before = snapshot(folder)
    done = on_faulty_disk("""
        disk(is_read_only=1)
        *events, last = read_events(folder)
        assert (len(events), last.kind) == (300, "producer.lost")
        print(list_hubs(unsaved=True)[0].producers[0].state)
    """)
    assert "unsaved" in done.stdout
    assert (snapshot(folder), dead_ring.exists()) == (before, True)
    check_whole(folder, 300, died=True)


def test_a_copy_of_the_folder_gets_no_tail(dead_ring, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    before = snapshot(folder), snapshot(copy)
    check_whole(copy, 100, died=True)
    assert ((snapshot(folder), snapshot(copy)), dead_ring.exists()) == (before, True)


def test_a_copy_in_the_folders_own_place_gets_no_tail(dead_ring, folder, tmp_path):
    moved = folder.rename(tmp_path / "moved")
    before = snapshot(shutil.copytree(moved, folder))
    assert states() == ["unsaved"]
    check_whole(folder, 100, died=True)
    assert snapshot(folder) == before
    shutil.rmtree(folder)
    check_whole(moved.rename(folder), 300, died=True)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """As in another container, until its `undo` is called."""
    with monkeypatch.context() as patch:
        patch.setenv("PYOBSERVER_DIR", str(tmp_path / "other-hubs"))
        yield patch


def test_a_tail_that_is_saved_late_is_read_from_a_cursor(dead_ring, folder, elsewhere):
    before = snapshot(folder)
    events, reader = read_all(folder)
    assert (numbers(events), deaths(events)) == (list(range(100)), 1)
    assert snapshot(folder) == before
    elsewhere.undo()
    subprocess.run(cli_command("ls"), check=True, capture_output=True)
    assert not dead_ring.exists()
    events, reader = read_all(folder, start=reader.cursor)
    assert (numbers(events), reader.missed, deaths(events)) == (list(range(100, 300)), 0, 0)


def test_a_tail_that_is_saved_late_reaches_a_follower(dead_ring, folder, elsewhere):
    with read_events(folder, follow=True) as reader:
        events = [reader.recv(20) for _ in range(101)]
        elsewhere.undo()
        list_hubs()
        events += [reader.recv(20) for _ in range(200)] + drain(reader)
    assert (numbers(events), reader.missed, deaths(events)) == (list(range(300)), 0, 1)


def test_unsaved_rings_give_way_oldest_first_and_only_for_room(on_faulty_disk, folder, caplog):
    done = on_faulty_disk("""
        MIB = 1 << 20
        if not os.fork():
            hubs = [EventHub(256, name=n, arena_bytes=MIB, journal=folder) for n in "bca"]
            disk(is_hung=1)
            for index, hub in enumerate(hubs):
                host = ObserverHost()
                turn = host.run().turn()
                host.register(hub)
                publish(index * 100, index * 100 + 100)
            os._exit(0)
        os.wait()
        disk(is_read_only=1, memory_bytes=int(4.9 * MIB))
        fits = EventHub(16, arena_bytes=MIB)
        try:
            EventHub(16, arena_bytes=8 * MIB)
        except HubError:
            print("hopeless", file=sys.stderr)
        needs_room = EventHub(16, arena_bytes=MIB // 2)
    """)
    hopeless, given_up = done.stderr.splitlines()
    assert hopeless == "hopeless"
    assert "giving up the unsaved ring" in given_up
    assert "/b@" in given_up
    for _ in "while they are saved", "from the files":
        events, reader = read_all(folder)
        assert (numbers(events), reader.missed, deaths(events)) == ([*range(100, 300)], 100, 3)
    assert (states(), caplog.text) == ([], "")


def test_the_released_sweeper_leaves_a_ring_with_a_journal_alone(dead_ring, folder):
    sweep = """
        import pyobserver
        assert not hasattr(pyobserver, "Journal")
        pyobserver.list_hubs()
        pyobserver.EventHub(name="chat").close()
    """
    before = dead_ring.read_bytes()
    run(*python_command(sweep), **released())
    assert dead_ring.read_bytes() == before
    check_whole(folder, 300, died=True)
