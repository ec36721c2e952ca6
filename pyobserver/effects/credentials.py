"""Finds the credentials of an HTTP request, and keeps them out of what is stored."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

from pyobserver.effects.codec import TAG, decode, encode

_MASK = "<redacted>"
# Shorter values are stand-ins such as "test", and masking those would damage ordinary text.
_MIN_SECRET_CHARS = 8
# A request must match under any stand-in key, also one such as "placeholder" that a prompt holds.
MIN_SECRET_CHARS_IN_REQUEST = 16
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|pwd|signature|credentials?|cookie2?|jwt|assertion"
    r"|auth|authorization|authentication|bearer|session(id)?)(-|$)|^(sig|code|pass)$"
)
_PAGING_NAME = re.compile(r"page|next|continuation|idempotency")
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


@functools.lru_cache(maxsize=1024)
def is_secret(name: str) -> bool:
    """Whether a header or query parameter of this name holds a credential."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.\s]", "-", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _PAGING_NAME.search(words)


def split_url(url: str) -> tuple[str, list[str]]:
    """The URL without its credentials, and those."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    kept, secrets = [], [user.partition(":")[2] or user]
    for pair in filter(None, parts.query.split("&")):
        name, _, value = pair.partition("=")
        if is_secret(unquote_plus(name)):
            secrets.append(value)
        else:
            kept.append(pair)
    clean = parts._replace(netloc=host, query="&".join(kept), fragment="").geturl()
    return clean, [*secrets, *map(unquote, secrets)]


def without_loopback_port(url: str) -> str:
    """A local test server has another port in every run."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition(":")[0]
    return parts._replace(netloc=host).geturl() if host in _LOOPBACK else url


def in_headers(headers: Iterable[tuple[str, str]]) -> list[str]:
    secrets = []
    for name, value in headers:
        if name.lower() == "cookie":
            secrets += [pair.partition("=")[2] for pair in value.split(";")]
        elif is_secret(name):
            secrets += value.split()[-1:]  # less a scheme, such as "Bearer"
    return secrets


def public_headers(headers: Iterable[list[str]]) -> list[list[str]]:
    return [
        [name, split_url(value)[0] if name.endswith("location") else value]
        for name, value in headers
        if not is_secret(name)
    ]


class Mask:
    """Replaces known secrets wherever a server or an error message repeats them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        long_enough = {secret for secret in secrets if len(secret) >= _MIN_SECRET_CHARS}
        self._secrets = sorted(long_enough, key=len, reverse=True)

    def in_bytes(self, data: bytes, min_chars: int = 0) -> bytes:
        for secret in self._secrets:
            if len(secret) >= min_chars:
                data = data.replace(secret.encode("utf-8", "replace"), _MASK.encode())
        return data

    def across(self, sent: list[Any]) -> list[Any]:
        """The stored items of a stream, with the secrets that span several chunks masked."""
        for secret in self._secrets:
            chunks = [item if type(item) is bytes else b"" for item in decode(sent)]
            wanted, whole = secret.encode("utf-8", "replace"), b"".join(chunks)
            if wanted not in whole:
                continue
            starts = [0, *itertools.accumulate(map(len, chunks))]
            sent = list(sent)
            # Backwards, so that what is still to do stays where it is.
            for found in reversed(list(re.finditer(re.escape(wanted), whole))):
                first = bisect.bisect_right(starts, found.start()) - 1
                for at in range(first, bisect.bisect_left(starts, found.end())):
                    if chunk := chunks[at]:
                        head = (
                            chunk[: found.start() - starts[at]] + _MASK.encode()
                            if at == first
                            else b""
                        )
                        chunks[at] = head + chunk[found.end() - starts[at] :]
                        sent[at] = encode(chunks[at])
        return sent

    def __call__(self, stored: Any) -> Any:
        """Mask a value that `codec.encode` made."""
        if type(stored) is str:
            for secret in self._secrets:
                stored = stored.replace(secret, _MASK)
        elif type(stored) is list:
            return [self(item) for item in stored]
        elif type(stored) is dict:
            if stored.get(TAG) == "base64":
                return encode(self.in_bytes(decode(stored)))
            if stored.keys() == {"status", "version", "headers"}:  # the head of a response
                stored = stored | {"headers": public_headers(stored["headers"])}
            return {key: self(item) for key, item in stored.items()}
        return stored
