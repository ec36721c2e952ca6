"""Turns a URL, keyword options and the environment into the arguments of `nats.connect`."""

from __future__ import annotations

import inspect
import os
import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from nats.aio.client import Client

from pyobserver import HubError

_LOGIN_VARIABLES = {
    "NATS_USER": "user",
    "NATS_PASSWORD": "password",
    "NATS_TOKEN": "token",
    "NATS_CREDS": "user_credentials",
    "NATS_NKEY": "nkeys_seed",
}
_LOGIN_OPTIONS = {*_LOGIN_VARIABLES.values(), "nkeys_seed_str", "user_jwt_cb"}
_DEFAULTS = {"name": "pyobserver", "ping_interval": 10, "connect_timeout": 5}
# Link reconnects by itself, since a request or a consumer must then start afresh.
_FIXED = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}


def servers_of(url: str) -> list[str]:
    """The URLs of a comma-separated list. An error never quotes one, as it may hold a password."""
    if not isinstance(url, str):
        raise TypeError(f"url must be a str like 'nats://host:4222', not {type(url).__name__}")
    servers = []
    for one in _split(url.strip()):
        try:
            parts = urlsplit(one if "://" in one else f"nats://{one}")
            is_valid = parts.scheme in ("nats", "tls", "ws", "wss") and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not parts.hostname:
            raise ValueError("a NATS server's URL looks like nats://host:4222 or tls://host:4222")
        if parts.path.strip("/") and parts.scheme in ("nats", "tls"):
            raise ValueError("a NATS server's URL has no path: give the hub's name apart from it")
        servers.append(parts.geturl())
    return servers


def _split(url: str) -> list[str]:
    # A password may hold a comma.
    return re.split(r"\s*,\s*(?=\w+://|[^@]*$)", url)


def without_credentials(servers: list[str]) -> str:
    return ",".join(re.sub("://.*@", "://", server).rstrip("/") for server in servers)


def connect_options(servers: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    """The environment supplies a login, or TLS files, only where the caller gave none."""
    accepted = inspect.signature(Client.connect).parameters.keys() - {"self", "servers"}
    for option in given:
        if option not in accepted:
            raise TypeError(f"{option!r} is no option of ours or of nats.connect")
        if option in (*_FIXED, "error_cb", "closed_cb"):
            raise TypeError(f"{option!r} cannot be set: pyobserver does the reconnecting")
    options: dict[str, Any] = {**_DEFAULTS, **given, **_FIXED, "servers": servers}
    if not _LOGIN_OPTIONS & given.keys() and not any("@" in server for server in servers):
        for variable, option in _LOGIN_VARIABLES.items():
            if value := os.environ.get(variable):
                options[option] = value
    if "tls" not in given and (context := _tls_from_environment()):
        options["tls"] = context
    return options


def _tls_from_environment() -> ssl.SSLContext | None:
    files = {name: os.environ.get(name) or None for name in ("NATS_CA", "NATS_CERT", "NATS_KEY")}
    if not any(files.values()):
        return None
    try:
        context = ssl.create_default_context(cafile=files["NATS_CA"])
        if files["NATS_CERT"]:
            context.load_cert_chain(files["NATS_CERT"], files["NATS_KEY"])
    except OSError as error:
        named = ", ".join(f"{name}={path}" for name, path in files.items() if path)
        raise HubError(f"cannot load the TLS files {named}: {error}") from None
    return context
