"""Masks the credentials among the settings and tools of a model call."""

from __future__ import annotations

import re
from typing import Any

from pyobserver.redaction.cleaning import REDACTED
from pyobserver.redaction.names import is_secret_setting
from pyobserver.redaction.secrets import clean_text

# Under these keys a credential can have any name, so the whole value is masked.
_HOLDS_SECRETS = re.compile(r"(headers?|cookies|secrets|keys|[_a-z]query|\benv)$", re.IGNORECASE)
# The address of a hosted MCP server often has its key in the path, under no name at all.
_URL = re.compile(r"(?P<scheme>\w+://)(?:[^/?#\s]*@)?(?P<host>[^/?#\s]*)")
_PUBLIC_NAMES = frozenset({"prompt_cache_key", "description"})


def without_credentials(value: Any) -> Any:
    """A model call's settings or tools, as a JSON value, with headers and credentials masked."""
    if isinstance(value, str):
        return _host_only(url) if (url := _URL.match(value)) else clean_text(value)
    if isinstance(value, list):
        return list(map(without_credentials, value))
    # A schema may well describe a field named "password".
    if not isinstance(value, dict) or _is_schema(value):
        return value
    return {name: _masked(name, item) for name, item in value.items()}


def _host_only(url: re.Match[str]) -> str:
    origin = url["scheme"] + url["host"]
    return url.string if url.string.rstrip("/") == origin else f"{origin}/{REDACTED}"


def _is_schema(value: dict[str, Any]) -> bool:
    properties = value.get("properties")
    return (
        "$schema" in value
        or "$defs" in value
        or (
            isinstance(properties, dict)
            and all(isinstance(one, dict) for one in properties.values())
        )
    )


def _masked(name: str, item: Any) -> Any:
    if name in _PUBLIC_NAMES or not item or isinstance(item, int | float):
        return item
    is_hidden = is_secret_setting(name) or _HOLDS_SECRETS.search(name)
    return REDACTED if is_hidden else without_credentials(item)
