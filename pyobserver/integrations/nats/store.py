"""What lives on the server: a stream for each hub's name, and a bucket of places to go on from."""

from __future__ import annotations

from typing import Any

from nats.aio.client import Client
from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue

from pyobserver import HubError
from pyobserver.integrations.nats import wire
from pyobserver.integrations.nats.link import ask

BUCKET = "pyobserver"
_DEFAULT_LIMITS = {"max_age": 24 * 3600 * 10**9, "max_bytes": 1 << 30}


async def stream_info(client: Client, name: str) -> dict[str, Any] | None:
    try:
        return await ask(client, f"STREAM.INFO.{wire.stream_of(name)}")
    except NotFoundError:
        return None


async def ensure_stream(client: Client, name: str, limits: dict[str, int]) -> dict[str, Any]:
    """The stream's configuration. Of one that exists, only the `limits` given are changed."""
    stream = wire.stream_of(name)
    if (info := await stream_info(client, name)) is None:
        config = {"name": stream, "subjects": [wire.subject_of(name, "*")], "storage": "file"}
        info = await ask(client, f"STREAM.CREATE.{stream}", config | _DEFAULT_LIMITS | limits)
    elif (config := info["config"] | limits) != info["config"]:
        # The server refuses a window longer than the age limit, and sets one itself if it is 0.
        info = await ask(client, f"STREAM.UPDATE.{stream}", config | {"duplicate_window": 0})
    return dict(info["config"])


async def stored_mark(client: Client, name: str, token: str) -> wire.Mark:
    """How far a producer's events are stored."""
    try:
        last = await client.jsm().get_last_msg(wire.stream_of(name), wire.subject_of(name, token))
        return wire.Label.parse(last.headers).mark
    except (NotFoundError, ValueError):
        return wire.Mark()


async def load(client: Client, key: str) -> dict[str, Any] | None:
    try:
        entry = await (await client.jetstream().key_value(BUCKET)).get(key)
    except NotFoundError:
        return None
    try:
        document = wire.unpack(entry.value or b"")
        if not isinstance(document, dict) or document.get("v") != wire.VERSION:
            raise ValueError(f"its format is not version {wire.VERSION}")
    except ValueError as error:
        raise HubError(f"cannot read the key {key} of the NATS bucket {BUCKET}: {error}") from None
    return document


async def save(client: Client, key: str, document: dict[str, Any]) -> None:
    """Its list `producers`, oldest first, is shortened if the server would not take it whole."""
    while len(value := wire.pack({"v": wire.VERSION} | document)) > client.max_payload:
        if not (producers := document["producers"]):
            break
        document = document | {"producers": producers[len(producers) // 2 + 1 :]}
    await (await _bucket(client)).put(key, value)


async def _bucket(client: Client) -> KeyValue:
    try:
        return await client.jetstream().key_value(BUCKET)
    except NotFoundError:
        return await client.jetstream().create_key_value(bucket=BUCKET, history=1)
