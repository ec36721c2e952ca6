"""A signal handler's exception is told from an observer's, and our threads take no signal."""

import functools
import inspect
import signal
import sys
import threading
import types
from pathlib import Path

import pytest

from pyobserver import BackgroundObserver, CustomContext, ObserverHost
from tests.support import wait_until


def emit_to(on_custom):
    host = ObserverHost()
    host.register(types.SimpleNamespace(on_custom=on_custom))
    host.emit(CustomContext("x", None))
    return host


@pytest.fixture
def install():
    before = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


def deleting(number, frame):
    del number, frame
    raise TimeoutError


def uninstalling(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise TimeoutError


class Deleting:
    def __call__(self, *arguments):
        del arguments
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [deleting, uninstalling, functools.partial(deleting), Deleting(), Deleting().__call__],
)
def test_a_handlers_exception_passes_an_observer(handler, install):
    install(handler)
    with pytest.raises(TimeoutError):
        emit_to(lambda _: signal.raise_signal(signal.SIGUSR1))


def test_an_observer_that_passes_its_frame_on_is_no_handler():
    def look_into(frame):
        return frame.f_locals["missing"]

    assert emit_to(lambda _: look_into(inspect.currentframe())).errors == 1


def test_an_observer_that_shares_a_decorator_with_a_handler_is_no_handler(install):
    def decorated(function):
        return lambda *arguments: function(*arguments)

    install(decorated(deleting))
    assert emit_to(decorated(lambda _: 1 / 0)).errors == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_queues_threads_block_signals_except_in_the_observers_calls():
    def blocks(thread):
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
        return int(status.split("SigBlk:")[1].split()[0], 16) >> (signal.SIGTERM - 1) & 1

    class Masks(list):
        def on_custom(self, ctx):
            self.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))

    with BackgroundObserver(masks := Masks(), call_timeout=30) as queue:
        threads = [one for one in threading.enumerate() if "Masks" in one.name]
        wait_until(lambda: [blocks(one) for one in threads] == [1, 1])
        queue.on_custom(CustomContext("x", None))
    assert masks == [signal.pthread_sigmask(signal.SIG_BLOCK, ())]
