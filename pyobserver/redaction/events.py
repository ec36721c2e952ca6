"""Redacted copies of events. Texts that come in pieces are left to csrc/python/py_redaction.c."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pyobserver import _core
from pyobserver._log import Throttle
from pyobserver.events.contexts import GateDecisionContext, LoopEvent, Unknown, UserEventContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.kinds import Verdict
from pyobserver.events.table import KIND_OF_TYPE
from pyobserver.events.values import (
    PartialResult,
    Progress,
    Structured,
    SubAgent,
    ToolCall,
    forgive_value,
)
from pyobserver.redaction.cleaning import IDS, WITHHELD
from pyobserver.redaction.objects import clean_object
from pyobserver.redaction.redactor import Redactor
from pyobserver.redaction.unended import report_unended_at_exit

# Observers match on these classes, so they keep their type and only their fields are redacted.
_WRAPPERS = (ToolCall, Progress, PartialResult, Structured, SubAgent)
_HOLD_WRAPPERS = ("event", "tool_calls")
_PAYLOADS = frozenset({"input", "output", "data", "metadata"})
_PLAIN_DIGEST = re.compile("[0-9a-f]{64}")


def _stand_ins(fields: Any) -> dict[str, Any]:
    special = {"event": Progress(WITHHELD), "envelope": {"data": WITHHELD}}
    return {
        one.name: () if str(one.type).startswith("Sequence") else special.get(one.name, WITHHELD)
        for one in fields
        if one.name not in (*IDS, "kind", "verdict")
        and not str(one.type).startswith(("int", "float", "bool"))
    }


# For each type of context, the value that replaces each field if redaction fails.
STAND_INS = {cls: _stand_ins(row.fields) for cls, row in KIND_OF_TYPE.items()}


class Partial(NamedTuple):
    """A partial result, taken apart. csrc/python/py_open_texts.h reads it by position."""

    source: str  # This tells the outputs of one run apart.
    call_id: str  # The call whose result ends this output.
    content: str
    is_last: bool
    rebuild: Callable[[str, bool], UserEventContext]  # This takes a content and `is_partial`.


class _Keyed(str):
    """A digest that was already made with the redactor's key, and must not be keyed again."""


class EventRedaction:
    """Redacts events. It keeps no state about them, so an interrupted call can be repeated."""

    def __init__(self, redactor: Redactor) -> None:
        self.redactor = redactor
        self._throttle = Throttle()
        report_unended_at_exit()

    def clean(self, event: LoopEvent) -> LoopEvent | Partial | None:
        """A redacted copy, or None if that fails.

        Payloads become JSON values, so that no object can hide a secret from the redactor.
        """
        try:
            copy = self._copy(event)
            return (type(event) is UserEventContext and _take_apart(event, copy)) or copy
        except BaseException as error:
            self._report(error, type(event).__name__)
            return None

    def decision(self, decision: GateDecisionContext) -> GateDecisionContext:
        """The redacted decision, for those who get it from a gate and not from the host."""
        clean = self.clean(decision)
        if isinstance(clean, GateDecisionContext):
            return clean
        return dataclasses.replace(decision, **STAND_INS[GateDecisionContext])

    def field(self, name: str, value: Any) -> Any:
        """What an observer would get of `value` in an event's field of this name."""
        try:
            return self._field(name, value)
        except BaseException as error:
            self._report(error, name)
            return WITHHELD

    def _report(self, error: BaseException, subject: str) -> None:
        forgive_value(error)
        # The error's message may quote the secret, so only its type is logged.
        names = type(error).__name__, subject
        self._throttle.error(names, "redaction raised %s, so the text of %s is withheld", *names)

    def digest(self, data: bytes) -> str:
        """An `args_digest` that cannot be checked against a guess without the key."""
        return _Keyed(self.redactor._digest(data))

    def _copy(self, event: Any) -> Any:
        if type(event) is Unknown:
            envelope = to_json_value(event.envelope)
            clean = self.redactor if isinstance(envelope, dict) else self.redactor.value
            return event.__replace__(envelope=clean(envelope))
        fields = _core.data_of(event).items()
        return event.__replace__(**{name: self._field(name, value) for name, value in fields})

    def _field(self, name: str, value: Any) -> Any:
        kind = type(value)
        if value is None or kind is Verdict or (name in IDS and issubclass(kind, str)):
            return value
        if kind in (int, float, bool) and name not in _PAYLOADS:
            return value
        if name == "args_digest" and issubclass(kind, str) and _PLAIN_DIGEST.fullmatch(value):
            # A plain digest, as from a file or a gate on another host, would let anyone guess a
            # short secret.
            return str(value) if kind is _Keyed else self.redactor._digest(value.encode())
        if name in _HOLD_WRAPPERS:
            if kind is tuple:
                return tuple(self._field(name, one) for one in value)
            for wrapper in _WRAPPERS:
                if issubclass(kind, wrapper):
                    names = wrapper.__match_args__
                    return wrapper(*(self._field(one, getattr(value, one)) for one in names))
        cleaner = self.redactor._cleaner
        return clean_object(cleaner, value, cleaner.hides_own(name))


def _take_apart(event: UserEventContext, copy: UserEventContext) -> Partial | None:
    agents, inner = [event.agent_id], event.event
    while issubclass(type(inner), SubAgent):
        assert isinstance(inner, SubAgent)
        agents.append(inner.agent_id)
        inner = inner.event
    if not (isinstance(inner, PartialResult) and isinstance(inner.content, str)):
        return None
    source = repr((event.call_id, agents, inner.tool_call_id))
    call_id = str(event.call_id or inner.tool_call_id)
    return Partial(source, call_id, inner.content, not inner.is_partial, partial(_rebuild, copy))


def _rebuild(event: UserEventContext, content: str, is_partial: bool) -> UserEventContext:
    def filled(inner: Any) -> Any:
        if isinstance(inner, SubAgent):
            return SubAgent(inner.agent_id, filled(inner.event))
        return PartialResult(inner.tool_call_id, content, is_partial)

    return dataclasses.replace(event, event=filled(event.event))
