"""Tells a refusal by the server from an outage, and puts either into words."""

from __future__ import annotations

import asyncio
import enum
import re
import ssl

from nats import errors
from nats.js.errors import APIError, BadBucketError

FAILURES = (errors.Error, OSError, asyncio.TimeoutError)


class Code(enum.IntEnum):
    """The `err_code`s of JetStream that we act on. nats-server lists all in server/errors.json."""

    ACCOUNT_RESOURCES = 10002
    CLUSTER_INCOMPLETE = 10004
    NO_PEERS = 10005
    NOT_ASSIGNED = 10007
    CLUSTER_UNAVAILABLE = 10008
    NOT_LEADER = 10009
    CONSUMER_CREATE_FAILED = 10012
    SERVER_RESOURCES = 10023
    MAX_CONSUMERS = 10026
    NOT_ENABLED_FOR_ACCOUNT = 10039
    RAFT_FAILED = 10041
    NO_STORAGE = 10047
    STREAM_CREATE_FAILED = 10049
    STREAM_FAILED = 10051
    STREAM_EXISTS = 10058
    STREAM_NOT_FOUND = 10059
    NOT_ENABLED = 10076
    STORE_FAILED = 10077
    MAX_BYTES_REQUIRED = 10113
    STREAM_OFFLINE = 10118
    CONSUMER_OFFLINE = 10119
    MAX_STREAM_BYTES = 10122
    TOO_MANY_REQUESTS = 10167


class Outlook(enum.Enum):
    """Whether trying again can help."""

    OUTAGE = enum.auto()
    """It will pass, as an election or a restart does."""
    DOUBTFUL = enum.auto()
    """A refusal that a server also gives for a moment while it starts, stops or tidies up."""
    REFUSAL = enum.auto()


class Interruption(errors.Error):
    """An outage that we notice ourselves."""


class Refusal(errors.Error):
    """A refusal that we notice ourselves, or that we can explain better than the server does."""


_OUTAGES = {
    Code.CLUSTER_INCOMPLETE,
    Code.NOT_ASSIGNED,
    Code.CLUSTER_UNAVAILABLE,
    Code.NOT_LEADER,
    Code.RAFT_FAILED,
    Code.STREAM_OFFLINE,
    Code.CONSUMER_OFFLINE,
    Code.TOO_MANY_REQUESTS,
}
_DOUBTFUL = {
    Code.NO_PEERS,
    Code.CONSUMER_CREATE_FAILED,
    Code.SERVER_RESOURCES,
    Code.MAX_CONSUMERS,
    Code.NOT_ENABLED_FOR_ACCOUNT,
    Code.STREAM_CREATE_FAILED,
    Code.STREAM_FAILED,
    Code.STREAM_EXISTS,
    Code.STREAM_NOT_FOUND,
    Code.NOT_ENABLED,
    Code.STORE_FAILED,
}
# Outside JetStream the server has no codes. These are its words when it ends a connection.
_BAD_LOGIN = re.compile(r"authorization|authentication (expired|revoked)", re.IGNORECASE)
_TURNED_AWAY = re.compile(r"maximum .*(exceeded|violation)|secure connection", re.IGNORECASE)


def outlook_of(error: BaseException) -> Outlook:
    if isinstance(error, Refusal | BadBucketError | errors.MaxPayloadError):
        return Outlook.REFUSAL
    if isinstance(error, APIError):
        if error.err_code in _OUTAGES or (not error.err_code and error.code in (None, 503)):
            return Outlook.OUTAGE
        is_doubtful = not error.err_code or error.err_code in _DOUBTFUL
        return Outlook.DOUBTFUL if is_doubtful else Outlook.REFUSAL
    is_turned_away = isinstance(error, errors.Error) and _TURNED_AWAY.search(str(error))
    if is_turned_away or is_bad_login(error) or isinstance(error, ssl.SSLCertVerificationError):
        return Outlook.DOUBTFUL
    return Outlook.OUTAGE


def is_bad_login(error: BaseException) -> bool:
    if isinstance(error, Refusal | APIError):
        return False
    return isinstance(error, errors.Error) and bool(_BAD_LOGIN.search(str(error)))


def explain(error: BaseException) -> str:
    if isinstance(error, errors.NoRespondersError):
        return "JetStream does not answer (is the server started with -js?)"
    if isinstance(error, BadBucketError):
        return "the stream KV_pyobserver is not a key-value bucket"
    if isinstance(error, APIError):
        return str(error.description or "JetStream is not available")
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    words = str(error).removeprefix("nats: ").strip("'") or type(error).__name__
    return f"{words} (the login is not valid, or has expired)" if is_bad_login(error) else words
