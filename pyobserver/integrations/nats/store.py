"""Looks up how far a producer is stored, and keeps documents in the key-value bucket."""

from __future__ import annotations

from typing import Any

from nats.js.errors import NotFoundError

from pyobserver import HubError
from pyobserver.integrations.nats import streams, wire
from pyobserver.integrations.nats.connection import REQUEST_TIMEOUT_S, Connection
from pyobserver.integrations.nats.streams import BUCKET


async def stored_mark(connection: Connection, name: str, token: str) -> wire.Mark:
    """How far a producer's events are stored."""
    stream, subject = wire.stream_of(name), wire.subject_of(name, token)
    try:
        last = await connection.jsm().get_last_msg(stream, subject)
        return wire.Label.parse(last.headers).mark
    except (NotFoundError, ValueError):
        return wire.Mark()


async def load(connection: Connection, key: str) -> dict[str, Any] | None:
    try:
        entry = await (await connection.jetstream().key_value(BUCKET)).get(key)
    except NotFoundError:
        return None
    try:
        document = wire.unpack(entry.value or b"")
        if not isinstance(document, dict) or document.get("v") != wire.VERSION:
            raise ValueError(f"its format is not version {wire.VERSION}")
    except ValueError as error:
        raise HubError(f"cannot read the key {key} of the NATS bucket {BUCKET}: {error}") from None
    return document


async def save(connection: Connection, name: str, key: str, document: dict[str, Any]) -> None:
    """Store a document about the hub `name`.

    If it is too large for the server, the oldest entries of its list `producers` are left out.
    """
    max_bytes = streams.message_bytes(connection, await streams.ensure_bucket(connection, name))
    while len(value := wire.pack({"v": wire.VERSION} | document)) > max_bytes:
        if not (producers := document["producers"]):
            break
        document = document | {"producers": producers[len(producers) // 2 + 1 :]}
    await connection.jetstream().publish(f"$KV.{BUCKET}.{key}", value, REQUEST_TIMEOUT_S)
