"""An exception, or a signal handler that saves, at each bytecode of a dispatch in turn."""

import contextlib

import pytest

from pyobserver.effects import Dispatcher, Effect, Recording
from pyobserver.effects.recording import records_lock
from tests.host.test_interrupts import witnessed
from tests.interrupting import every_point

ASK = Effect("model", {})


def free_the_lock():
    """A trace function can raise just before a `with` gives up its lock."""
    with contextlib.suppress(RuntimeError):
        while True:
            records_lock.release()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("streamed", [False, True])
def test_each_record_has_one_event(streamed):
    streams = []

    def dispatch():
        if not streamed:
            return dispatcher.call(ASK)
        streams.append(dispatcher.stream(ASK))
        return list(streams[0])

    for interruption in every_point():
        (host, told), recording = witnessed(), Recording()
        dispatcher = Dispatcher(lambda *_: ["a"], recording=recording, witness=host)
        with interruption:
            # A generator keeps an exception that a trace function leaves current from later tests.
            next(dispatch() for _ in "1")
        free_the_lock()
        if streams:
            streams.pop().close()
        ids = [record.id for record in recording.records]
        assert [ctx.effect_id for ctx in told] == ids, interruption


def test_what_a_handler_saves_can_be_loaded(tmp_path):
    def save():
        recording.save(tmp_path / "saved")

    def is_recording(frame):
        return frame.f_code.co_name in ("item", "_add", "outcome")

    for interruption in every_point(save, within=is_recording):
        recording = Recording()
        with interruption:
            list(Dispatcher(lambda *_: ["a", "b"], recording=recording).stream(ASK))
        assert all(record.id for record in Recording.load(tmp_path / "saved").records), interruption
