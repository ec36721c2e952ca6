"""Serve a live page at /, its JSON API at /api, server-sent events at /events and Prometheus
metrics at /metrics.

It listens on loopback. Any other address needs a token, and so does --control.
"""

from __future__ import annotations

import argparse
import asyncio
import ipaddress
import logging
import os
import socket
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pyobserver.cli import options
from pyobserver.cli.errors import UsageError, UserError
from pyobserver.cli.sources import add_source

if TYPE_CHECKING:
    from starlette.applications import Starlette

_TOKEN_VARIABLE = "PYOBSERVER_TOKEN"
_MAX_HISTORY_MIB = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add = parser.add_argument
    add("--port", type=int, default=8765, help="0 takes a free one (default: %(default)s)")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--token", help=f"what clients must give; ${_TOKEN_VARIABLE} keeps it out of ps")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name by which clients may ask for this server; may be repeated",
    )
    add(
        "--history",
        type=float,
        default=128,
        metavar="MIB",
        help="memory for past events (default: %(default)s)",
    )
    add("--control", action="store_true", help="let the page stop runs and answer waiting calls")
    options.add_prices(parser)


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.port <= 65535:
        raise UsageError(f"--port must be from 0 to 65535, not {args.port}")
    if not 0.001 <= args.history <= _MAX_HISTORY_MIB:
        raise UsageError(f"--history must be from 0.001 to {_MAX_HISTORY_MIB} MiB")
    token = (os.environ.get(_TOKEN_VARIABLE) or None) if args.token is None else args.token
    family, address = _resolve(args.host, args.port)
    ip = ipaddress.ip_address(address[0])
    if token is None and not ip.is_loopback:
        raise UsageError(
            f"other machines could read prompts at {args.host or ip}: "
            f"set ${_TOKEN_VARIABLE} or give --token"
        )
    if token is None and args.control:
        raise UsageError(f"--control needs a token: set ${_TOKEN_VARIABLE} or give --token")
    prices = options.prices(args)

    import uvicorn  # noqa: F401  (a missing extra is reported before anything is opened)

    from pyobserver.integrations.web import create_app

    own_names = [args.host] if ip.is_loopback else [args.host, socket.gethostname()]
    # Following a ledger waits for its file, which would hide a mistyped path.
    if args.source.kind == "ledger":
        os.stat(os.path.expanduser(args.source.name))
    with args.source.open(start="oldest", follow=True) as events:
        try:
            app = create_app(
                events.reader,
                title=str(args.source),
                token=token,
                allowed_hosts=own_names + args.allow_host,
                max_bytes=int(args.history * 2**20),
                origin=args.source,
                prices=prices,
                control=args.control,
            )
        except ValueError as error:
            raise UsageError(str(error)) from None
        with _listen(family, address) as listener:
            host = "localhost" if ip.is_unspecified else f"[{ip}]" if ip.version == 6 else ip
            # A token from the environment was kept out of sight, and stays out of logs.
            query = f"?token={quote(args.token, safe='')}" if args.token else ""
            print(f"serving at http://{host}:{listener.getsockname()[1]}/{query}", flush=True)
            asyncio.run(_serve(app, listener))


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(
            host.strip("[]") or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host!r}: {error}") from None
    family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UserError(f"cannot listen on {address[0]}, port {address[1]}: {cause}") from None
    # Connections inherit it. asyncio sets it only for a socket that names its protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _serve(app: Starlette, listener: socket.socket) -> None:
    import uvicorn

    events = app.state.events

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn waits for each response to end. Streams never would, so we end them first,
            # and a second later we hang up on the clients that have stopped reading.
            await events.aclose()
            asyncio.get_running_loop().call_later(1.0, self._hang_up)
            await super().shutdown(sockets)

        def _hang_up(self) -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

    # An access log would hold the token.
    config = uvicorn.Config(app, log_config=None, access_log=False, proxy_headers=False, ws="none")
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    server = Server(config)
    reading = asyncio.create_task(events.feed.wait_ended())

    def stop_if_failed(_: object) -> None:
        server.should_exit |= not reading.cancelled() and reading.exception() is not None

    reading.add_done_callback(stop_if_failed)
    await server.serve([listener])
    try:
        await reading
    except ValueError as error:
        raise UserError(str(error)) from None
