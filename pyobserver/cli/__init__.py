"""The command line: the table of commands, and how each of them ends.

A command is a module of this package with a row in `COMMANDS`, a docstring, which is its `--help`,
and two functions:

    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_source(parser)                             # from pyobserver.cli.sources
        parser.add_argument("--port", type=int)

    def run(args: argparse.Namespace) -> int | None:   # the exit code; None is 0
        import uvicorn                                 # here, so that --help needs no extra
        with args.source.open(start="oldest") as events:
            ...

A command need not catch what `main` reports. `UserError` and any `OSError` become one line and exit
1, as does importing a missing package of `EXTRAS`. `UsageError` exits with 2. Ctrl-C and SIGTERM
both arrive as `KeyboardInterrupt`. `terminal.say` writes a notice to stderr, where the warnings of
the `pyobserver` logger go too.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import pyobserver
from pyobserver.cli import terminal
from pyobserver.cli.errors import UsageError, UserError

__all__ = ["main"]

COMMANDS = {
    "demo": "run a scripted agent, and kill and restart a consumer of its journal",
    "feed": "turn model streams into events, for a hub, a journal or a ledger",
    "watch": "run an unchanged Python program, and publish its model calls into a hub",
    "ls": "list the hubs that are open, or a journal, and how far behind readers are",
    "tail": "print events as they come",
    "top": "watch producers, runs and tool calls on a dashboard",
    "runs": "list runs, with their outcome, tokens and cost",
    "show": "print one run: its requests, replies, tool calls and sub-agents",
    "stats": "sum up runs, tokens, cost, latency, tools and losses",
    "audit": "list tool calls: who asked, what was decided, what came of it",
    "cancel": "cancel an open run",
    "pending": "list the tool calls that wait for an answer",
    "approve": "let a waiting tool call run",
    "reject": "refuse a waiting tool call",
    "replay": "publish a journal or a ledger into a hub",
    "serve": "serve a live page, server-sent events and Prometheus metrics",
    "bridge": "forward events to OpenTelemetry or NATS",
}

# The extra that brings each optional package.
EXTRAS = {
    "textual": "top",
    "rich": "top",
    "starlette": "serve",
    "uvicorn": "serve",
    "prometheus_client": "serve",
    "opentelemetry": "otel",
    "nats": "nats",
}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does so that hubs and ledgers are closed."""


class _ShowVersion(argparse.Action):
    """Looks the version up only for `--version`, unlike argparse's action, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"pyobserver {pyobserver.__version__}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 0, 1 for bad input, 2 for bad usage."""
    try:
        with terminal.prepared(), _sigterm_unwinds():
            try:
                return _dispatch(sys.argv[1:] if argv is None else list(argv))
            finally:
                sys.stdout.flush()
    except KeyboardInterrupt as stop:
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except OSError as error:
        return _report_os_error(error)
    except UserError as error:
        return _fail(str(error))
    except ImportError as error:
        if (advice := _install_advice(error)) is None:
            raise
        return _fail(advice)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes the arguments that it refuses, and a URL among them may hold a password.
        super().error(terminal.harmless(re.sub(r"://\S*@", "://", message)))


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(
        prog="pyobserver",
        description="Watch, record and replay the events of LLM agent loops.",
        epilog="A SOURCE is a hub's name, the path of a journal or a ledger, or nats://host/name.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    try:
        if not argv or argv[0] not in COMMANDS:
            parser.parse_args(argv)
            parser.error("the command must come first")
        return _run_command(argv[0], argv[1:])
    except SystemExit as stop:
        if not isinstance(stop.code, int):
            raise
        return stop.code


def _run_command(name: str, argv: list[str]) -> int:
    command = importlib.import_module(f"{__name__}.{name}")
    parser = _Parser(prog=f"pyobserver {name}", description=command.__doc__)
    command.add_arguments(parser)
    try:
        return command.run(parser.parse_intermixed_args(argv)) or 0
    except UsageError as error:
        parser.error(str(error))


@contextlib.contextmanager
def _sigterm_unwinds() -> Iterator[None]:
    def unwind(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report_os_error(error: OSError) -> int:
    reader_left = isinstance(error, BrokenPipeError) and terminal.reader_has_left()
    try:
        sys.stdout.flush()
    except OSError:
        terminal.discard_output()
    if reader_left:
        return 0
    cause = error.strerror or str(error) or type(error).__name__
    return _fail(cause if error.filename is None else f"{error.filename}: {cause}")


def _install_advice(error: BaseException | None) -> str | None:
    while error is not None:
        if isinstance(error, ImportError):
            package = (error.name or "").partition(".")[0]
            if extra := EXTRAS.get(package):
                advice = f"in pyobserver's clone, pip install '.[{extra}]'"
                return f"this needs the package {package}: {advice}"
        error = error.__cause__ or error.__context__
    return None


def _fail(message: str) -> int:
    terminal.say(message)
    return 1
