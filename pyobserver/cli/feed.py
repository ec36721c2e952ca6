"""Turn the bytes of streamed model replies (OpenAI, Anthropic, Gemini, Bedrock) into events. Each
FILE is one run, and - is standard input, read as it comes. With nowhere to go, they are printed."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys

from pyobserver import EventLedgerObserver, LoopObserver, ObserverHost
from pyobserver.cli import options, publishing, terminal
from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.formats import counted
from pyobserver.cli.transcript import Printer, Rows, Transcript
from pyobserver.streams import StreamError, read_sse

_CHUNK_BYTES = 65_536


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="the body of a stream, or -")
    publishing.add_hub(parser)
    parser.add_argument("--ledger", metavar="DIR", help="append to the ledger in this folder")
    parser.add_argument(
        "--rate", metavar="TOKENS_PER_S", type=options.positive, help="at most so many deltas"
    )
    parser.add_argument(
        "--format",
        choices=[
            "openai-chat",
            "openai-responses",
            "anthropic",
            "gemini",
            "gemini-interactions",
            "bedrock-converse",
        ],
        help="refuse any other (default: detect it)",
    )
    options.add_json(parser, "ledger rows, one on each line")


class _Brake(LoopObserver):
    """Registered first, it holds each delta back from the others until it is due."""

    def __init__(self, rate: float) -> None:
        self._wait = functools.partial(publishing.Pace().wait, 1 / rate)

    def on_text_delta(self, ctx: object, /) -> None:
        self._wait()

    on_thinking_delta = on_text_delta


def run(args: argparse.Namespace) -> int:
    _check(args)
    # Errors are raised so that a closed pipe ends the command. Hubs and ledgers never raise.
    host = ObserverHost(raise_errors=True)
    has_hub = args.hub is not None or args.journal is not None
    is_kept = has_hub or args.ledger is not None
    with contextlib.ExitStack() as stack:
        if args.rate:
            host.register(_Brake(args.rate))
        if has_hub:
            hub = stack.enter_context(publishing.open_hub(args.hub, args.capacity, args.journal))
            host.register(hub)
        if args.ledger is not None:
            host.register(ledger := stack.enter_context(EventLedgerObserver(args.ledger)))
            stack.callback(ledger.flush)
        if args.json or not is_kept:
            printer = Printer(Rows() if args.json else Transcript(terminal.wants_colour()))
            host.register(stack.enter_context(contextlib.closing(printer)))
        if args.wait:
            publishing.await_subscriber(hub)
        failures = sum(not _feed(host, path, args.format) for path in args.files)
        if has_hub:
            publishing.require_saved(hub)
    if failures and len(args.files) > 1:
        terminal.say(f"{failures:,} of {counted(len(args.files), 'stream')} failed")
    return 1 if failures else 0


def _check(args: argparse.Namespace) -> None:
    """Refuse bad arguments before anything is published or waited for."""
    if args.wait and args.hub is None:
        raise UsageError("--wait needs --hub")
    if args.files.count("-") > 1:
        raise UsageError("standard input can be read only once")
    if args.ledger == "":
        raise UsageError("--ledger needs the name of a folder")
    for path in args.files:
        if path == "-":
            if sys.stdin is None:
                raise UserError("standard input is closed")
        elif os.path.isdir(path):
            raise UserError(f"{path} is a folder: name its files, as in {path.rstrip('/')}/*.sse")
        elif os.stat(path) and not os.access(path, os.R_OK):
            raise UserError(f"{path}: Permission denied")


def _feed(host: ObserverHost, path: str, format: str | None) -> bool:
    with open(0 if path == "-" else path, "rb", buffering=0, closefd=path != "-") as file:
        try:
            with host.run(metadata={"file": path}) as run, run.turn() as turn:
                read_sse(iter(lambda: file.read(_CHUNK_BYTES), b""), turn, format)
        except StreamError as error:
            terminal.say(f"{'standard input' if path == '-' else path}: {error}")
            return False
    return True
