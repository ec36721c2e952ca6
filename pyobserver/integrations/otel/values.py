"""Makes an event's values fit for OTLP, where one that cannot be encoded spoils a whole batch."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import Span, StatusCode

from pyobserver import ToolCall, to_json_value
from pyobserver.integrations.otel import names
from pyobserver.runs import as_amount

NAME_CHARS = 256
CONTENT_CHARS = 32_768
_MESSAGE_CHARS = 1024
_MAX_TOOL_CALLS = 128
# In nanoseconds, a longer time would not fit the 64 bits of a span's.
_LONGEST_MS = 1e12
_SURROGATE = re.compile("[\ud800-\udfff]")
_TYPE_NAME = re.compile(r"([A-Za-z_][\w.]{0,63}):", re.ASCII)
# A tool's output may be private, so its first word is exported only if it clearly names a type.
_CLEAR_TYPE_NAME = re.compile(r"(\w{0,55}(?:Error|Exception)|Cancelled|Unfinished):", re.ASCII)

Attributes = dict[str, str | bool | int | float | list[str]]


def text(value: object, limit: int = NAME_CHARS) -> str:
    whole = str(value)
    cut = whole if len(whole) <= limit else f"{whole[:limit]}… [{len(whole) - limit} more]"
    return cut if cut.isascii() else _SURROGATE.sub("\ufffd", cut)


def count(value: object) -> int | None:
    return value if type(value) is int and as_amount(value) is not None else None


def nanoseconds(milliseconds: object) -> int | None:
    known = as_amount(milliseconds)
    return round(known * 1e6) if known is not None and known < _LONGEST_MS else None


def attributes(values: Mapping[str, object]) -> Attributes:
    """Drops None and empty values. Anything but a number or a bool becomes a short text."""
    return {
        key: value if _is_scalar(value) else text(value)  # type: ignore[misc]
        for key, value in values.items()
        if value is not None and value != ""
    }


def _is_scalar(value: object) -> bool:
    return type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)


def content(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return text(value if isinstance(value, str) else _json(to_json_value(value)), CONTENT_CHARS)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def input_messages(query: str) -> str:
    return _json([{"role": "user", "parts": [{"type": "text", "content": content(query)}]}])


def output_messages(reply: str, thinking: str, calls: Any, finish_reason: str) -> str:
    texts = ("reasoning", thinking), ("text", reply)
    parts: list[dict[str, Any]] = [{"type": kind, "content": content(s)} for kind, s in texts if s]
    calls = [call for call in calls if isinstance(call, ToolCall)][:_MAX_TOOL_CALLS]
    for call in calls:
        whole = _json(to_json_value(call.input))
        cut = text(whole, CONTENT_CHARS // len(calls))
        arguments = json.loads(cut) if len(whole) <= CONTENT_CHARS // len(calls) else cut
        identity = {"id": text(call.call_id), "name": text(call.name)}
        parts.append({"type": "tool_call", **identity, "arguments": arguments})
    return _json([{"role": "assistant", "parts": parts, "finish_reason": text(finish_reason)}])


class Failure(NamedTuple):
    """Why a span ends as an error."""

    type: str
    message: str

    @staticmethod
    def of(error: object) -> Failure:
        """From an `error` field: "TypeName: message"."""
        match = _TYPE_NAME.match(message := text(error or "", _MESSAGE_CHARS))
        return Failure(match[1] if match else names.OTHER, message)

    @staticmethod
    def of_tool(output: object, with_content: bool) -> Failure:
        message = text(output, _MESSAGE_CHARS) if isinstance(output, str) else ""
        match = _CLEAR_TYPE_NAME.match(message)
        return Failure(match[1] if match else names.OTHER, message if with_content else "")


def end_span(span: Span, time_ns: int, failure: Failure | None) -> None:
    if failure is not None:
        span.set_attribute(names.ERROR_TYPE, failure.type)
        span.set_status(StatusCode.ERROR, failure.message or None)
    span.end(time_ns)
