"""Run a scripted agent, which needs no key and no network. It streams, with tool calls, to two
subscriber processes and a ledger. Then a burst of tokens shows the speed and what is lost."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import shlex
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import pyobserver as po
from pyobserver.cli import options, publishing, terminal
from pyobserver.cli.demo.agent import run_agent
from pyobserver.cli.errors import UserError
from pyobserver.cli.formats import amount, counted, table
from pyobserver.cli.transcript import Printer, Transcript

_BURST_TOKENS = 250_000
_TINY_RING = 1024
_DRAIN_S = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    publishing.add_hub(parser)
    parser.add_argument("--ledger", metavar="DIR", help="keep the ledger in this folder")
    parser.add_argument(
        "--speed", metavar="X", type=options.positive, default=1.0, help="the agent's pace"
    )
    parser.add_argument(
        "--burst",
        metavar="TOKENS",
        type=options.count,
        default=_BURST_TOKENS,
        help="the size of the burst (default: %(default)s)",
    )
    options.add_json(parser, "only the figures, as one JSON document")


class _Screen(Printer):
    """The parent reports a failed stdout. Here it would be logged once for every event."""

    def __init__(self) -> None:
        terminal.accept_any_text()
        super().__init__(Transcript(terminal.wants_colour()))

    def on_event(self, seen: po.ObservedEvent, /) -> None:
        try:
            super().on_event(seen)
        except OSError:
            terminal.discard_output()


class _Counter(po.EventObserver):
    def __init__(self, results: Connection) -> None:
        self._results = results
        self._received = self._missed = 0

    def on_event(self, seen: po.ObservedEvent, /) -> None:
        self._received += 1

    def on_missed(self, count: int, /) -> None:
        self._missed += count

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._results.send((self._received, self._missed))


@contextlib.contextmanager
def _counting(hub: po.EventHub) -> Iterator[list[int]]:
    """Count in another process. Afterwards the list holds its pid, received and missed."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    figures: list[int] = []
    with ours, theirs, po.SubscriberProcess(hub, _Counter, theirs) as process:
        yield figures
        process.stop(_DRAIN_S)
        if not ours.poll():
            raise UserError(f"the counting subscriber failed: {process.error}")
        figures += [process.pid or 0, *ours.recv()]


def run(args: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        folder = args.ledger or stack.enter_context(tempfile.TemporaryDirectory())
        agent = _run_agent(args, folder)
    if args.json:
        bursts = [_burst(args.burst, size) for size in (args.capacity, _TINY_RING)]
        terminal.print_json({**agent, "bursts": bursts})
        return
    _show_bursts(args.burst, args.capacity)
    folder = terminal.harmless(shlex.quote(args.ledger or "runs"))
    first = "" if args.ledger else "pyobserver demo --ledger runs, then "
    print(f"\nNext: {first}pyobserver audit {folder}, or stats, tail or top.")


def _heading(text: str) -> None:
    print(terminal.paint(text, "bold" if terminal.wants_colour() else ""), end="\n\n", flush=True)


def _run_agent(args: argparse.Namespace, folder: str) -> dict[str, object]:
    host = po.ObserverHost()
    with (
        publishing.open_hub(args.hub or f"demo-{os.getpid()}", args.capacity) as hub,
        po.EventLedgerObserver(folder) as ledger,
    ):
        host.register(hub)
        host.register(ledger)
        if args.wait:
            publishing.await_subscriber(hub)
        if not args.json:
            _heading(f"A scripted agent (no model, no network) streams to the hub {hub.name!r}.")
        observer = po.LoopObserver if args.json else _Screen
        with _counting(hub) as figures, po.SubscriberProcess(hub, observer) as screen:
            run_id = run_agent(host, args.speed)
        ledger.flush()
    pid, received, missed = figures
    rows = sum(1 for _ in po.read_ledger(ledger.path, run_id=run_id))
    if not args.json:
        print(
            f"\nThe agent ran in process {os.getpid()}. "
            f"Subscriber process {screen.pid} printed that.\n"
            f"Subscriber process {pid} counted {counted(received, 'event')} "
            f"and missed {missed:,}.\nThe ledger got {counted(rows, 'row')}.\n"
        )
    return {"run_id": run_id, "received": received, "missed": missed, "ledger_rows": rows}


def _show_bursts(tokens: int, capacity: int) -> None:
    _heading(f"A burst of {counted(tokens, 'token')}, with a subscriber process reading along.")
    header = "ring", "events/s", "CPU ns/token", "published", "received", "missed", "loss"
    bursts = (_burst(tokens, size) for size in (capacity, _TINY_RING))
    rows = [[*map(amount, burst.values()), f"{burst['missed'] / tokens:.1%}"] for burst in bursts]
    print(table(header, rows))
    print("\nThe agent never waits. A reader that a ring outruns is told exactly what it missed.")


def _burst(tokens: int, capacity: int) -> dict[str, int]:
    host = po.ObserverHost()
    with (
        publishing.open_hub(f"burst-{os.getpid()}-{capacity}", capacity) as hub,
        _counting(hub) as figures,
        host.run() as run,
        run.turn() as turn,
    ):
        host.register(hub)
        began, cpu_began = time.perf_counter(), time.thread_time()
        for _ in range(tokens):
            turn.text(" token")
        seconds, cpu_s = time.perf_counter() - began, time.thread_time() - cpu_began
        host.unregister(hub)
    _, received, missed = figures
    return {
        "capacity": capacity,
        "events_per_s": round(tokens / seconds),
        "cpu_ns_per_token": round(cpu_s / tokens * 1e9),
        "published": tokens,
        "received": received,
        "missed": missed,
    }
