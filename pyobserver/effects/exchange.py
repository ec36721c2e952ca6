"""An HTTP exchange as a streamed effect: the response's head is the first item, then its bytes."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from pyobserver.effects import credentials
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.observe import WorldObserver
from pyobserver.effects.values import Effect
from pyobserver.events.jsontext import loads

# The only request headers that are stored and matched: they change what the answer is.
_MATCHED_HEADERS = ("anthropic-beta", "openai-beta", "range")
# These describe the compressed bytes on the wire, but we hand the body on decompressed.
_WIRE_HEADERS = ("content-encoding", "content-length")
_BOUNDARY = re.compile(r'multipart/.*boundary="?([^";]+)')


class Exchange:
    """One request of httpx or httpx2, whose content has been read."""

    def __init__(self, request: Any, secrets: Sequence[str]) -> None:
        self.request = request
        self.live_response: Any = None
        url, in_url = credentials.split_url(str(request.url))
        headers = dict(request.headers.items())
        found = [*in_url, *credentials.in_headers(headers.items())]
        self._mask = credentials.Mask(secrets, found)
        self._remask = functools.partial(
            credentials.masked_again, "http", named=secrets, found=found
        )
        asked = {
            "method": request.method,
            "url": self._mask(credentials.without_loopback_port(url)),
        }
        if matched := {name: headers[name] for name in _MATCHED_HEADERS if name in headers}:
            asked["headers"] = self._mask(matched)
        if content := self._mask.in_request(request.content):
            asked["body"] = _body(content, headers.get("content-type", ""))
        self.effect = Effect("http", asked)

    def observer(self) -> WorldObserver:
        observer = WorldObserver(adapter=self)
        observer._mask, observer._remask = self._mask, self._remask
        return observer

    def _announce(self, dispatch: Dispatch) -> None:
        body = self.effect.request.get("body")
        model = body.get("model") if isinstance(body, dict) else None
        dispatch.origin(self._mask(self.request.url.host), model if isinstance(model, str) else "")

    def send(self, client: Any, dispatch: Dispatch) -> Iterator[Any]:
        self._announce(dispatch)
        response = self.live_response = client.send(self.request, stream=True)
        with contextlib.closing(response):
            yield _head(response)
            yield from response.iter_bytes()

    async def asend(self, client: Any, dispatch: Dispatch) -> AsyncIterator[Any]:
        self._announce(dispatch)
        response = self.live_response = await client.send(self.request, stream=True)
        async with contextlib.aclosing(response):
            yield _head(response)
            async with contextlib.aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    yield chunk


def _body(content: bytes, content_type: str) -> Any:
    if boundary := _BOUNDARY.match(content_type):  # The boundary is random in each request.
        return content.replace(boundary[1].encode(), b"boundary")
    try:
        return loads(content)
    except ValueError:
        return content


def _head(response: Any) -> dict[str, Any]:
    omitted = _WIRE_HEADERS if "content-encoding" in response.headers else ()
    # Latin-1 maps each byte to a character, so any header comes back as it was sent.
    pairs = ((n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in response.headers.raw)
    return {
        "status": response.status_code,
        "version": response.http_version,
        "headers": [[name, value] for name, value in pairs if name not in omitted],
    }


def response_from(library: Any, head: dict[str, Any], body: Any) -> Any:
    headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in head["headers"]]
    extensions = {"http_version": head["version"].encode()}
    return library.Response(head["status"], headers=headers, stream=body, extensions=extensions)
