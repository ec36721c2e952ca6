"""docs/tutorial.md, followed in one shell as a reader would follow it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

from tests.support import ROOT, require

DONE = "--- exit status"


def on_free_ports(text):
    with contextlib.ExitStack() as taken:
        for port in ("8901", "8902"):
            listener = taken.enter_context(socket.create_server(("127.0.0.1", 0)))
            text = re.sub(rf"\b{port}\b", str(listener.getsockname()[1]), text)
    return text


def type_in(shell, command, shown):
    """What a command prints. For one in the background, wait for as many lines as are `shown`."""
    if command.endswith("&"):
        print(command, file=shell.stdin, flush=True)
        return "".join(shell.stdout.readline() for _ in shown.splitlines())
    print(f'{command}\necho "{DONE} $?"', file=shell.stdin, flush=True)
    printed = ""
    while not (line := shell.stdout.readline()).startswith(DONE):
        assert line, f"the shell ended at {command}: {printed}"
        printed += line
    assert line == f"{DONE} 0\n", f"{command}: {printed}"
    return printed


def matches(printed, shown):
    """Columns may differ in width, and `…` stands for anything within a line."""
    printed, shown = (re.sub(" +", " ", text) for text in (printed, shown))
    return re.fullmatch(re.escape(shown).replace("…", ".+"), printed)


def test_each_step_prints_what_the_tutorial_shows(terminal, start_process):
    require("openai")
    require("uvicorn")
    page = on_free_ports((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8"))
    shell = start_process(["bash"], stderr=subprocess.STDOUT, start_new_session=True)
    typed = 0
    try:
        for language, block in re.findall(r"(?ms)^```(python|console)\n(.*?)^```$", page):
            if language == "python":
                Path(re.match(r"# (\w+\.py)\n", block)[1]).write_text(block)
                continue
            for step in re.split(r"(?m)^\$ ", block)[1:]:
                command, _, shown = step.partition("\n")
                printed = type_in(shell, command, shown)
                assert matches(printed, shown), f"$ {command}\n{printed}"
                typed += 1
    finally:
        os.killpg(shell.pid, signal.SIGKILL)  # the shell's background jobs too
    assert typed == page.count("\n$ ") > 0
