"""Reads a NATS URL into servers, and keeps each login apart from the address that may be shown."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

# A comma starts another server only before a scheme or after the last login, since a password may
# hold a comma too.
_SEPARATOR = re.compile(r"\s*,\s*(?=\w+://|[^@]*$)")
# The login ends at the last "@", so a "/", "#", "?" or "@" in it needs no encoding.
_URL = re.compile(r"(?:(\w+)://)?(?:(.*)@)?(.*)", re.DOTALL)
_DEFAULT_PORT = 4222
_ENCRYPTED = ("tls://", "wss://")


@dataclass(frozen=True)
class Server:
    """`login` is the text before the "@". `tls_hostname` is the name to expect in a certificate."""

    address: str
    login: str = field(default="", repr=False)
    tls_hostname: str | None = None

    @property
    def is_encrypted(self) -> bool:
        return self.address.startswith(_ENCRYPTED)

    def logins(self) -> list[dict[str, str]]:
        """The login as options of `nats.connect`, in each spelling that is worth a try.

        The percent-decoded one comes first. The other keeps a URL working whose password really
        holds something like "%41".
        """
        user, colon, password = self.login.partition(":")
        if not self.login:
            return [{}]
        written = {"user": user, "password": password} if colon else {"token": user}
        with contextlib.suppress(UnicodeDecodeError):
            decoded = {option: unquote(text, errors="strict") for option, text in written.items()}
            if decoded != written:
                return [decoded, written]
        return [written]


def servers_of(url: str) -> list[Server]:
    """The servers of a comma-separated list. One without a login gets the first that is given.

    A login that is given for an encrypted connection never goes to a plain one.
    An error never quotes the URL, as it may hold a password.
    """
    if not isinstance(url, str):
        raise TypeError(f"url must be a str like 'nats://host:4222', not {type(url).__name__}")
    found = [_URL.findall(one)[0] for one in _SEPARATOR.split(url.strip())]
    given = [Server(_address(scheme.lower() or "nats", at), login) for scheme, login, at in found]
    return [Server(one.address, one.login or _lent_login(one, given)) for one in given]


def _lent_login(server: Server, others: list[Server]) -> str:
    lenders = (one for one in others if server.is_encrypted or not one.is_encrypted)
    return next((one.login for one in lenders if one.login), "")


def _address(scheme: str, rest: str) -> str:
    try:
        parts = urlsplit(f"{scheme}://{rest}")
        is_valid = scheme in ("nats", "tls", "ws", "wss") and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not parts.hostname:
        raise ValueError("a NATS server's URL looks like nats://host:4222 or tls://host:4222")
    if scheme in ("ws", "wss"):
        return parts.geturl().rstrip("/")
    if parts.path.strip("/"):
        raise ValueError("a NATS server's URL has no path: give the hub's name apart from it")
    host = parts.netloc if parts.port else f"{parts.netloc.rstrip(':')}:{_DEFAULT_PORT}"
    return f"{scheme}://{host}"
