"""Turns keyword options and the environment into the arguments of `nats.connect`."""

from __future__ import annotations

import inspect
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nats.aio.client import Client, RawCredentials

from pyobserver import HubError
from pyobserver.integrations.nats.servers import Server

_LOGIN_VARIABLES = {
    "NATS_USER": "user",
    "NATS_PASSWORD": "password",
    "NATS_TOKEN": "token",
    "NATS_CREDS": "user_credentials",
    "NATS_NKEY": "nkeys_seed",
}
_LOGIN_OPTIONS = {*_LOGIN_VARIABLES.values(), "nkeys_seed_str", "user_jwt_cb"}
_DEFAULTS = {"name": "pyobserver", "ping_interval": 10, "connect_timeout": 5}
# We reconnect ourselves, since each request and consumer must start afresh on a new connection.
_FIXED = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
_CREDENTIALS = re.compile(
    r"BEGIN NATS USER JWT-*\s+([\w.-]+)\s.*BEGIN USER NKEY SEED-*\s+(\w+)", re.DOTALL
)


def connect_options(servers: list[Server], given: Mapping[str, Any]) -> dict[str, Any]:
    """The environment supplies a login, or TLS files, only where the caller gave none."""
    accepted = inspect.signature(Client.connect).parameters.keys() - {"self", "servers"}
    for option in given:
        if option not in accepted:
            raise TypeError(f"{option!r} is no option of ours or of nats.connect")
        if option in (*_FIXED, "error_cb", "closed_cb"):
            raise TypeError(f"{option!r} cannot be set: pyobserver does the reconnecting")
    options: dict[str, Any] = {**_DEFAULTS, **given, **_FIXED}
    if not _LOGIN_OPTIONS & given.keys() and not any(server.login for server in servers):
        for variable, option in _LOGIN_VARIABLES.items():
            if value := os.environ.get(variable):
                options[option] = value
    if "tls" not in given and (context := _tls_from_environment()):
        options["tls"] = context
    return options


def with_login(options: Mapping[str, Any], from_url: Mapping[str, str]) -> dict[str, Any]:
    """The options for one attempt to connect. A password or token among them outranks the URL's.

    Files are read anew each time, so renewed credentials take effect. They are checked here, since
    nats-py reads for ever in a credentials file that has no JWT.
    """
    merged = dict(options)
    if not (merged.get("token") or (merged.get("user") and merged.get("password"))):
        merged |= from_url
    credentials = merged.get("user_credentials")
    if isinstance(credentials, RawCredentials):
        merged["user_credentials"] = _tidied(str(credentials), "user_credentials")
    elif isinstance(credentials, str | Path):
        merged["user_credentials"] = _tidied(_read(credentials), str(credentials))
    if path := merged.pop("nkeys_seed", None):
        merged["nkeys_seed_str"] = _seed_in(_read(path), str(path))
    return merged


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8", "replace")
    except OSError as error:
        # The path is left out, as people do put the secret itself in its place.
        raise HubError(f"cannot read the file of NATS credentials: {error.strerror}") from None


def _tidied(text: str, origin: str) -> RawCredentials:
    """Credentials laid out exactly as nats-py needs them, whatever their line ends were."""
    if not (match := _CREDENTIALS.search(text)):
        raise HubError(f"{origin} is no NATS credentials file: it needs a user JWT and a seed")
    seed = _seed_in(match[2], origin)
    return RawCredentials(f"BEGIN NATS USER JWT\n{match[1]}\nBEGIN USER NKEY SEED\n{seed}\n")


def _seed_in(text: str, origin: str) -> str:
    if not (match := _SEED.search(text)):
        raise HubError(f"{origin} holds no NKey seed of a user")
    return match[0]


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
