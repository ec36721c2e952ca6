"""OpenAI's Chat Completions, and the dialects of the many servers that imitate it."""

from __future__ import annotations

from pyobserver.streams.calls import PendingCall
from pyobserver.streams.fold import Emit, Fold, Usage, openai_usage
from pyobserver.streams.shapes import Fields, count, error_message, fields, items, string

# Finish reasons by which a server says that it gave up.
_FAILURES = frozenset({"error", "network_error", "insufficient_system_resource"})


class ChatFold(Fold):
    format = "openai-chat"

    def __init__(self, emit_text: Emit, emit_thinking: Emit) -> None:
        super().__init__(emit_text, emit_thinking)
        self._usage: Fields = {}
        self._has_plain_reasoning = False
        self._router = _CallRouter(self)

    @staticmethod
    def recognizes(event: Fields) -> bool:
        if event.get("type") == "chunk":
            event = fields(event.get("chunk"))
        return isinstance(event.get("choices"), list) or string(event.get("object")).startswith(
            "chat.completion"
        )

    def take(self, event: Fields) -> None:
        if "chunk" in event:  # as the SDK's helper wraps it
            event = fields(event["chunk"])
        if model := event.get("model"):
            self.model = string(model)
        for choice in items(event.get("choices")):
            choice = fields(choice)
            if not choice.get("index"):
                self._take_choice(choice)
        if usage := event.get("usage"):
            self._take_usage(usage)
        elif "x_groq" in event:
            groq = fields(event["x_groq"])
            self._take_usage(groq.get("usage"))
            if groq.get("error"):
                self.error = error_message(groq["error"])

    def _take_choice(self, choice: Fields) -> None:
        if delta := choice.get("delta"):
            self._take_delta(fields(delta))
        elif message := choice.get("message"):
            # Beside deltas, as Perplexity sends it, the message only repeats them.
            if not (self.text or self.thinking or self.calls):
                self._take_message(fields(message))
        else:
            self.add_text(choice.get("text"))  # the older Completions
        if reason := choice.get("finish_reason"):
            self.stop_reason = string(reason)
            if self.stop_reason in _FAILURES:
                self.error = f"the provider stopped with the finish reason {self.stop_reason!r}"
        if error := choice.get("error"):
            self.error = error_message(error)
        if "usage" in choice:  # Moonshot
            self._take_usage(choice["usage"])

    def _take_message(self, message: Fields) -> None:
        calls = enumerate(items(message.get("tool_calls")))
        self._take_delta({**message, "tool_calls": [{**fields(c), "index": i} for i, c in calls]})

    def _take_delta(self, delta: Fields) -> None:
        get = delta.get
        # Some send the same reasoning under two or three of these names.
        if reasoning := get("reasoning_content") or get("reasoning") or get("reasoning_text"):
            self._has_plain_reasoning = True
            self.add_thinking(reasoning)
        elif "reasoning_details" in delta and not self._has_plain_reasoning:
            for detail in map(fields, items(delta["reasoning_details"])):
                self.add_thinking(detail.get("text") or detail.get("summary"))
        if content := get("content"):
            if isinstance(content, str):
                self.add_text(content)
            else:
                self._take_parts(content)
        if refusal := get("refusal"):
            self.add_text(refusal)
        if calls := get("tool_calls"):
            for call in items(calls) or (calls,):
                self._router.take(fields(call))
        elif function := get("function_call"):
            self._router.take({"function": function})

    def _take_parts(self, parts: object) -> None:
        """Typed content, as Mistral's and Databricks' reasoning models send it."""
        for part in map(fields, items(parts)):
            if part.get("type") in ("thinking", "reasoning"):
                thought = part.get("thinking") or part.get("summary") or part.get("text")
                self.add_thinking(thought)
                for piece in items(thought):
                    self.add_thinking(fields(piece).get("text"))
            else:
                self.add_text(part.get("text") or part.get("refusal"))

    def _take_usage(self, usage: object) -> None:
        sent = fields(usage)
        # Some fill the chunks around the real counts with zeros.
        if not self._usage or sent.get("prompt_tokens") or sent.get("completion_tokens"):
            self._usage = dict(sent)

    def usage(self) -> Usage:
        usage = openai_usage(self._usage)
        return usage if any(usage) or self.stop_reason or self.saw_last_event else Usage()

    def tool_calls(self) -> list[PendingCall]:
        return self._router.in_order()


class _CallRouter:
    """Finds the call that a piece belongs to, though servers omit, repeat or reuse index and id."""

    def __init__(self, fold: Fold) -> None:
        self._fold = fold
        self._by_index: dict[int | None, PendingCall] = {}
        self._by_id: dict[str, PendingCall] = {}
        self._first_index: dict[PendingCall, int | None] = {}
        self._maybe_open: list[PendingCall] = []
        self._announced_again: PendingCall | None = None

    def take(self, piece: Fields) -> None:
        custom = fields(piece.get("custom"))
        function = custom or fields(piece.get("function"))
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
        if _starts_over(call, arguments):
            call.clear()  # it was a placeholder, or is now sent again in one piece
        call.add(arguments)

    def _start(self, index: int | None, name: str) -> PendingCall:
        call = self._fold.add_call("", name)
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
        if current is None or (name and current.name):
            return None
        if not current.call_id:
            return current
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
            sent = "".join(current.pieces)
            if name or self._announced_again is current or sent not in ("{}", arguments):
                return self._start(index, current.name)
        elif name and current.is_whole():
            self._announced_again = current
        return current

    def _latest_open(self) -> PendingCall | None:
        while self._maybe_open and self._maybe_open[-1].is_whole():
            self._maybe_open.pop()
        return self._maybe_open[-1] if self._maybe_open else None

    def in_order(self) -> list[PendingCall]:
        calls = self._fold.calls
        if len(set(self._first_index.values()) - {None}) == len(calls):
            return sorted(calls, key=lambda call: self._first_index[call] or 0)
        return calls


def _starts_over(call: PendingCall, arguments: object) -> bool:
    """Whether a second object follows arguments that were already whole."""
    is_object = arguments.startswith("{") if isinstance(arguments, str) else bool(arguments)
    return is_object and not call.is_free_text and call.is_whole()
