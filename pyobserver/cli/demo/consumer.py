"""The demo's consumer of the journal: a process that is killed in mid-stream and started again."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
from pathlib import Path

from pyobserver import TextDeltaContext, ThinkingDeltaContext, forget_consumer, read_events
from pyobserver.cli.errors import UserError

_IDLE_S = 0.05
_PROGRAM = f"import sys, {__name__} as it; it.consume(*sys.argv[1:])"


class KilledConsumer:
    """Call `after_token` with each token that the agent says, and `check` at the end."""

    def __init__(self, journal: str, kill_at: int, restart_at: int) -> None:
        self._journal, self._name = journal, f"demo-{os.urandom(4).hex()}"
        self._kill_at, self._restart_at = kill_at, restart_at
        self._said: list[str] = []
        self._lines: list[str] = []
        self._pids: list[int] = []
        self._lines_at_the_kill = 0

    def __enter__(self) -> KilledConsumer:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._kill()
        forget_consumer(self._journal, self._name)

    def _start(self) -> None:
        # The process gets its own session, so that Ctrl-C does not reach it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, self._journal, self._name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._pids.append(self._process.pid)
        self._read_line()

    def _read_line(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise UserError(f"the consumer ended early, with code {self._process.wait()}")
        return line

    def _kill(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            self._read_to_the_end()

    def _read_to_the_end(self) -> None:
        with self._process as process:
            assert process.stdin
            assert process.stdout
            process.stdin.close()
            self._lines += [line for line in process.stdout if line.endswith("\n")]

    def after_token(self, token: str) -> None:
        self._said.append(token)
        if len(self._said) == self._kill_at:
            self._lines.append(self._read_line())
            self._kill()
            self._lines_at_the_kill = len(self._lines)
        elif len(self._said) == self._restart_at:
            self._start()

    def check(self, run_id: str) -> dict[str, int]:
        """Compare what both processes got with what the agent said, token for token."""
        self._read_to_the_end()
        rows = [row for row in map(json.loads, self._lines) if row[0] == run_id]
        # A token that was printed but not committed before the kill comes twice, with the same
        # `seq`.
        tokens = list({seq: token for _, seq, token in rows}.values())
        if tokens != self._said:
            raise UserError(f"the consumer's {len(tokens)} tokens are not the agent's")
        return {
            "killed_pid": self._pids[0],
            "restarted_pid": self._pids[1],
            "tokens_before_the_kill": self._lines_at_the_kill,
            "tokens": len(tokens),
            "repeated": len(rows) - len(tokens),
        }


def consume(journal: str, name: str) -> None:
    """Print each delta and commit, until standard input has ended and nothing is left."""
    reader = read_events(Path(journal), start="now", consumer=name, follow=True)
    with reader, contextlib.suppress(BrokenPipeError):
        print("ready", flush=True)
        while True:
            is_last = bool(select.select([sys.stdin], [], [], 0)[0])
            batch = reader.recv_batch(timeout=_IDLE_S)
            for seen in batch:
                if isinstance(seen.event, TextDeltaContext | ThinkingDeltaContext):
                    print(json.dumps([seen.run_id, seen.seq, seen.event.delta]), flush=True)
            reader.commit()
            if is_last and not batch:
                return
