"""Stores events in JetStream, in batches, going on from what is already there."""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import functools
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from nats.js.errors import NoStreamResponseError

from pyobserver import HubClosed, HubError, ObservedEvent
from pyobserver.integrations.nats import store, streams, wire
from pyobserver.integrations.nats.connection import REQUEST_TIMEOUT_S, Connection
from pyobserver.integrations.nats.link import Link
from pyobserver.integrations.nats.roll import Roll
from pyobserver.integrations.nats.wire import Batch, Label, Mark

_MAX_MESSAGE_BYTES = 1 << 20
_ROLL_INTERVAL_S = 1.0
# Forgetting a producer is harmless: its mark is then looked up on the server again.
_KEPT_PRODUCERS = 16_384


class Forwarder:
    """What `pyobserver bridge --nats` runs. Use it from one thread, and never in the agent's path.

    The stream of `name` is made if need be. It keeps a day or 1 GiB, or less if the server has less
    room, unless `max_age_s` or `max_bytes` say otherwise. In a cluster it has `replicas` copies.
    Other `options` go to `nats.connect`. Raises HubError if the server cannot be used now. Later
    outages are waited out, and a later refusal is a HubError from `send`, `flush` and `close`.

    Give `hub` if you send every event of that hub on this machine. A gap between the last event
    stored and the first one sent then counts as missed, since the ring overwrote it. Also, each
    producer that has gone since the last forwarder stopped gets its `producer.lost`.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        max_age_s: float | None = None,
        max_bytes: int | None = None,
        replicas: int | None = None,
        hub: str | None = None,
        **options: Any,
    ) -> None:
        self.name = name
        self.forwarded = 0
        """Events that the server has acknowledged."""
        self.missed = 0
        """Lost events that subscribers are told of."""
        wire.name_token(name)
        self._limits = _limits(max_age_s, max_bytes, replicas)
        self._roll: Roll | None = None
        self._roll_due = 0.0
        self._marks: collections.OrderedDict[str, Mark] = collections.OrderedDict()
        self._catching_up: set[str] = set()
        self._loss_token, self._losses_told = f"=lost-{os.urandom(6).hex()}", 0
        self._config: dict[str, Any] = {}
        self._in_flight: concurrent.futures.Future[None] | None = None
        self._closed = False
        self._link = Link(url, options)
        try:
            self._link.run(self._prepare)
            if hub is not None:
                self._link.run(self._prepare_bucket)
                self._roll = Roll(self._link, name, hub)
                self.send(self._roll.vanished())
        except BaseException:
            self._link.close()
            raise

    def send(
        self, events: Iterable[ObservedEvent], orphaned: int = 0, ended: Iterable[str] = ()
    ) -> None:
        """Forward the events that are not stored yet, and tell of `orphaned` more that were lost.

        `ended` is what the source's `take_ended` gave after these events, for subscribers to learn.
        It returns before the server has them, but only after the server has those of the last call.
        With a `hub`, call it about once a second even if there are no events.
        """
        if self._closed:
            raise HubClosed(f"the forwarder of {self.name!r} is closed")
        self.flush(0)  # This raises a refusal even if there is nothing more to send.
        by_producer = collections.defaultdict(list)
        for seen in events:
            by_producer[seen.producer].append(seen)
        queues: dict[str | None, list[Batch]] = {}
        count = 0
        for producer, own in by_producer.items():
            mark, fresh = self._unstored(producer, own)
            queues[producer] = list(self._batches(producer, mark, fresh))
            count += len(fresh)
            self.missed += sum([seen.missed for seen in fresh])
        for producer in ended:
            # After a restart we may have sent none of its events, so the server has its mark.
            last = self._marks.get(producer) or self._unstored(producer, [])[0]
            if last.seq and not last.lost:
                self._marks[producer] = Mark(last.seq, True)
                token, label = wire.producer_token(producer), Label(last.seq, last.seq, True)
                end = Batch(token, label, wire.encode_end(producer))
                queues.setdefault(producer, []).append(end)
        if orphaned:
            label = Label(self._losses_told, self._losses_told + orphaned)
            queues[None] = [Batch(self._loss_token, label, b"")]
            self._losses_told += orphaned
            self.missed += orphaned
        if any(queues.values()):
            self.flush()
            self._in_flight = self._link.submit(self._store_all([*queues.values()], count))
        if self._roll and time.monotonic() >= self._roll_due:
            self.flush()
            self._roll.update()
            self._roll_due = time.monotonic() + _ROLL_INTERVAL_S

    def _unstored(
        self, producer: str, events: list[ObservedEvent]
    ) -> tuple[Mark, list[ObservedEvent]]:
        mark = self._marks.get(producer)
        is_first = mark is None
        if mark is None:
            self.flush()
            token = wire.producer_token(producer)
            look_up = functools.partial(store.stored_mark, name=self.name, token=token)
            try:
                mark = self._link.run(look_up, None)
            except HubError as refusal:
                # Other producers of this call already count as sent, so a retry would lose events.
                self._in_flight = concurrent.futures.Future()
                self._in_flight.set_exception(refusal)
                raise
        fresh = []
        seq, lost = mark
        for seen in events:
            if seen.seq > seq:
                seq = seen.seq
            elif seen.seq or (lost and wire.is_notice(seen)):
                continue
            else:
                lost = lost or wire.is_notice(seen)
            fresh.append(seen)
        if fresh and (first := fresh[0]).seq:
            gap = first.seq - mark.seq - 1
            if is_first and self._roll and first is events[0]:
                fresh[0] = wire.with_missed(first, gap)
            elif first.missed > gap and (first is not events[0] or producer in self._catching_up):
                # Some of the events that the ring overwrote were stored by an earlier bridge.
                fresh[0] = wire.with_missed(first, gap)
        (self._catching_up.discard if fresh else self._catching_up.add)(producer)
        self._marks[producer] = Mark(seq, lost)
        self._marks.move_to_end(producer)
        if len(self._marks) > _KEPT_PRODUCERS:
            self._catching_up.discard(self._marks.popitem(last=False)[0])
        return mark, fresh

    def _batches(self, producer: str, mark: Mark, events: list[ObservedEvent]) -> Iterator[Batch]:
        token, after = wire.producer_token(producer), mark.seq
        bodies = list(wire.encode(producer, events))
        for number, (body, last) in enumerate(bodies, 1):
            # A `producer.lost` comes last and has no number, so the final label is from the mark.
            end = self._marks[producer] if number == len(bodies) else Mark(max(last, after))
            yield Batch(token, Label(after, *end), body)
            after = end.seq

    async def _prepare(self, connection: Connection) -> None:
        self._config = await streams.ensure_events(connection, self.name, self._limits)

    async def _prepare_bucket(self, connection: Connection) -> None:
        await streams.ensure_bucket(connection, self.name, self._limits.get("num_replicas"))

    async def _store_all(self, queues: list[list[Batch]], count: int) -> None:
        async def in_order(batches: list[Batch]) -> None:
            # If a batch overtook one that failed, readers would drop the retried one as a repeat.
            for batch in batches:
                await self._link.insist(functools.partial(self._store, batch))

        await asyncio.gather(*map(in_order, queues))
        self.forwarded += count

    async def _store(self, batch: Batch, connection: Connection) -> None:
        subject, jetstream = wire.subject_of(self.name, batch.token), connection.jetstream()
        max_bytes = min(streams.message_bytes(connection, self._config), _MAX_MESSAGE_BYTES)
        try:
            for headers, payload in batch.messages(max_bytes):
                await jetstream.publish(subject, payload, REQUEST_TIMEOUT_S, headers=headers)
        except (NoStreamResponseError, asyncio.TimeoutError):
            # The server may have come back without its store, or someone deleted the stream.
            await self._prepare(connection)
            raise

    def flush(self, timeout: float | None = None) -> bool:
        """Wait until the server has all that was sent. False after `timeout` seconds.

        Raises HubError if the server has refused something. The forwarder is of no use after that.
        """
        if self._in_flight is not None:
            if not concurrent.futures.wait([self._in_flight], timeout).done:
                return False
            self._in_flight.result()
        return True

    def close(self, timeout: float | None = 5.0) -> None:
        """Flush and disconnect. Raises HubError if some events were not stored in time."""
        if self._closed:
            return
        self._closed = True
        try:
            if not self.flush(timeout):
                raise HubError(f"NATS at {self._link.shown} did not confirm the last events")
            if self._roll:
                self._roll.close()
        finally:
            self._in_flight = None
            self._link.close()

    def __enter__(self) -> Forwarder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _limits(max_age_s: float | None, max_bytes: int | None, replicas: int | None) -> dict[str, int]:
    limits = {}
    for what, field, value, least, most, scale in (
        ("max_age_s", "max_age", max_age_s, 1, 2**63 // 10**9, 10**9),
        ("max_bytes", "max_bytes", max_bytes, streams.LEAST_BYTES, 2**63 - 1, 1),
        ("replicas", "num_replicas", replicas, 1, 5, 1),
    ):
        if value is not None:
            if not least <= value <= most:
                raise ValueError(f"{what} must be from {least} to {most}, not {value}")
            limits[field] = math.floor(value * scale)
    return limits
