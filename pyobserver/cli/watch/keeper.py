"""A process that holds the hub open for as long as the program runs.

A watched process opens the hub only when it imports an SDK. Without the keeper, a reader would find
no hub before that, and would end as soon as one child had come and gone.
"""

from __future__ import annotations

import contextlib
import os
import select
import time

from pyobserver.cli.errors import UserError
from pyobserver.cli.watch.settings import Settings

_READY = b"ready"
_POLL_S = 0.1


def start(settings: Settings) -> None:
    """Return once the hub is open, or raise the reason why it cannot be."""
    program = os.getpid()
    reading, writing = os.pipe()
    if (middle := os.fork()) == 0:
        try:
            # A new session keeps Ctrl-C away from the keeper. The second fork makes it a
            # grandchild, so the program never waits for it.
            os.setsid()
            if os.fork() == 0:
                _keep(settings, program, writing)
        finally:
            os._exit(0)
    os.close(writing)
    with contextlib.suppress(ChildProcessError):  # where SIGCHLD is ignored
        os.waitpid(middle, 0)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if answer != _READY:
        raise UserError(os.fsdecode(answer) or "the process that was to open the hub has died")


def _keep(settings: Settings, program: int, answer: int) -> None:
    answer = _close_all_but(answer)
    try:
        hub = settings.open_hub()
    except Exception as error:
        os.write(answer, os.fsencode(_cause(error)))
        return
    with hub:
        os.write(answer, _READY)
        os.close(answer)
        _wait_for_end(program)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _close_all_but(kept: int) -> int:
    """Close every descriptor but `kept`, and return its new number.

    If the keeper held one of the program's pipes open, its reader would never see the end.
    """
    os.dup2(kept, 3)
    os.closerange(4, os.sysconf("SC_OPEN_MAX"))
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    return 3


def _wait_for_end(pid: int) -> None:
    try:
        select.select([os.pidfd_open(pid)], [], [])
    except (AttributeError, OSError):  # an old kernel, or a sandbox
        import psutil

        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
