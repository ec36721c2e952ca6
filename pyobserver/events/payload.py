"""A context as the `data` of a row, and back."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from pyobserver import _core
from pyobserver.events.contexts import LoopEvent
from pyobserver.events.convert import to_json_value
from pyobserver.events.kinds import Verdict
from pyobserver.events.table import KIND_OF_TYPE, KINDS, UNKNOWN
from pyobserver.events.values import (
    PartialResult,
    Progress,
    Structured,
    SubAgent,
    ToolCall,
    forgive_value,
)

Event = TypeVar("Event", bound=LoopEvent)

USER_EVENT_TYPES: dict[str, type[Any]] = {
    "progress": Progress,
    "partial_result": PartialResult,
    "structured": Structured,
    "sub_agent": SubAgent,
}
_USER_EVENT_TAGS = {cls: tag for tag, cls in USER_EVENT_TYPES.items()}
_VERDICTS = {verdict.value: verdict for verdict in Verdict}
_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None), Verdict})
_ACCEPTED = {
    kind: frozenset(one.name for one in row.data_fields)
    for kind, row in KINDS.items()
    if kind != UNKNOWN
}
_HAS_TURN = {kind for kind, row in KINDS.items() if row.has_turn}


_core.describe_payloads(
    ToolCall,
    Verdict,
    _USER_EVENT_TAGS,
    {
        cls: {one.name: one.default for one in row.sparse}
        for cls, row in KIND_OF_TYPE.items()
        if row.sparse
    },
)
payload_of = _core.payload_of


def _fields_of(value: Any) -> Any:
    return {name: getattr(value, name) for name in value.__match_args__}


def is_known(kind: str) -> bool:
    return kind in _ACCEPTED


def event_from(kind: str, turn: int | None, run_id: str, data: Mapping[str, Any]) -> LoopEvent:
    """The context of a kind that `is_known`. Raises ValueError if `data` cannot be one."""
    accepted = _ACCEPTED[kind]
    fields = dict(data)
    if not fields.keys() <= accepted:
        fields = {name: value for name, value in data.items() if name in accepted}
    if kind in _HAS_TURN:
        fields["turn"] = turn
    try:
        if kind == "response":
            fields["tool_calls"] = map(_tool_call_from, fields.get("tool_calls") or ())
        elif kind == "text.delta" and isinstance(logprobs := fields.get("logprobs"), list):
            # JSON has no infinity and no NaN, so a row spells them as strings.
            fields["logprobs"] = [float(one) if type(one) is str else one for one in logprobs]
        elif kind == "user.event" and "event" in fields:
            fields["event"] = _user_event_from(fields["event"])
        elif kind == "gate.decision" and isinstance(verdict := fields.get("verdict"), str):
            fields["verdict"] = _VERDICTS.get(verdict, verdict)
        return cast(LoopEvent, KINDS[kind].context(**fields, run_id=run_id))
    except (TypeError, OverflowError, RecursionError) as error:
        required = (one.name for one in KINDS[kind].data_fields if not one.kw_only)
        missing = [name for name in required if name not in fields]
        cause = f"its data has no {missing[0]!r}" if missing else error
        raise ValueError(f"not a {kind} event: {cause}") from None


def _tool_call_from(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return ToolCall(data.get("call_id", ""), data.get("name", ""), data.get("input"))


def _user_event_from(data: Any) -> Any:
    if not isinstance(data, dict) or not isinstance(tag := data.get("type"), str):
        return data
    if (cls := USER_EVENT_TYPES.get(tag)) is None:
        # A newer version wrote this type. As `Structured`, a renderer can still pick it by name.
        return Structured(tag, {name: value for name, value in data.items() if name != "type"})
    if cls is SubAgent:
        return SubAgent(data.get("agent_id", ""), _user_event_from(data.get("event")))
    return cls(*map(data.get, cls.__match_args__))


def snapshot(event: Event) -> Event:
    """An equal event that shares nothing mutable with the emitter. Never raises."""
    data = _core.data_of(event)
    copies = {name: copy_of(item) for name, item in data.items() if type(item) not in _IMMUTABLE}
    return dataclasses.replace(event, **copies) if copies else event


_core.install_snapshot(snapshot)


def copy_of(value: Any) -> Any:
    """A deep copy, or the JSON value of what cannot be copied. Never raises."""
    try:
        return _copy_json(value) if _core.is_plain_json(value) else copy.deepcopy(value)
    except BaseException as error:
        forgive_value(error)
        return _copy_parts(value)


def _copy_json(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_json(item) for key, item in list(value.items())}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy_json, value))
    return value


def _copy_parts(value: Any) -> Any:
    """Copy a value that `deepcopy` refused, part by part.

    Our own classes, such as `ToolCall`, keep their type, since observers match on it.
    """
    # `isinstance` would ask a lazy proxy for its class, which runs its code.
    if issubclass(type(value), (ToolCall, *_USER_EVENT_TAGS)):
        return type(value)(*map(copy_of, _fields_of(value).values()))
    if type(value) is tuple and all(issubclass(type(item), ToolCall) for item in value):
        return tuple(map(copy_of, value))
    return to_json_value(value)
