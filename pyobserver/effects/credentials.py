"""Finds the credentials of an HTTP request, and keeps them out of what is stored."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus, urlsplit

from pyobserver.effects.codec import TAG, decode, encode, encode_request, is_bytes
from pyobserver.effects.edits import Edit, as_bytes, as_text, splice
from pyobserver.events.jsontext import dumps, loads
from pyobserver.redaction.names import is_secret

_MASK = "<redacted>"
# Shorter values are stand-ins such as "test", and masking those would damage ordinary text.
_MIN_SECRET_CHARS = 8
# A request must match whatever stand-in key is used in the replay, even a word such as
# "placeholder" that the prompt also holds. So only longer values are masked there.
_MIN_SECRET_CHARS_IN_REQUEST = 16
_PARAMETER = re.compile(r'([\w-]{1,64})="([^"]+)"')
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def split_url(url: str) -> tuple[str, list[str]]:
    """The URL without its credentials, and a list of those credentials."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    kept, secrets = [], [_secret_of(user)]
    for pair in filter(None, parts.query.split("&")):
        name, _, value = pair.partition("=")
        if is_secret(unquote_plus(name)):
            secrets.append(value)
        else:
            kept.append(pair)
    clean = parts._replace(netloc=host, query="&".join(kept), fragment="").geturl()
    return clean, [*secrets, *map(unquote, secrets)]


def _secret_of(login: str) -> str:
    """The password of `user:password`. If there is none, the user name is the secret."""
    user, _, password = login.partition(":")
    return password or user


def without_loopback_port(url: str) -> str:
    """Drop the port of a loopback URL, since a local test server has a new port in every run."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition(":")[0]
    return parts._replace(netloc=host).geturl() if host in _LOOPBACK else url


def in_headers(headers: Iterable[tuple[str, str]]) -> list[str]:
    secrets = []
    for name, value in headers:
        if name.lower() == "cookie":
            secrets += [pair.partition("=")[2] for pair in value.split(";")]
        elif is_secret(name):
            secrets += value.split()[-1:]  # This leaves out a scheme, such as "Bearer".
            secrets += [text for key, text in _PARAMETER.findall(value) if is_secret(key)]
            if value.lower().startswith("basic "):
                with contextlib.suppress(ValueError):
                    secrets.append(_secret_of(base64.b64decode(value[6:]).decode()))
    return secrets


def public_headers(headers: Iterable[list[str]]) -> list[list[str]]:
    return [
        [name, split_url(value)[0] if name.endswith("location") else value]
        for name, value in headers
        if not is_secret(name)
    ]


def is_head(item: Any) -> bool:
    """Whether a stored item is the status and headers of a response."""
    return type(item) is dict and item.keys() == {"status", "version", "headers"}


def is_http_request(family: str, request: Any) -> bool:
    """Whether a stored request has the form that our HTTP clients give it."""
    return (
        family == "http"
        and type(request) is dict
        and request.keys() - {"headers", "body"} == {"method", "url"}
        and type(request["url"]) is str
    )


def masked_again(
    family: str, request: Any, named: Sequence[str] = (), found: Sequence[str] = ()
) -> Any:
    """Mask a stored request again, since more may count as secret than when it was saved."""
    if not is_http_request(family, request):
        return request
    try:
        url, in_url = split_url(request["url"])
    except ValueError:  # Its host was redacted.
        url, in_url = request["url"], []
    mask = Mask(named, [*found, *in_url])
    masked = request | {"url": mask(url)}
    for name, masking in ("headers", mask), ("body", mask.in_stored_body):
        if name in request:
            masked[name] = masking(request[name])
    return masked


def _spellings(secrets: Iterable[str]) -> list[str]:
    """Each secret as it is, and as a URL or JSON would spell it. The longest come first."""
    found = set()
    for secret in filter(None, secrets):
        raw, escaped = secret.encode("utf-8", "replace"), json.dumps(secret)[1:-1]
        found |= {secret, quote(raw), quote(raw, safe=""), quote_plus(raw)}
        found |= {
            escaped,
            escaped.replace("/", "\\/"),
            json.dumps(secret, ensure_ascii=False)[1:-1],
        }
    return sorted(found, key=lambda text: (-len(text), text))


def _masked(data: bytes, secrets: list[str]) -> bytes:
    for secret in secrets:
        data = data.replace(secret.encode("utf-8", "replace"), _MASK.encode())
    return data


class Mask:
    """Replaces known secrets wherever a server or an error message repeats them.

    Secrets that the user `named` are masked at any length. Those `found` in a request may be
    stand-ins such as "test", so short ones are left alone.
    """

    def __init__(self, named: Sequence[str], found: Sequence[str]) -> None:
        def from_length(chars: int) -> list[str]:
            return _spellings([*named, *(secret for secret in found if len(secret) >= chars)])

        self._secrets = from_length(_MIN_SECRET_CHARS)
        self._secrets_in_request = from_length(_MIN_SECRET_CHARS_IN_REQUEST)

    def in_request(self, body: bytes) -> bytes:
        return _masked(body, self._secrets_in_request)

    def in_stored_body(self, stored: Any) -> Any:
        if not self._secrets_in_request:
            return stored
        if is_bytes(stored):
            return encode(self.in_request(decode(stored)))
        masked = self.in_request(dumps(decode(stored)))
        try:
            return encode_request(loads(masked))
        # Masking a number broke the JSON. A live request's body is then kept as bytes too.
        except ValueError:
            return encode(masked)

    def across(self, sent: list[Any]) -> list[Any]:
        """The stored items of a stream, with the secrets that span several chunks masked."""
        if not self._secrets:
            return sent
        pieces = as_text([decode(item) for item in sent if is_bytes(item)])
        whole = "".join(pieces)
        edits = [
            Edit(*found.span(), _MASK)
            for secret in self._secrets
            for found in re.finditer(re.escape(secret), whole)
        ]
        if not edits:
            return sent
        masked = map(as_bytes, splice(pieces, edits))
        return [encode(next(masked)) if is_bytes(item) else item for item in sent]

    def __call__(self, stored: Any) -> Any:
        """Mask a value that `codec.encode` made."""
        if type(stored) is str:
            for secret in self._secrets:
                stored = stored.replace(secret, _MASK)
        elif type(stored) is list:
            return [self(item) for item in stored]
        elif type(stored) is dict:
            if stored.get(TAG) == "base64":
                return encode(_masked(decode(stored), self._secrets))
            if is_head(stored):
                stored = stored | {"headers": public_headers(stored["headers"])}
            return {key: item if key == TAG else self(item) for key, item in stored.items()}
        return stored
