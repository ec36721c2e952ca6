"""Forward events to an OpenTelemetry collector, or to other machines through NATS JetStream."""

from __future__ import annotations

import argparse
import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping

from pyobserver import deliver
from pyobserver.cli import terminal
from pyobserver.cli.bridge.intake import Intake
from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.sources import Events, Source, add_source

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
    add("--start", choices=["oldest", "now"], default="oldest", help="where to begin in a hub")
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
    if args.start == "now" and args.source.kind == "ledger":
        raise UsageError("--start now is for hubs and NATS: a ledger is read from its first row")
    (_to_otlp if args.nats is None else _to_nats)(args)


def _to_nats(args: argparse.Namespace) -> None:
    from pyobserver.integrations.nats import Forwarder

    source: Source = args.source
    if args.name is None and source.kind == "ledger":
        raise UsageError(f"{source} is a ledger: give it a name on the server with --name")
    try:
        forwarder = Forwarder(
            args.nats,
            source.name if args.name is None else args.name,
            hub=source.name if source.kind == "hub" else None,
            max_age_s=args.max_age,
            max_bytes=None if args.max_bytes is None else int(args.max_bytes),
            replicas=args.replicas,
        )
    except ValueError as error:
        raise UserError(str(error)) from None
    linger_s = min(20 if args.linger is None else args.linger, 10_000) / 1000
    with forwarder, _open(args) as events, Intake(events, linger_s) as intake:
        terminal.say(f"forwarding {source} to NATS as {forwarder.name!r}")
        read = 0
        for batch, orphaned in intake:
            forwarder.send(batch, orphaned, events.reader.take_ended())
            read += len(batch)
        forwarder.flush()
        if source.kind == "ledger" and (left_out := read - forwarder.forwarded):
            cause = "as the server has them, or later ones of their producers"
            terminal.say(f"events left out: {left_out:,}, {cause}")
        _report(args, events.damaged, events=forwarder.forwarded, missed=forwarder.missed)


def _to_otlp(args: argparse.Namespace) -> None:
    from pyobserver.cli.bridge.otlp import Pipeline
    from pyobserver.integrations.otel import OpenTelemetryObserver

    source: Source = args.source
    service = "pyobserver" if source.kind == "ledger" else source.name
    try:
        pipeline = Pipeline(args.otlp, args.service_name, service, not args.no_metrics)
    except ValueError as error:
        raise UserError(str(error)) from None
    observer = OpenTelemetryObserver(
        pipeline.tracer_provider,
        pipeline.meter_provider,
        content=args.content,
        provider=args.provider or "unknown",
        agent_name=args.agent_name or "",
    )
    spans, count, missed = pipeline.spans, 0, 0
    with _sdk_notices(), _open(args) as events, Intake(events, 0.02) as intake:
        terminal.say(f"exporting {source} by OTLP")
        if not events.is_live:
            spans.stop_waiting()
        try:
            for batch, orphaned in intake:
                deliver(batch, observer)
                if orphaned:
                    observer.on_missed(orphaned)
                count += len(batch)
                missed += orphaned + sum([seen.missed for seen in batch])
        finally:
            spans.stop_waiting()
            observer.close()
            pipeline.close()
        counts = {"spans": spans.exported, "spans_failed": spans.failed}
        _report(args, events.damaged, events=count, missed=missed, **counts)
    if spans.failed:
        raise UserError(f"{spans.failed:,} spans did not reach the collector")


def _open(args: argparse.Namespace) -> Events:
    source: Source = args.source
    return source.open(start=args.start, follow=args.follow)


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
