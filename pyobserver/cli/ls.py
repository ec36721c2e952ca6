"""List this user's hubs with their producers, and how far behind each reader and consumer is.
With PATH, show the size, span and consumers of the journal in that folder."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence

import psutil

from pyobserver import (
    ConsumerInfo,
    HubError,
    HubInfo,
    ReaderInfo,
    forget_consumer,
    inspect_journal,
    list_consumers,
    list_hubs,
)
from pyobserver.cli import options, terminal
from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.formats import amount, counted, table, utc_time

_PRODUCER_HEADER = "HUB", "SUBSCRIBERS", "PID", "PROCESS", "STATE", "PUBLISHED", "CAPACITY"
_LAG_HEADER = "EVENTS BEHIND", "SECONDS BEHIND"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", nargs="?", help="a journal's folder")
    parser.add_argument("--forget", metavar="NAME", help="first remove this consumer from PATH")
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.path is None:
        if args.forget is not None:
            raise UsageError("--forget needs the PATH of a journal")
        _show_hubs(args.json)
        return
    try:
        if args.forget is not None:
            forget_consumer(args.path, args.forget)
            terminal.say(f"forgot the consumer {args.forget!r}")
        _show_journal(args.path, args.json)
    except ValueError as error:
        raise UserError(str(error)) from None


def _show_journal(path: str, as_json: bool) -> None:
    journal = inspect_journal(path)
    if as_json:
        terminal.print_json(dataclasses.asdict(journal))
        return
    print(terminal.harmless(journal.path))
    size = f"{counted(journal.events, 'event')} in {counted(journal.bytes, 'byte')}"
    print(f"{size}, {counted(journal.open_producers, 'open producer')}")
    if journal.first_ns is not None and journal.last_ns is not None:
        print(f"from {utc_time(journal.first_ns)} to {utc_time(journal.last_ns)}")
    if rows := [(one.name, *_lag(one)) for one in journal.consumers]:
        print(f"\n{table(('CONSUMER', *_LAG_HEADER), rows)}")


def _show_hubs(as_json: bool) -> None:
    hubs = [(hub, _consumers_of(hub)) for hub in list_hubs(unsaved=True)]
    if as_json:
        terminal.print_json(
            [
                dataclasses.asdict(hub) | {"consumers": list(map(dataclasses.asdict, consumers))}
                for hub, consumers in hubs
            ]
        )
        return
    if not hubs:
        terminal.say("no hub is open")
        return
    print(table(_PRODUCER_HEADER, [row for hub, _ in hubs for row in _producer_rows(hub)]))
    readers = [
        (hub.name, str(one.pid), _process_name(one.pid), *_lag(one))
        for hub, _ in hubs
        for one in hub.readers
    ]
    _show_table(("HUB", "READER", "PROCESS", *_LAG_HEADER), readers)
    _show_table(("HUB", "JOURNAL"), [(hub.name, hub.journal) for hub, _ in hubs if hub.journal])
    consumers = [(hub.name, one.name, *_lag(one)) for hub, its in hubs for one in its]
    _show_table(("HUB", "CONSUMER", *_LAG_HEADER), consumers)


def _show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print(f"\n{table(header, rows)}")


def _consumers_of(hub: HubInfo) -> list[ConsumerInfo]:
    try:
        return list_consumers(hub.journal) if hub.journal else []
    except HubError as error:
        # The folder may be in another container, which is no reason to hide the hubs.
        terminal.say(f"cannot show the consumers of {hub.name!r}: {error.strerror or error}")
        return []


def _producer_rows(hub: HubInfo) -> list[tuple[str, ...]]:
    return [
        (
            hub.name,
            amount(hub.subscribers),
            str(producer.pid),
            _process_name(producer.pid) if producer.state == "live" else "-",
            producer.state,
            amount(producer.published),
            amount(producer.capacity),
        )
        for producer in hub.producers
    ]


def _lag(one: ReaderInfo | ConsumerInfo) -> tuple[str, str]:
    seconds = one.seconds_behind
    return amount(one.events_behind), "-" if seconds is None else f"{seconds:,.1f}"


def _process_name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "-"
