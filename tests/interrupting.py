"""Does at each bytecode in turn what a signal does at one that nobody can choose.

for interruption in every_point():
    thing = make()
    with interruption:
        use(thing)
    check(thing)
"""

import contextlib
import dis
import gc
import itertools
import os
import signal
import sys

import pyobserver

_PACKAGE = os.path.dirname(pyobserver.__file__)


class Interrupt(KeyboardInterrupt):
    """What an interruption raises unless it is given a handler."""


def _raise():
    raise Interrupt


def in_package(frame):
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _would_corrupt_python(frame):
    """Python 3.10 unwinds wrongly from within a `return` in an `except`. No signal lands there."""
    if sys.version_info >= (3, 11):
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti - 2]] == "ROT_FOUR"


class Interruption:
    """Calls `handler` before the block's bytecode number `point`, counted on this thread.

    It swallows an `Interrupt`. `where` names the place, and is None if the block ended before it.
    """

    def __init__(self, point, handler=_raise, within=in_package):
        self.handler, self.where = handler, None
        self._left, self._within = point, within

    def __enter__(self):
        # Python drops an exception that is raised inside a finaliser.
        self._collects = gc.isenabled()
        gc.disable()
        self._outer = sys.gettrace()
        # Python 3.12 reports opcodes only if some frame has asked before tracing starts.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind, error, traceback):
        sys.settrace(self._outer)
        if self._collects:
            gc.enable()
        return isinstance(error, Interrupt)

    def __repr__(self):
        return f"<interruption at {self.where}>"

    def _on_call(self, frame, event, argument):
        if self.where is not None or not self._within(frame):
            return None
        frame.f_trace = self._on_step
        frame.f_trace_opcodes = True
        return self._on_step

    def _on_step(self, frame, event, argument):
        if event == "opcode" and self.where is None and not _would_corrupt_python(frame):
            self._left -= 1
            if self._left < 0:
                code = frame.f_code
                self.where = f"{code.co_filename}:{frame.f_lineno} {code.co_name}+{frame.f_lasti}"
                self.handler()
        return self._on_step


def every_point(handler=_raise, *, within=in_package, step=1):
    """An `Interruption` for each bytecode of the frames that `within` accepts.

    A `step` above 1 makes it a sample, unless EVERY_BYTECODE is set, as by `make soak`.
    """
    for point in itertools.count(0, 1 if os.environ.get("EVERY_BYTECODE") else step):
        yield (interruption := Interruption(point, handler, within))
        if interruption.where is None:
            assert point, "the block ran no bytecode that could be interrupted"
            return


@contextlib.contextmanager
def timeouts():
    """Gives a `handler` that sends a real signal, whose own handler raises TimeoutError."""

    def time_out(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        yield lambda: signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
