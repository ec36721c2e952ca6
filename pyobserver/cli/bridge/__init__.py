"""Forward events to an OpenTelemetry collector, or to other machines through NATS JetStream."""

from __future__ import annotations

import argparse
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from pyobserver import deliver
from pyobserver.cli import options, terminal
from pyobserver.cli.bridge.commits import Commits, SafePlace
from pyobserver.cli.bridge.intake import Intake
from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.sources import Events, Source, add_source

if TYPE_CHECKING:
    from pyobserver.cli.bridge.otlp import Pipeline
    from pyobserver.integrations.otel import OpenTelemetryObserver

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_BYTES = {"": 1, "b": 1} | {
    prefix + ending: (1000 if ending == "b" else 1024) ** power
    for power, prefix in enumerate("kmgt", 1)
    for ending in ("", "b", "ib")
}
_ONLY_FOR = {
    "otlp": ("content", "provider", "agent_name", "service_name", "no_metrics"),
    "nats": ("name", "max_age", "max_bytes", "replicas", "linger"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("--otlp", metavar="URL", help="export spans and metrics by OTLP/HTTP to this collector")
    add("--nats", metavar="URL", help="store the events on this server, or on several: URL,URL")
    add("-f", "--follow", action="store_true", help="wait for more at the end")
    options.add_start(parser)
    add("--consumer", metavar="NAME", help="keep the place in the journal, and so lose nothing")
    add("--json", action="store_true", help="print the final counts as one JSON document")
    add = parser.add_argument_group("with --otlp").add_argument
    add("--content", action="store_true", help="include prompts, replies and tools' data")
    add("--provider", metavar="NAME", help="who serves the models, such as openai")
    add("--agent-name", metavar="NAME", help="the agent's name in the spans of its runs")
    add("--service-name", metavar="NAME", help="default: OTEL_SERVICE_NAME, or the hub's name")
    add("--no-metrics", action="store_true", help="for a back end that takes only traces")
    add = parser.add_argument_group("with --nats").add_argument
    add("--name", help="the name on the server (default: the hub's)")
    add("--max-age", metavar="TIME", type=_amount(_SECONDS, "90s, 12h or 7d"), help="default: 24h")
    add("--max-bytes", metavar="SIZE", type=_amount(_BYTES, "512MiB or 20GB"), help="default: 1GiB")
    add("--replicas", metavar="N", type=int, help="copies in a cluster (default: 1)")
    add(
        "--linger",
        metavar="MS",
        type=_amount({"": 1, "ms": 1}, "20 or 20ms"),
        help="how long a small batch may grow (default: 20)",
    )


def _amount(units: Mapping[str, int], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d{1,19}(?:\.\d{1,9})?) ?([a-z]*)", text.strip().lower())
        if not match or match[2] not in units:
            raise argparse.ArgumentTypeError(f"expected something like {example}, not {text!r:.40}")
        return float(match[1]) * units[match[2]]

    return parse


def run(args: argparse.Namespace) -> None:
    if (args.otlp is None) == (args.nats is None):
        raise UsageError("give either --otlp URL or --nats URL")
    other = "nats" if args.nats is None else "otlp"
    for option in _ONLY_FOR[other]:
        if (value := getattr(args, option)) is not None and value is not False:
            raise UsageError(f"--{option.replace('_', '-')} goes with --{other}")
    if args.start == "now" and args.source.kind == "ledger" and args.consumer is None:
        raise UsageError("--start now is not for a ledger, which is read from its first row")
    (_to_otlp if args.nats is None else _to_nats)(args)


def _to_nats(args: argparse.Namespace) -> None:
    from pyobserver.integrations.nats import Forwarder

    source: Source = args.source
    if args.name is None and source.is_path:
        raise UsageError(f"{source} is a {source.kind}: give it a name on the server with --name")
    try:
        forwarder = Forwarder(
            args.nats,
            source.name if args.name is None else args.name,
            # A journal knows by itself what became of the producers that went meanwhile.
            hub=source.name if source.kind == "hub" and args.consumer is None else None,
            max_age_s=args.max_age,
            max_bytes=None if args.max_bytes is None else int(args.max_bytes),
            replicas=args.replicas,
        )
    except ValueError as error:
        raise UserError(str(error)) from None
    linger_s = min(20 if args.linger is None else args.linger, 10_000) / 1000
    with forwarder, _open(args) as events, Intake(events, linger_s) as intake:
        terminal.say(f"forwarding {source} to NATS as {forwarder.name!r}")
        read, commits = 0, None if args.consumer is None else Commits(events.reader)
        for batch, orphaned in intake:
            forwarder.send(batch, orphaned, events.reader.take_ended())
            read += len(batch)
            if commits and commits.is_due():
                forwarder.flush()
                commits.commit()
        forwarder.flush()
        if commits:
            commits.commit()
        if source.is_path and (left_out := read - forwarder.forwarded):
            cause = "as the server has them, or later ones of their producers"
            terminal.say(f"events left out: {left_out:,}, {cause}")
        _report(args, events.damaged, events=forwarder.forwarded, missed=forwarder.missed)


def _to_otlp(args: argparse.Namespace) -> None:
    from pyobserver.cli.bridge.otlp import Pipeline
    from pyobserver.integrations.otel import OpenTelemetryObserver

    source: Source = args.source
    service = "pyobserver" if source.is_path else source.name
    is_consumer = args.consumer is not None
    try:
        pipeline = Pipeline(args.otlp, args.service_name, service, not args.no_metrics, is_consumer)
    except ValueError as error:
        raise UserError(str(error)) from None
    observer = OpenTelemetryObserver(
        pipeline.tracer_provider,
        pipeline.meter_provider,
        content=args.content,
        provider=args.provider or "unknown",
        agent_name=args.agent_name or "",
    )
    spans, read = pipeline.spans, {"events": 0, "missed": 0}
    with _sdk_notices(), _open(args) as events, Intake(events, 0.02) as intake:
        terminal.say(f"exporting {source} by OTLP")
        end_producer = observer.end_all_of if is_consumer else observer.on_producer_end

        def deliveries() -> Iterator[None]:
            for batch, orphaned in intake:
                deliver(pipeline.ids.following(batch), observer)
                if orphaned:
                    observer.on_missed(orphaned)
                for producer in events.reader.take_ended():
                    end_producer(producer)
                observer.find_missed_ends(events.reader)
                read["events"] += len(batch)
                read["missed"] += orphaned + sum([seen.missed for seen in batch])
                yield

        export = _export_and_commit if is_consumer else _export
        export(deliveries(), events, observer, pipeline)
        _report(args, events.damaged, **read, spans=spans.exported, spans_failed=spans.failed)
    if spans.failed:
        raise UserError(f"{spans.failed:,} spans did not reach the collector")


def _export(
    deliveries: Iterator[None], events: Events, observer: OpenTelemetryObserver, pipeline: Pipeline
) -> None:
    if not events.is_live:
        pipeline.spans.stop_waiting()
    try:
        for _ in deliveries:
            pass
    finally:
        pipeline.spans.stop_waiting()
        observer.close()
        pipeline.close()


def _export_and_commit(
    deliveries: Iterator[None], events: Events, observer: OpenTelemetryObserver, pipeline: Pipeline
) -> None:
    """Open spans are not ended when it stops, since the next bridge reads their events again."""
    commits, place, spans = Commits(events.reader), SafePlace(), pipeline.spans

    def commit() -> None:
        cursor = events.reader.cursor
        if safe := place.advance(cursor, observer.unfinished(), spans.ended, spans.exported):
            commits.commit(safe)

    for _ in deliveries:
        if commits.is_due():
            commit()
    pipeline.close()
    commit()


def _open(args: argparse.Namespace) -> Events:
    source: Source = args.source
    return source.open(start=args.start, follow=args.follow, consumer=args.consumer)


def _report(args: argparse.Namespace, damaged_lines: int, **counts: int) -> None:
    if damaged_lines:
        counts["damaged_lines"] = damaged_lines
    if args.json:
        terminal.print_json(counts)
    else:
        print(", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in counts.items()))


@contextlib.contextmanager
def _sdk_notices() -> Iterator[None]:
    """Show what the exporter logs as our own notices are shown, without tracebacks."""
    logger, handlers = logging.getLogger("opentelemetry"), logging.getLogger("pyobserver").handlers
    before, logger.handlers = logger.handlers, list(handlers)
    try:
        yield
    finally:
        logger.handlers = before
