"""Sort the pieces of tool calls in Chat Completions into their calls."""

from __future__ import annotations

from pyobserver.streams.calls import PendingCall
from pyobserver.streams.shapes import Fields, count, fields, string


class CallRouter:
    """Finds the call that a piece belongs to, though servers omit, repeat or reuse index and id."""

    def __init__(self, calls: list[PendingCall]) -> None:
        self._calls = calls
        self._by_index: dict[int | None, PendingCall] = {}
        self._by_id: dict[str, PendingCall] = {}
        self._first_index: dict[PendingCall, int | None] = {}
        self._maybe_open: list[PendingCall] = []
        self._announced_again: PendingCall | None = None

    def call_at(self, index: int) -> PendingCall | None:
        """The call that a piece carries on if it has only this index and starts no new object."""
        return self._by_index.get(index)

    def take(self, piece: Fields) -> None:
        kind, function = piece.get("type"), fields(piece.get("function"))
        custom = fields(piece.get("custom"))
        # Some gateways write both fields, and leave empty the one that does not apply.
        is_function = kind == "function" or function.get("name") or function.get("arguments")
        if kind != "custom" and (is_function or not any(custom.values())):
            custom = {}
        function = custom or function
        index, call_id = count(piece.get("index")), string(piece.get("id"))
        name = string(function.get("name"))
        arguments = function.get("input" if custom else "arguments")
        if not (call_id or name or arguments):
            return
        if call_id:
            call = self._find_by_id(index, call_id, name, arguments)
        else:
            call = self._find_by_index(index, name, arguments)
        call = call or self._start(index, name)
        self._by_index[index] = call
        if call_id:
            call.call_id = call.call_id or call_id
            self._by_id[call_id] = call
        if name != call.name:
            call.name = name if name.startswith(call.name) else call.name + name
        call.is_free_text |= bool(custom)
        # Z.ai lists its own searches under other types, and LiteLLM lists Anthropic's by their ids.
        is_other_type = kind and kind not in ("function", "custom") and not call.name
        if is_other_type or call_id.startswith("srvtoolu_"):
            call.is_for_client = False
        if _starts_over(call, arguments):
            if arguments == "{}":
                return
            earlier = call.input()
            if earlier and not _is_same(earlier, arguments):
                # It is no placeholder or repeat, so it is a second call with the same labels.
                call = self._by_index[index] = self._start(index, call.name)
                call.call_id = call_id
            call.clear()
        call.add(arguments)

    def _start(self, index: int | None, name: str) -> PendingCall:
        call = PendingCall("", name)
        self._calls.append(call)
        self._first_index[call] = index
        self._maybe_open.append(call)
        return call

    def _find_by_id(
        self, index: int | None, call_id: str, name: str, arguments: object
    ) -> PendingCall | None:
        current = self._by_index.get(index)
        if current and current.call_id == call_id:
            is_another = name and name != current.name and current.is_whole()
            return None if is_another else current
        if known := self._by_id.get(call_id):
            return known if not name or self._first_index[known] == index else None
        if current is None:
            return None
        if not current.call_id and name in ("", current.name) and not current.is_whole():
            return current
        if name:
            return None if current.name or current.call_id else current
        # A new id starts a new call, except from a server that makes one up for every piece.
        continues = current.name and arguments and not current.is_whole()
        return current if continues else None

    def _find_by_index(self, index: int | None, name: str, arguments: object) -> PendingCall | None:
        current = self._by_index.get(index)
        if current is None:
            return None if name else self._latest_open()
        if name and current.name and name != current.name:
            is_rest_of_name = current.call_id and not current.pieces and current.value is None
            return current if is_rest_of_name else None
        if _starts_over(current, arguments):
            if name or self._announced_again is current:
                return self._start(index, current.name)
        elif name and current.is_whole():
            self._announced_again = current
        return current

    def _latest_open(self) -> PendingCall | None:
        while self._maybe_open and self._maybe_open[-1].is_whole():
            self._maybe_open.pop()
        return self._maybe_open[-1] if self._maybe_open else None

    def in_order(self) -> list[PendingCall]:
        calls = self._calls
        if len(set(self._first_index.values()) - {None}) == len(calls):
            return sorted(calls, key=lambda call: self._first_index[call] or 0)
        return calls


def _is_same(earlier: object, arguments: object) -> bool:
    again = PendingCall()
    again.add(arguments)
    return bool(again.input() == earlier)


def _starts_over(call: PendingCall, arguments: object) -> bool:
    """Whether a second object follows arguments that were already whole."""
    is_object = arguments.startswith("{") if isinstance(arguments, str) else bool(arguments)
    return is_object and not call.is_free_text and call.is_whole()
