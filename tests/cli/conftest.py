import fcntl
import json
import os
import pty
import struct
import subprocess
import termios
from typing import NamedTuple

import pytest

from pyobserver.cli import main
from tests.support import cli_command


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def plain_surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


@pytest.fixture
def cli(capsys):
    """Run a command in this process."""
    return lambda *args: Done(main([str(arg) for arg in args]), *capsys.readouterr())


@pytest.fixture
def start_cli(start_process):
    """Run a command in a process of its own."""

    def start(*args, **options):
        return start_process(cli_command(*args), **({"stderr": subprocess.PIPE} | options))

    return start


@pytest.fixture
def terminal():
    """Our end of a terminal, and the command's."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 140, 0, 0))
    yield ours, theirs
    os.close(ours)
    os.close(theirs)
