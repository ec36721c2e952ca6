"""A tool call while its pieces arrive."""

from __future__ import annotations

import re
from typing import Any

from pyobserver.events.contexts import new_id
from pyobserver.events.convert import to_json_value
from pyobserver.events.jsontext import loads
from pyobserver.events.values import ToolCall
from pyobserver.streams.shapes import joined, string

_STRUCTURE = re.compile(r'[\\"{}\[\]]')


def qualified(namespace: object, name: object) -> str:
    """A tool's name after that of its namespace or toolset, as in `berths.lookup`."""
    group, tool = string(namespace), string(name)
    # OpenAI gives a tool that was loaded on demand its own name as a namespace.
    return f"{group}.{tool}" if tool and group not in ("", tool) else tool


class PendingCall:
    """Its input comes as `pieces` of JSON text, or whole as `value`. The pieces win."""

    def __init__(self, call_id: str = "", name: str = "") -> None:
        self.call_id = call_id
        self.name = name
        self.value: Any = None
        self.is_free_text = False
        self.is_for_client = True  # False if the server runs it, or has withdrawn it.
        self.clear()

    def clear(self) -> None:
        self.pieces: list[str] = []
        self._scanned = self._depth = 0
        self._escaped_at = -1
        self._opened = self._in_string = False

    def add(self, arguments: object) -> None:
        if isinstance(arguments, str):
            if arguments:
                self.pieces.append(arguments)
        elif arguments is not None:
            # A copy, since the caller of an SDK may change the object that it was given.
            self.value = to_json_value(arguments)

    def replace(self, arguments: object) -> None:
        if arguments:
            self.clear()
            self.add(arguments)

    def is_whole(self) -> bool:
        """Whether the brackets have closed. Each piece is scanned once, however often one asks."""
        for piece in self.pieces[self._scanned :]:
            self._scan(piece)
        self._scanned = len(self.pieces)
        return self._opened and self._depth <= 0 if self.pieces else self.value is not None

    def _scan(self, piece: str) -> None:
        for match in _STRUCTURE.finditer(piece):
            char = match[0]
            if match.start() == self._escaped_at:
                continue
            if char == "\\":
                self._escaped_at = match.end()
            elif char == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._opened = True
                self._depth += 1 if char in "{[" else -1
        self._escaped_at -= len(piece)

    def finish(self) -> ToolCall:
        return ToolCall(self.call_id or f"call_{new_id()}", self.name, self.input())

    def input(self) -> Any:
        text = joined(self.pieces)
        if self.is_free_text:
            return text
        try:
            value = loads(text) if text.strip() else self.value
        except ValueError:
            return text
        return {} if value is None else value
