"""What `pyobserver watch` adds to the start of a program that imports no SDK."""

import json
import os
import subprocess
import sys
import time

import pytest

from pyobserver import list_hubs

# With bytecode cached, as it is once installed.
PLAIN = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
HUB = f"bench-watch-{os.getpid()}"
WATCH = [sys.executable, "-m", "pyobserver", "watch", "--hub", HUB, "--"]
CLOCK = "import time; print(time.monotonic())"


def start_ms(prefix=(), code="", environment=PLAIN):
    """From the launch until the program has run `code`."""
    while any(hub.name == HUB for hub in list_hubs()):
        time.sleep(0.01)  # the keeper of the last round is still closing
    command = [*prefix, sys.executable, "-c", code + CLOCK]
    began = time.monotonic()
    reached = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    return (float(reached) - began) * 1000


def added_ms(**options):
    """The best of three on each side, since noise only adds and would swamp a difference."""

    def best(**options):
        return min(start_ms(**options) for _ in range(3))

    return lambda: best(**options) - best()


def environment_under_watch():
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    command = [*WATCH, sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=PLAIN, stderr=subprocess.DEVNULL))


@pytest.mark.parametrize("where", ["each watched process", "the command and its program"])
def test_start(race, where):
    if where == "each watched process":
        ours = added_ms(environment=environment_under_watch())
    else:
        ours = added_ms(prefix=WATCH)
    peers = {"`import asyncio`": added_ms(code="import asyncio; ")}
    work = f"What `watch` adds to the start of {where}"
    race(work, ours, peers, unit="ms", targets={"`import asyncio`": 1}, rounds=9)
