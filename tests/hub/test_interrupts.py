"""An exception, or a signal handler that uses the hub, at every bytecode in turn."""

import contextlib
import os
import shutil
import threading

import pytest

import pyobserver as po
from pyobserver import CustomContext, EventHub, ObserverHost
from tests.hub.helpers import drain, numbers, publish
from tests.interrupting import every_point

# orjson cannot write this, so its publishing runs Python.
AWKWARD = CustomContext("note", 2**70, run_id="r")


@pytest.fixture(params=["ring", "journal"])
def open_new(request, tmp_path):
    """Opens a small hub and a reader of it, each time with an empty journal or with none."""
    journal = tmp_path / "runs" if request.param == "journal" else None

    def open_new():
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        hub = EventHub(4 if journal else 64, arena_bytes=4096, journal=journal)
        return hub, hub.subscribe()

    return open_new


def close_from_another_thread(closable):
    """This would hang on a lock that an interrupted call had kept."""
    thread = threading.Thread(target=closable.close, daemon=True)
    thread.start()
    thread.join(20)
    assert not thread.is_alive()


def test_an_interrupted_emit_is_published_or_counted(open_new):
    for interruption in every_point(step=3):
        hub, sub = open_new()
        host, attempts = ObserverHost(), 0
        host.register(hub)
        with interruption:
            for event in (*[po.TextDeltaContext(0, "a", run_id="r")] * 6, AWKWARD):
                attempts += 1
                host.emit(event)
        host.emit(AWKWARD)
        close_from_another_thread(hub)
        assert len(list(sub)) + sub.missed == attempts + 1, interruption
        assert sub.missed == hub.dropped <= 1


def test_an_interrupted_close_is_finished_by_the_next(open_new, hub_folder):
    for interruption in every_point(step=7):
        hub, sub = open_new()
        hub._publisher(AWKWARD)
        hub.on_missed(5)
        with interruption:
            hub.flush()
            hub.close()
        close_from_another_thread(hub)
        assert ([seen.kind for seen in sub], sub.missed) == (["custom"], 5), interruption
    assert (po.list_hubs(unsaved=True), os.listdir(hub_folder)) == ([], [])


def test_a_signal_handler_may_emit_flush_and_close(open_new):
    def handler():
        host.emit(AWKWARD)
        hub.flush()
        hub.close()

    for interruption in every_point(handler, step=13):
        (hub, sub), host = open_new(), ObserverHost()
        host.register(hub)
        with interruption:
            for _ in range(5):
                host.emit(AWKWARD)
            hub.flush()
            hub.close()
        assert len(list(sub)) + hub.dropped == 5 + bool(interruption.where), interruption


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_whose_first_event_is_interrupted_loses_only_that(open_new):
    for interruption in every_point(step=41):
        hub, sub = open_new()
        host = ObserverHost()
        host.register(hub)
        if (pid := os.fork()) == 0:
            with interruption:
                host.emit(po.TextDeltaContext(0, "0", run_id="r"))
            host.emit(po.TextDeltaContext(0, "1", run_id="r"))
            hub.close()
            os._exit(interruption.where is not None)
        interruption.where = "in the child" if os.waitpid(pid, 0)[1] else None
        hub.close()
        assert (numbers(sub), sub.missed) in [([0, 1], 0), ([1], 1)]


def in_a_roster(frame):
    """Only these take no event in hand, which an exception would drop as in the caller's code."""
    return f"{os.sep}pyobserver{os.sep}hub{os.sep}" in frame.f_code.co_filename


@pytest.mark.parametrize("source", ["ring", "journal", "path"])
def test_an_interrupted_reader_goes_on_with_no_loss_and_no_repeat(tmp_path, source):
    journal = None if source == "ring" else tmp_path / "runs"

    def produce(numbers):
        host = ObserverHost()
        turn = host.run().turn()
        with EventHub(16, name="chat", arena_bytes=4096, journal=journal) as hub:
            host.register(hub)
            publish(turn, numbers)

    for interruption in every_point(within=in_a_roster, step=47):
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)
        with EventHub(1, name="chat", arena_bytes=1024, journal=journal):
            reader = po.read_events(journal if source == "path" else "chat", follow=True)
        produce([0, 1])
        produce([2])
        got = []
        with interruption, contextlib.suppress(TimeoutError):
            while True:
                got.append(reader.recv(0))
        got += drain(reader)
        close_from_another_thread(reader)
        assert sorted(numbers(got)) == sorted({*numbers(got)}), interruption
        assert len(got) + reader.missed == 3, interruption
        assert reader.missed == 0 or source == "ring"
