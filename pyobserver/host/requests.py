"""The one rule by which a request leaves out what its run's previous request has said."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from pyobserver import _core
from pyobserver._signals import let_handlers_pass
from pyobserver.events.contexts import RequestContext
from pyobserver.events.convert import to_json_value
from pyobserver.events.jsontext import dumps
from pyobserver.redaction.credentials import without_credentials

# What Responses, Completions and Gemini call the messages, and the system prompt.
_MESSAGE_NAMES = ("messages", "input", "prompt", "contents")
_SYSTEM_NAMES = ("system", "instructions", "system_instruction")
# The types by which SDKs mark an argument as not given, and that of None.
_NOT_GIVEN = ("NoneType", "NotGiven", "Omit")


class Requests:
    """Remembers a run's previous request.

    It keeps hashes, since a loop may change its messages in place.
    """

    def __init__(self) -> None:
        # This is held while emitting, so that readers see the requests in the order in which they
        # were compared.
        self._lock = _core.Lock()
        self._messages: list[int] = []
        self._system: int | None = None
        self._tools: int | None = None

    def report(
        self, emit: Callable[[RequestContext], None], turn: int, arguments: Mapping[str, Any]
    ) -> None:
        try:
            model, system, messages, tools, params = _parts(arguments)
        except Exception as error:
            let_handlers_pass(error)
            # An argument raised when it was inspected, and that must not reach the run.
            model, system, messages, tools, params = _parts(to_json_value(arguments))
        hashes, system_hash, tools_hash = list(map(_hash, messages)), _hash(system), _hash(tools)

        def emit_what_is_new() -> None:
            pairs = enumerate(zip(hashes, self._messages, strict=False))
            shorter = min(len(hashes), len(self._messages))
            kept = next((at for at, (new, old) in pairs if new != old), shorter)
            request = RequestContext(
                turn,
                model=model,
                system=None if system_hash == self._system else to_json_value(system),
                messages=to_json_value(messages[kept:]),
                tools=None if tools_hash == self._tools else _public(tools),
                params=_public(params) or None,
                kept=kept,
            )
            try:
                self._messages, self._system, self._tools = hashes, system_hash, tools_hash
                emit(request)
            except BaseException:
                # Readers may have missed this request, so the next one leaves nothing out.
                self._messages, self._system, self._tools = [], None, None
                raise

        self._lock.call(emit_what_is_new)


def _parts(arguments: Mapping[str, Any]) -> tuple[str, Any, list[Any], list[Any], dict[str, Any]]:
    """The model, system prompt, messages, tools and other settings."""
    params = _given(arguments)
    # Gemini has the system prompt, the tools and the settings inside one argument.
    if "contents" in params and isinstance(config := to_json_value(params.get("config")), dict):
        params = _given(params | {"config": None} | config)
    model, tools = str(params.pop("model", "")), _listed(params.pop("tools", ()))
    system = _take(params, _SYSTEM_NAMES, "")
    given = _take(params, _MESSAGE_NAMES, ())
    messages = _listed({"role": "user", "content": given} if isinstance(given, str) else given)
    return model, system, messages, tools, params


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in arguments.items() if type(one).__name__ not in _NOT_GIVEN}


def _take(params: dict[str, Any], names: tuple[str, ...], default: object) -> Any:
    for name in names:
        # In Responses, `prompt` is an object that names a stored template.
        if name in params and not (name == "prompt" and isinstance(params[name], Mapping)):
            return params.pop(name)
    return default


def _listed(value: object) -> list[Any]:
    """`value` as a list.

    An iterator stays unread, as one item, since the SDK has yet to read it.
    """
    return list(value) if isinstance(value, list | tuple | deque) else [value]


def _hash(value: object) -> int:
    return hash(dumps(value))


def _public(value: object) -> Any:
    return without_credentials(to_json_value(value))
