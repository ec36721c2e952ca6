"""Run a Python program unchanged, and publish the model calls of it and its children into a hub.
The program takes this command's place: it keeps its streams, its signals and its exit code."""

from __future__ import annotations

import argparse
import os
import signal
from typing import NoReturn

from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.terminal import say
from pyobserver.cli.watch import command, keeper
from pyobserver.cli.watch.settings import Settings

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--hub NAME] [--journal DIR] [--requests] [--redact] -- COMMAND ..."
    parser.add_argument("--hub", metavar="NAME", help="publish into this hub (default: watch-PID)")
    parser.add_argument("--journal", metavar="DIR", help="keep the hub's events in this folder")
    parser.add_argument("--requests", action="store_true", help="also report what models are asked")
    parser.add_argument(
        "--redact", action="store_true", help="remove secrets, and those of the environment"
    )
    parser.add_argument(
        "command", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python app.py"
    )
    # Everything after the program's name belongs to the program, so our options cannot be mixed in
    # there.
    parser.parse_intermixed_args = parser.parse_args  # type: ignore[method-assign]


def run(args: argparse.Namespace) -> NoReturn:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise UsageError("give the program to run, as in: pyobserver watch -- python app.py")
    if args.journal == "":
        raise UsageError("--journal needs the name of a folder")
    program = command.checked(words)
    settings = Settings(
        hub=f"watch-{os.getpid()}" if args.hub is None else args.hub,
        # The program may change its folder before it starts a child.
        journal=args.journal and os.path.abspath(os.path.expanduser(args.journal)),
        requests=args.requests,
        redact=args.redact,
    )
    keeper.start(settings)
    say(f"watching; look with `pyobserver tail {settings.hub}` or `pyobserver top {settings.hub}`")
    _become(program, words, settings)


def _become(program: str, words: list[str], settings: Settings) -> NoReturn:
    inherited = os.environ.get("PYTHONPATH")
    path = [entry for entry in inherited.split(os.pathsep) if entry != _BOOT] if inherited else []
    # boot/sitecustomize.py reads these.
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([_BOOT, *path]),
        "PYOBSERVER_WATCH": settings.to_text(),
        "PYOBSERVER_WATCH_PID": str(os.getpid()),
    }
    # Python ignores these two, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, words, environment)
    except OSError as error:
        raise UserError(f"cannot run {words[0]}: {error.strerror}") from None
