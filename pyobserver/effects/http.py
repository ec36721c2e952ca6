"""Clients of httpx2 or httpx that record or replay, for an SDK's `http_client=`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, overload

from pyobserver.effects.cassette import Source, dispatcher_for, unwrap
from pyobserver.effects.dispatch import Dispatch
from pyobserver.effects.exchange import Exchange, response_from
from pyobserver.effects.recording import Recording
from pyobserver.effects.values import Effect
from pyobserver.host.host import ObserverHost

if TYPE_CHECKING:
    import httpx
    import httpx2

# The options that belong to the client that really connects.
_NETWORK_OPTIONS = ("cert", "http1", "http2", "limits", "mounts", "proxy", "transport", "verify")
_END_MARK = b"data: [DONE]"


@overload
def http_client(
    source: Source,
    *,
    library: Literal["httpx2"] | None = None,
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> httpx2.Client: ...
@overload
def http_client(
    source: Source,
    *,
    library: Literal["httpx"],
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> httpx.Client: ...
def http_client(
    source: Source,
    *,
    library: Literal["httpx2", "httpx"] | None = None,
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> Any:
    """A `Client` that records into a `Recording`, or replays a `Replayer` and never connects.

    `library` defaults to httpx2 if that is installed. Credentials in headers and the URL are
    never stored, and neither are `secrets`. Other options are those of the library's client.
    """
    return _client(_Transport, source, library, secrets, witness, options)


@overload
def async_http_client(
    source: Source,
    *,
    library: Literal["httpx2"] | None = None,
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> httpx2.AsyncClient: ...
@overload
def async_http_client(
    source: Source,
    *,
    library: Literal["httpx"],
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> httpx.AsyncClient: ...
def async_http_client(
    source: Source,
    *,
    library: Literal["httpx2", "httpx"] | None = None,
    secrets: Iterable[str] = (),
    witness: ObserverHost | None = None,
    **options: Any,
) -> Any:
    """As `http_client`, but an `AsyncClient`."""
    return _client(_AsyncTransport, source, library, secrets, witness, options)


def _client(
    transport: Any,
    source: Source,
    name: str | None,
    secrets: Iterable[str],
    witness: ObserverHost | None,
    options: dict[str, Any],
) -> Any:
    library = _import_library(name)
    client = getattr(library, transport.CLIENT)
    network = {option: options.pop(option) for option in _NETWORK_OPTIONS if option in options}
    # The live side is a whole client, since a bare transport would ignore the environment's
    # proxies.
    is_live = isinstance(unwrap(source), Recording)
    live = client(trust_env=options.get("trust_env", True), **network) if is_live else None
    options.setdefault("follow_redirects", True)  # as the SDKs' own clients do
    made = _bound(transport, getattr(library, transport.BASE))
    return client(transport=made(library, source, live, secrets, witness), **options)


def _import_library(name: str | None) -> Any:
    if name not in (None, "httpx2", "httpx"):
        raise ValueError(f"library must be 'httpx2' or 'httpx', not {name!r}")
    for candidate in [name] if name else ["httpx2", "httpx"]:
        try:
            return importlib.import_module(candidate)
        except ModuleNotFoundError:
            continue
    raise ModuleNotFoundError(f"recording HTTP needs a client: pip install {name or 'httpx2'}")


@functools.cache
def _bound(ours: type[Any], base: type[Any]) -> type[Any]:
    """Our class with the library's base class added.

    Each library checks for its own base classes, and neither library is imported until it is used.
    """
    return type(ours.__name__, (ours, base), {})


class _BaseTransport:
    def __init__(
        self,
        library: Any,
        source: Source,
        live: Any,
        secrets: Iterable[str],
        witness: ObserverHost | None,
    ) -> None:
        self._library = library
        self._live = live
        self._secrets = (secrets,) if isinstance(secrets, str) else tuple(secrets)
        self._dispatcher = dispatcher_for(source, self._send, (), witness)

    def _send(self, effect: Effect, dispatch: Dispatch) -> Any:
        exchange: Exchange = dispatch.adapter
        return (exchange.asend if dispatch.is_async else exchange.send)(self._live, dispatch)


class _Transport(_BaseTransport):
    CLIENT, BASE = "Client", "BaseTransport"

    def handle_request(self, request: Any) -> Any:
        request.read()
        exchange = Exchange(request, self._secrets)
        items = self._dispatcher.stream(exchange.effect, observe=exchange.observer())
        head = next(items)
        body = _bound(_Body, self._library.SyncByteStream)(items, exchange)
        return response_from(self._library, head, body)

    def close(self) -> None:
        if self._live is not None:
            self._live.close()


class _AsyncTransport(_BaseTransport):
    CLIENT, BASE = "AsyncClient", "AsyncBaseTransport"

    async def handle_async_request(self, request: Any) -> Any:
        await request.aread()
        exchange = Exchange(request, self._secrets)
        items = self._dispatcher.astream(exchange.effect, observe=exchange.observer())
        head = await anext(items)
        body = _bound(_AsyncBody, self._library.AsyncByteStream)(items, exchange)
        return response_from(self._library, head, body)

    async def aclose(self) -> None:
        if self._live is not None:
            await self._live.aclose()


class _BaseBody:
    def __init__(self, items: Any, exchange: Exchange) -> None:
        self._items = items
        # The live response is closed separately, since `items` cannot close it while a reader is
        # waiting inside them.
        self._live = exchange.live_response
        self._tail = b""

    def _passed(self, chunk: bytes) -> bytes:
        self._tail = (self._tail + chunk[-32:])[-32:]
        return chunk

    def _before_closing(self) -> None:
        # The openai SDK closes at the end mark without reading on, so such a reply counts as whole.
        if self._tail.rstrip().endswith(_END_MARK):
            self._items._finish(StopIteration())


class _Body(_BaseBody):
    def __iter__(self) -> Iterator[bytes]:
        return map(self._passed, self._items)

    def close(self) -> None:
        self._before_closing()
        self._items.close()
        if self._live is not None:
            self._live.close()


class _AsyncBody(_BaseBody):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._items:
            yield self._passed(chunk)

    async def aclose(self) -> None:
        self._before_closing()
        await self._items.aclose()
        if self._live is not None:
            await self._live.aclose()
