"""Makes the streams that we store in, within the limits of the account and the server."""

from __future__ import annotations

import logging
from typing import Any

from nats.js.errors import APIError, NotFoundError

from pyobserver.integrations.nats import wire
from pyobserver.integrations.nats.connection import Connection
from pyobserver.integrations.nats.failures import Code, Refusal, explain

BUCKET = "pyobserver"
LEAST_BYTES = 1 << 16
_BUCKET_STREAM = f"KV_{BUCKET}"
_BUCKET_BYTES = 16 << 20
_EVENTS_BYTES = 1 << 30
_EVENTS_AGE_NS = 24 * 3600 * 10**9
_TOO_LARGE = (Code.NO_STORAGE, Code.MAX_STREAM_BYTES, Code.ACCOUNT_RESOURCES, Code.SERVER_RESOURCES)
_logger = logging.getLogger("pyobserver")


async def events_info(connection: Connection, name: str) -> dict[str, Any] | None:
    """The server's description of the stream of the hub `name`, if there is one."""
    return await _info(connection, wire.stream_of(name))


async def ensure_events(
    connection: Connection, name: str, limits: dict[str, int]
) -> dict[str, Any]:
    """The configuration of a hub's stream. If the stream exists, only the given `limits` change."""
    stream, subjects = wire.stream_of(name), wire.subject_of(name, "*")
    if (info := await _info(connection, stream)) is not None:
        _check_takes(info["config"], subjects)
        return await _update(connection, info["config"], limits)
    config = {"name": stream, "subjects": [subjects], "max_age": _EVENTS_AGE_NS} | limits
    if "max_bytes" in limits:
        return await _create(connection, config)
    created = await _create_fitting(connection, config, _EVENTS_BYTES, share=2)
    if (size := created["max_bytes"]) < _EVENTS_BYTES:
        notice = "NATS has no room for the usual 1 GiB, so the stream of %r keeps %.4g MiB"
        _logger.warning(notice, name, size / 2**20)
    return created


async def ensure_bucket(
    connection: Connection, name: str, replicas: int | None = None
) -> dict[str, Any]:
    """The configuration of the bucket's stream, which gets at least `replicas` if that is given.

    Otherwise a new bucket gets as many replicas as the stream of the hub `name` has.
    """
    if (info := await _info(connection, _BUCKET_STREAM)) is not None:
        _check_takes(info["config"], f"$KV.{BUCKET}.>")
        most = max(info["config"]["num_replicas"], replicas or 1)
        return await _update(connection, info["config"], {"num_replicas": most})
    if replicas is None and (events := await events_info(connection, name)):
        replicas = events["config"]["num_replicas"]
    # nats-py's `create_key_value` asks for a duplicate window that a server's limit may forbid.
    config = {
        "name": _BUCKET_STREAM,
        "subjects": [f"$KV.{BUCKET}.>"],
        "max_msgs_per_subject": 1,
        "discard": "new",
        "allow_rollup_hdrs": True,
        "deny_delete": True,
        "num_replicas": replicas or 1,
    }
    try:
        return await _create(connection, config)
    except APIError as error:
        if error.err_code != Code.MAX_BYTES_REQUIRED:
            raise
    return await _create_fitting(connection, config, _BUCKET_BYTES, share=16)


def message_bytes(connection: Connection, config: dict[str, Any]) -> int:
    """The size of the largest message to send to the stream that has this `config`."""
    # A message near the size of the whole stream would push out all that came before it.
    limits = (connection.max_payload, config["max_msg_size"], config["max_bytes"] // 4)
    return int(min(limit for limit in limits if limit > 0))


async def _info(connection: Connection, stream: str) -> dict[str, Any] | None:
    try:
        return await connection.ask(f"STREAM.INFO.{stream}")
    except NotFoundError:
        return None


def _check_takes(config: dict[str, Any], subjects: str) -> None:
    """Someone else may have made the stream, in a way that leaves our messages unanswered."""
    if config.get("no_ack"):
        raise Refusal(f"the stream {config['name']} has no_ack, so it confirms no message")
    if not any(_covers(pattern, subjects) for pattern in config.get("subjects", ())):
        raise Refusal(f"the stream {config['name']} does not take the subjects {subjects}")


def _covers(pattern: str, subjects: str) -> bool:
    ours, theirs = subjects.split("."), pattern.split(".")
    if theirs[-1] == ">" and len(theirs) <= len(ours):
        ours, theirs = ours[: len(theirs) - 1], theirs[:-1]
    return len(ours) == len(theirs) and all(
        their in ("*", our) for our, their in zip(ours, theirs, strict=True)
    )


async def _update(
    connection: Connection, config: dict[str, Any], changes: dict[str, int]
) -> dict[str, Any]:
    if config | changes == config:
        return config
    # The server refuses a window longer than the age limit, and picks one itself if it is 0.
    return await _configure(connection, "update", config | changes | {"duplicate_window": 0})


async def _create(connection: Connection, config: dict[str, Any]) -> dict[str, Any]:
    return await _configure(connection, "create", config | {"storage": "file"})


async def _configure(connection: Connection, verb: str, config: dict[str, Any]) -> dict[str, Any]:
    try:
        info = await connection.ask(f"STREAM.{verb.upper()}.{config['name']}", config)
    except APIError as error:
        error.description = f"cannot {verb} the stream {config['name']}: {explain(error)}"
        raise
    return dict(info["config"])


async def _create_fitting(
    connection: Connection, config: dict[str, Any], size: int, share: int
) -> dict[str, Any]:
    """Create a stream of `size` bytes or as near as fits, in at most 1/`share` of the quota."""
    replicas = config.get("num_replicas", 1)
    limits = await connection.account_limits(replicas)
    ceilings = (
        limits.get("storage_max_stream_bytes", 0),
        limits.get("max_storage", 0) // share // replicas,
    )
    size = min([size, *(ceiling for ceiling in ceilings if ceiling > 0)])
    while True:
        try:
            return await _create(connection, config | {"max_bytes": size})
        except APIError as error:
            # A client cannot ask how much the server has left, so we try smaller sizes. They are
            # no powers of two, as limits often are, so that a little room remains for the bucket.
            size = size * 3 // 8
            if size < LEAST_BYTES or not _is_too_large(error):
                raise


def _is_too_large(error: APIError) -> bool:
    lacks_storage = error.err_code == Code.NO_PEERS and "storage" in explain(error)
    return lacks_storage or error.err_code in _TOO_LARGE
