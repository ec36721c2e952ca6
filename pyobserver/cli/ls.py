"""List this user's open hubs, with a line for each of their producers."""

from __future__ import annotations

import argparse
import dataclasses

import psutil

from pyobserver import list_hubs
from pyobserver.cli import options, terminal
from pyobserver.cli.formats import amount, table

_HEADER = "HUB", "SUBSCRIBERS", "PID", "PROCESS", "STATE", "PUBLISHED", "CAPACITY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    hubs = list_hubs()
    if args.json:
        terminal.print_json([dataclasses.asdict(hub) for hub in hubs])
        return
    rows = [
        (
            hub.name,
            amount(hub.subscribers),
            str(producer.pid),
            _process_name(producer.pid) if producer.state == "live" else "-",
            producer.state,
            amount(producer.published),
            amount(producer.capacity),
        )
        for hub in hubs
        for producer in hub.producers
    ]
    if rows:
        print(table(_HEADER, rows))
    else:
        terminal.say("no hub is open")


def _process_name(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "-"
