"""List the tool calls that wait for an answer, each with its whole input."""

from __future__ import annotations

import argparse
import dataclasses
import json
import time

from pyobserver.cli import options, terminal
from pyobserver.cli.controlling import add_hub, controlling
from pyobserver.cli.formats import short_id
from pyobserver.control import PendingQuestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_hub(parser)
    options.add_json(parser, "one JSON array")


def run(args: argparse.Namespace) -> None:
    with controlling(args) as control:
        questions = control.pending()
    if args.json:
        terminal.print_json([dataclasses.asdict(question) for question in questions])
        return
    if not questions:
        terminal.say("no call waits for an answer")
    for question in questions:
        print(*map(terminal.harmless, _lines(question)), sep="\n")


def _lines(question: PendingQuestion) -> list[str]:
    left = "no deadline"
    if question.deadline_ns is not None:
        left = f"{max(question.deadline_ns - time.time_ns(), 0) / 1e9:,.0f} s left"
    call = f"{question.tool} [{question.call_id}]"
    # Nothing is cut, since whoever approves must be able to see all that will run.
    return [
        f"{question.id}  run {short_id(question.run_id)}  {left}  {call}",
        f"  reason  {question.reason}",
        f"  input   {json.dumps(question.input, ensure_ascii=False)}",
    ]
