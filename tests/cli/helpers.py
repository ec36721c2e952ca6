"""Ways to make ledgers and to run commands."""

import json
import os
import select
import subprocess
import time

from pyobserver import ObservedEvent
from tests.support import cli_command

START_NS = 1_798_189_200 * 10**9  # 2026-12-25T09:00:00Z


def stamped(*events, producer="1-a", step_ms=1):
    """Envelopes for contexts. A number among them is the time of the next, in ms from the start."""
    seen, ms = [], 0
    for event in events:
        if isinstance(event, int | float):
            ms = event
        else:
            seen.append(ObservedEvent(event, producer, len(seen) + 1, START_NS + round(ms * 1e6)))
            ms += step_ms
    return seen


def write_ledger(folder, events):
    path = folder / "events.jsonl"
    path.write_text("".join(seen.to_json() + "\n" for seen in events), encoding="utf-8")
    return path


def sse(*deltas, finished=True):
    chunks = [{"index": 0, "delta": {"content": delta}} for delta in deltas]
    chunks += [{"index": 0, "delta": {}, "finish_reason": "stop"}] * finished
    bodies = ({"object": "chat.completion.chunk", "model": "m", "choices": [c]} for c in chunks)
    return "".join(f"data: {json.dumps(body)}\n\n" for body in bodies)


def run_process(*args, **options):
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 100} | options
    return subprocess.run(cli_command(*args), **options)


class Output:
    """What a process has written so far, without waiting for the end of a line."""

    def __init__(self, fd):
        self._fd, self._bytes = fd, b""

    def until(self, wanted, timeout=60):
        deadline = time.monotonic() + timeout
        while wanted.encode() not in self._bytes:
            left = max(deadline - time.monotonic(), 0)
            is_ready = left and select.select([self._fd], [], [], left)[0]
            chunk = os.read(self._fd, 1 << 16) if is_ready else b""
            assert chunk, f"no {wanted!r} in {self._bytes[-2000:]!r}"
            self._bytes += chunk
        return self._bytes.decode(errors="replace")
