"""Finds a run by its name, with its sub-agents and theirs."""

from __future__ import annotations

import argparse
import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from pyobserver import CustomContext, ProducerLostContext, RunStartContext
from pyobserver.cli import reporting, terminal
from pyobserver.cli.errors import UserError
from pyobserver.cli.formats import counted
from pyobserver.cli.progress import progress
from pyobserver.cli.run_names import MIN_CHARS, bare, may_name, the_one
from pyobserver.cli.sources import Events
from pyobserver.runs import Prices, RunState, RunTracker
from pyobserver.sources import read_related


class Member(NamedTuple):
    run: RunState
    children: list[Member]


def find_family(args: argparse.Namespace, prices: Prices) -> list[Member]:
    """The run comes first, and each of the others after its parent."""
    name, is_indexed = args.run, args.source.kind == "journal"

    def read(part: str, is_wanted: Callable[[str], bool]) -> list[RunState]:
        if is_indexed:
            with Events(read_related(args.source.name, part)) as events:
                return _fold(reporting.Reading(events), is_wanted, prices)
        with reporting.reading(args) as reading, progress(reading.events.reader):
            return _fold(reading, is_wanted, prices)

    runs = read(bare(name), functools.partial(may_name, name))
    if (run_id := the_one(name, {run.id for run in runs if may_name(name, run.id)})) is None:
        advice = f"; a part of an id needs {MIN_CHARS} characters" if len(name) < MIN_CHARS else ""
        raise UserError(f"no run of {args.source} matches {name!r}{advice}")
    namesakes = [run for run in runs if run.id == run_id]
    if (nth := args.nth or len(namesakes)) > len(namesakes):
        raise UserError(f"--nth is {nth}, but that id has had {counted(len(namesakes), 'run')}")
    if len(namesakes) > 1 and not args.nth:
        terminal.say(f"{len(namesakes)} runs have had this id, and this is the newest; see --nth")
    family, by_parent = [Member(root := namesakes[nth - 1], [])], _by_parent(runs)
    taken = {(root.id, root.first_ns)}
    for parent in family:
        for child in by_parent.pop((parent.run.id, parent.run.first_ns), ()):
            if (child.id, child.first_ns) in taken:
                continue
            taken.add((child.id, child.first_ns))
            if is_indexed:
                # The index has given only its start.
                related = read(child.id, child.id.__eq__)
                starts = (child.id, child.started_ns)
                child = next((one for one in related if (one.id, one.started_ns) == starts), child)
                by_parent[child.id, child.first_ns] = _by_parent(related)[child.id, child.first_ns]
            parent.children.append(Member(child, []))
            family.append(parent.children[-1])
    return family


def _by_parent(runs: list[RunState]) -> dict[tuple[str, int], list[RunState]]:
    """An id may be reused, so a parent is the latest run of its id that began before the child."""
    children = collections.defaultdict(list)
    # The end of a run may be all that was seen of it, and that comes after its children.
    began_ns = {run.id: run.first_ns for run in reversed(runs) if run.started_ns is None}
    for run in runs:
        if (parent := str(run.parent_run_id or "")) in began_ns:
            children[parent, began_ns[parent]].append(run)
        began_ns[run.id] = run.first_ns
    return children


def _fold(
    reading: reporting.Reading, is_wanted: Callable[[str], bool], prices: Prices
) -> list[RunState]:
    """The wanted runs and their descendants, as they began."""
    runs: list[RunState] = []
    tracker = RunTracker(runs.append, keep=lambda value: value, prices=prices)
    is_wanted, descendants = functools.lru_cache(maxsize=4096)(is_wanted), set()
    for batch in reading.batches(tracker):
        for seen in batch:
            event = seen.event
            parent = event.parent_run_id if type(event) is RunStartContext else None
            if isinstance(parent, str) and (parent in descendants or is_wanted(parent)):
                descendants.add(event.run_id)
            run_id = event.run_id
            if run_id in descendants or is_wanted(run_id) or type(event) is ProducerLostContext:
                tracker.add(seen)
            elif seen.missed:
                # Only the loss counts, so it rides on an event of no run.
                tracker.add(seen.__replace__(event=CustomContext("", None)))
    return sorted([*runs, *tracker.open.values()], key=lambda run: run.first_ns)
