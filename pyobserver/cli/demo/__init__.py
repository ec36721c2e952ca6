"""Run a scripted agent, which needs no key and no network. It streams, with tool calls, into a hub
with a journal. A consumer is killed in mid-stream, restarts, and is checked to have every token.
Then a burst of tokens shows the speed, and what is lost with and without a journal."""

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
from pathlib import Path

import pyobserver as po
from pyobserver.cli import options, publishing, terminal
from pyobserver.cli.demo.agent import run_agent
from pyobserver.cli.demo.consumer import KilledConsumer
from pyobserver.cli.errors import UserError
from pyobserver.cli.formats import amount, counted, table
from pyobserver.cli.transcript import Printer, Transcript

_BURST_TOKENS = 250_000
_TINY_RING = 1024
_DRAIN_S = 30.0
# The consumer is killed and restarted at these tokens, each in the middle of a reply.
_KILL_AT, _RESTART_AT = 20, 36


def add_arguments(parser: argparse.ArgumentParser) -> None:
    publishing.add_hub(parser)
    parser.add_argument("--ledger", metavar="DIR", help="also copy the run to a ledger there")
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
    """Prints the agent's events, and ignores a failed stdout.

    The parent process reports that failure. Here it would be logged once for every event.
    """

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
    """Count events in another process. Afterwards the list holds [pid, received, missed]."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    figures: list[int] = []
    with ours, theirs, po.SubscriberProcess(hub, _Counter, theirs) as process:
        yield figures
        process.stop(_DRAIN_S)
        if not ours.poll():
            raise UserError(f"the counting subscriber failed: {process.error}")
        figures += [process.pid or 0, *ours.recv()]


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        journal = os.path.join(scratch, "journal") if args.journal is None else args.journal
        agent = _run_agent(args, journal, args.ledger or os.path.join(scratch, "ledger"))
        if not args.json:
            tokens = counted(args.burst, "token")
            _heading(f"A burst of {tokens}, with a subscriber process reading along.")
        bursts = [_burst(args.burst, size, None) for size in (args.capacity, _TINY_RING)]
        saved = _burst(args.burst, _TINY_RING, os.path.join(scratch, "burst"))
    if args.json:
        terminal.print_json({**agent, "bursts": bursts, "journal_burst": saved})
        return
    _show_bursts([*(("no", burst) for burst in bursts), ("yes", saved)])
    kept = args.journal or args.ledger
    folder = terminal.harmless(shlex.quote(kept or "runs"))
    first = "" if kept else "pyobserver demo --journal runs, then "
    print(f"\nNext: {first}pyobserver audit {folder}, or stats, tail or top.")


def _heading(text: str) -> None:
    print(terminal.paint(text, "bold" if terminal.wants_colour() else ""), end="\n\n", flush=True)


def _run_agent(args: argparse.Namespace, journal: str, ledger_folder: str) -> dict[str, object]:
    host, name = po.ObserverHost(), args.hub or f"demo-{os.getpid()}"
    with (
        publishing.open_hub(name, args.capacity, journal) as hub,
        po.EventLedgerObserver(ledger_folder) as ledger,
    ):
        host.register(hub)
        if args.wait:
            publishing.await_subscriber(hub)
        if not args.json:
            _heading(f"A scripted agent (no model, no network) streams to the hub {hub.name!r}.")
        observer = po.LoopObserver if args.json else _Screen
        with (
            KilledConsumer(journal, _KILL_AT, _RESTART_AT) as consumer,
            _counting(hub) as figures,
            po.SubscriberProcess(hub, observer) as screen,
        ):
            run_id = run_agent(host, args.speed, consumer.after_token)
            checked = consumer.check(run_id)
        with po.read_events(Path(journal), run_id=run_id) as stored:
            po.deliver(stored, ledger)
        ledger.flush()
    pid, received, missed = figures
    rows = sum(1 for _ in po.read_ledger(ledger.path, run_id=run_id))
    if not args.json:
        print(
            f"\nThe agent ran in process {os.getpid()}. "
            f"Subscriber process {screen.pid} printed that.\n"
            f"Subscriber process {pid} counted {counted(received, 'event')} "
            f"and missed {missed:,}.\n"
            f"A consumer of the journal, process {checked['killed_pid']}, got kill -9 after "
            f"{counted(checked['tokens_before_the_kill'], 'token')}.\n"
            f"It restarted as process {checked['restarted_pid']} and has all "
            f"{checked['tokens']}, compared one by one; {checked['repeated']} came twice.\n"
            f"Copied to a ledger, the journal gave {counted(rows, 'row')}.\n"
        )
    counts = {"received": received, "missed": missed, "ledger_rows": rows}
    return {"run_id": run_id, **counts, "consumer": checked}


def _show_bursts(bursts: list[tuple[str, dict[str, int]]]) -> None:
    header = "ring", "events/s", "CPU ns/token", "published", "received", "missed", "loss"
    rows = [
        [*map(amount, burst.values()), f"{burst['missed'] / burst['published']:.1%}", has_journal]
        for has_journal, burst in bursts
    ]
    print(table((*header, "journal"), rows))
    print(
        "\nThe agent never waits for a reader. One that a ring outruns is told exactly what it "
        "missed,\nor with a journal reads that from the file."
    )


def _burst(tokens: int, capacity: int, journal: str | None) -> dict[str, int]:
    host = po.ObserverHost()
    with (
        publishing.open_hub(f"burst-{os.getpid()}-{capacity}", capacity, journal) as hub,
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
