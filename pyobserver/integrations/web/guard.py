"""Keeps prompts private: checks the Host, the Origin and the token of each request."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Awaitable, Iterable

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyobserver.integrations.web.files import INDEX, PageFiles

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::\d{1,5})?", re.ASCII)
_PRIVATE_HEADERS = {
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


def _name_in(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else None


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _path_in_app(scope: Scope) -> str:
    """The path without the prefix under which the app is mounted, as Starlette routes it."""
    path, prefix = str(scope["path"]), scope.get("root_path", "")
    return path[len(prefix) :] if path.startswith(f"{prefix}/") else path


class Guard:
    """Loopback alone is not private: a script of any site can send requests there.

    If that site points its own name at loopback, the browser even lets the script read the answers.
    Checking the Host stops that.
    """

    def __init__(
        self, app: ASGIApp, token: str | None, allowed_hosts: Iterable[str], files: PageFiles
    ) -> None:
        self._app, self._token, self._files = app, token, files
        self._names = {_name_in(host) or host.lower() for host in allowed_hosts} | {"localhost"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_privately(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_PRIVATE_HEADERS)
            return send(message)

        refusal = None if scope["type"] == "lifespan" else self._refusal(HTTPConnection(scope))
        await (refusal or self._app)(scope, receive, send_privately)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        hosts, path = request.headers.getlist("host"), _path_in_app(request.scope)

        def refuse(reason: str, status: int) -> Response:
            if path.startswith("/api/"):
                return JSONResponse({"error": reason}, status)
            return PlainTextResponse(f"{reason}\n", status)

        if len(hosts) != 1 or not self._is_ours(_name_in(hosts[0])):
            return refuse("this Host is not allowed: add it with --allow-host", 403)
        own = {f"{scheme}://{hosts[0].lower()}" for scheme in ("http", "https")}
        if not own.issuperset(origin.lower() for origin in request.headers.getlist("origin")):
            return refuse("pages of another origin may not read this", 403)
        if self._token is None:
            # The app may have been given to a server that listens more widely than `serve` would.
            local = _address((request.scope.get("server") or [""])[0])
            if local and not local.is_loopback:
                return refuse("beyond loopback this server needs a token", 403)
        elif not (path.startswith("/page/") or self._has_token(request, self._token)):
            advice = "give it as ?token=... or as Authorization: Bearer ..."
            refusal = refuse(f"the token is missing or wrong: {advice}", 401)
            # The page may have kept the token from an earlier visit, and else it asks for one.
            if path == "/" and "text/html" in request.headers.get("accept", ""):
                refusal = self._files.response(INDEX, 401)
            refusal.headers["www-authenticate"] = "Bearer"
            return refusal
        return None

    def _is_ours(self, name: str | None) -> bool:
        if name is None or name in self._names:
            return name is not None
        address = _address(name)
        return address is not None and (address.is_loopback or self._token is not None)

    @staticmethod
    def _has_token(request: HTTPConnection, token: str) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token")
        return hmac.compare_digest((given or "").encode(errors="replace"), token.encode())
