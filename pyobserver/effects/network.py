"""Notices, and can refuse, the connections and name look-ups that go beyond loopback."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import socket
import sys
from collections.abc import Callable, Iterable
from typing import Any

_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOK_UPS = ("socket.getaddrinfo", "socket.gethostbyname")
# Where each method of a socket has the address among its arguments.
_ADDRESS_AT = {
    "connect": slice(0, 1),
    "connect_ex": slice(0, 1),
    "sendto": slice(-1, None),
    "sendmsg": slice(3, 4),
}
_ADDRESSES_IN: dict[str, Callable[[Any], Iterable[str]]] = {
    "getaddrinfo": lambda found: (entry[4][0] for entry in found),
    "gethostbyname": lambda found: [found],
    "gethostbyname_ex": lambda found: found[2],
}

# This is not a context variable, since asyncio looks names up on other threads.
_watching: list[NetworkGuard] = []


class NetworkGuard:
    """Lists in `attempts` what any thread tries beyond loopback, between `start` and `stop`.

    With `block`, each attempt also raises PermissionError before anything is sent.
    """

    def __init__(self, block: bool, allow_hosts: Iterable[str]) -> None:
        self.block = block
        self.attempts: list[str] = []
        hosts = [allow_hosts] if isinstance(allow_hosts, str) else allow_hosts
        self._allowed = set(map(_allowed_host, hosts))
        self._patches = contextlib.ExitStack()

    def start(self) -> None:
        _add_audit_hook()
        for name, position in _ADDRESS_AT.items():
            self._patch(socket.socket, name, _checking_first, position)
        for name, addresses_in in _ADDRESSES_IN.items():
            self._patch(socket, name, self._learning, addresses_in)
        _watching.append(self)
        self._patches.callback(_watching.remove, self)

    def stop(self) -> None:
        self._patches.close()

    def _patch(self, owner: Any, name: str, wrap: Callable[..., Any], detail: Any) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(wrap(original, detail))

        def restore() -> None:
            # If the test has patched over our wrapper, leave its patch for it to remove.
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self._patches.callback(restore)

    def _learning(
        self, look_up: Callable[..., Any], addresses_in: Callable[[Any], Iterable[str]]
    ) -> Callable[..., Any]:
        """Wrap a look-up so that it remembers the addresses of an allowed name.

        A connection names only an address.
        """

        def learn(host: Any, *args: Any, **kwargs: Any) -> Any:
            found = look_up(host, *args, **kwargs)
            if _normal(host) in self._allowed:
                self._allowed.update(map(_normal, addresses_in(found)))
            return found

        return learn

    def check(self, host: str, attempt: str) -> None:
        if host in self._allowed or _is_loopback(host):
            return
        if attempt not in self.attempts:
            self.attempts.append(attempt)
        if self.block:
            raise refusal(attempt)


def refusal(attempt: str) -> PermissionError:
    return PermissionError(
        f"block_network refused {attempt} while replaying: "
        "record the call, or add its host to allow_hosts"
    )


@functools.cache
def _add_audit_hook() -> None:
    """Add the hook only once, since it cannot be removed.

    Unlike our patches, it also sees functions that were imported by name.
    """
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _watching:
        return
    if event in _SENDS:
        _check_address(*args)
    elif event in _LOOK_UPS:
        if _address(_normal(args[0])) is None:  # An address needs no name server.
            _check_look_up(args[0])
    elif event == "socket.gethostbyaddr":
        # A local server looks up the machine's own name as it starts.
        if args[0] != socket.gethostname():
            _check_look_up(args[0])
    elif event == "socket.getnameinfo":
        _check_look_up(args[0][0])


def _checking_first(method: Callable[..., Any], position: slice) -> Callable[..., Any]:
    """Check the address before the call, since a socket looks a name up before its audit event."""

    def checked(sock: socket.socket, *args: Any) -> Any:
        for address in args[position]:
            _check_address(sock, address)
        return method(sock, *args)

    return checked


def _check_address(sock: socket.socket, address: Any) -> None:
    is_internet = sock.family in (socket.AF_INET, socket.AF_INET6)
    if not (is_internet and isinstance(address, tuple) and len(address) > 1):
        return
    host = _normal(address[0])
    shown = f"[{host}]" if ":" in host else host
    for guard in _watching[-1:]:
        guard.check(host, f"a connection to {shown}:{address[1]}")


def _check_look_up(name: Any) -> None:
    host = _normal(name)
    for guard in _watching[-1:]:
        guard.check(host, f"a look-up of {host}")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _normal(host: Any) -> str:
    """One spelling for each name or address."""
    name = host.decode("latin-1") if isinstance(host, bytes | bytearray) else str(host or "")
    if not name.isascii():
        with contextlib.suppress(UnicodeError):
            name = name.encode("idna").decode()
    return str(_address(name) or name.lower().removesuffix("."))


def _is_loopback(host: str) -> bool:
    if (address := _address(host)) is not None:
        return address.is_loopback or address.is_unspecified
    return host in ("", "localhost") or host.endswith(".localhost")


def _allowed_host(given: object) -> str:
    host = _normal(given) if isinstance(given, str) else ""
    if not host or (_address(host) is None and any(char in host for char in ":/*, ")):
        raise ValueError(
            "allow_hosts takes names and addresses such as 'db.example.com' or '10.0.0.5', "
            f"with no scheme, port or wildcard, not {given!r}"
        )
    return host
