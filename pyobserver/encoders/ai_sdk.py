"""The UI message stream of version 6 of the AI SDK."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from pyobserver.encoders.writer import (
    DONE,
    Call,
    Finish,
    Part,
    Writer,
    as_text,
    head_of,
    known,
    total_tokens,
)
from pyobserver.events import jsontext
from pyobserver.runs import RunState


def _parsable(value: object) -> object:
    """`value`, or its JSON text if it has keys that the client's parser refuses.

    The parser throws at any key that could pollute a JavaScript prototype.
    """
    text = jsontext.dumps(value)
    is_refused = b'"__proto__":' in text or (b'"constructor":{' in text and b'"prototype":' in text)
    return text.decode() if is_refused else value


def _kind(part: Part) -> str:
    return "reasoning" if part.is_thinking else "text"


class AiSdkWriter(Writer):
    """A run is one message, whose id is the run's, and a turn is a step."""

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, run: RunState, request: Mapping[str, Any]) -> None:
        super().__init__(run, request)
        self._step: int | None = None
        self._open: set[Part] = set()

    def start(self) -> None:
        self.send({"type": "start", **known(messageId=self.run.id or None)})

    def _enter_step(self, turn: int | None) -> None:
        # The end of a step makes the client forget its open parts, so turns that stream at the same
        # time share one step.
        if turn is not None and turn != self._step and not self._open:
            self._leave_step()
            self.send({"type": "start-step"})
            self._step = turn

    def _leave_step(self) -> None:
        if self._step is not None:
            self.send({"type": "finish-step"})

    def open_part(self, part: Part) -> None:
        self._enter_step(part.turn)
        self._open.add(part)
        self.send({"type": f"{_kind(part)}-start", "id": str(part.number)})
        part.head = head_of({"type": f"{_kind(part)}-delta", "id": str(part.number)}, "delta")

    def close_part(self, part: Part) -> None:
        self._open.remove(part)
        self.send({"type": f"{_kind(part)}-end", "id": str(part.number)})

    def take_back(self, parts: list[Part]) -> bool:
        if not all(part.is_thinking for part in parts):
            return False
        for part in parts:
            if part in self._open:
                self.close_part(part)
        return True

    def _send_input(self, call: Call, **more: object) -> None:
        its = {"toolCallId": call.id, "toolName": call.state.tool, "input": _parsable(call.input)}
        self.send({"type": "tool-input-available", **its, **more})

    def show_call(self, call: Call, before: str) -> None:
        its = {"toolCallId": call.id}
        if before == "requested":
            self._enter_step(call.state.turn)
            # Without `providerExecuted`, the client's `onToolCall` would run the tool again in the
            # browser.
            self._send_input(call, providerExecuted=True)
        elif call.told == "running" and call.state.turn == self._step:
            # The call was approved. If a later step had begun, sending its input again would add a
            # second part.
            self._send_input(call, providerExecuted=True)
        if call.told == "waiting":
            self.send({"type": "tool-approval-request", **its, "approvalId": call.id})
        elif call.told == "refused":
            self.send({"type": "tool-output-denied", **its})
        elif call.told == "ok":
            output = _parsable(call.state.output)
            self.send({"type": "tool-output-available", **its, "output": output})
        elif call.told != "running":
            self.send({"type": "tool-output-error", **its, "errorText": call.output_text})

    def show_data(self, name: str, value: Any, is_passing: bool) -> None:
        self.send({"type": f"data-{name}", "data": _parsable(value), "transient": is_passing})

    def show_sub_agent(self, run: RunState, outcome: str, text: str) -> None:
        error = run.error and as_text(run.error)
        data = known(parentRunId=run.parent_run_id, outcome=outcome, text=text or None, error=error)
        self.send({"type": "data-sub-agent", "id": run.id, "data": data})

    def finish(self, finish: Finish) -> None:
        for call in finish.requested:
            self._enter_step(call.state.turn)
            self._send_input(call)
        self._leave_step()
        usage = self.run.usage
        counts = known(
            inputTokens=usage.input_tokens,
            outputTokens=usage.output_tokens,
            totalTokens=total_tokens(self.run),
            reasoningTokens=usage.reasoning_tokens,
            cachedInputTokens=usage.cached_input_tokens,
        )
        reason = "other" if finish.is_paused else finish.reason.replace("_", "-")
        metadata = {"messageMetadata": {"usage": counts}} if counts else {}
        self.send({"type": "finish", "finishReason": reason, **metadata})
        self.frames.append(DONE)

    def fail(self, code: str, error: str) -> None:
        # `useChat` ignores an abort and would show a whole answer, so the error follows it.
        if code == "cancelled":
            self.send({"type": "abort", "reason": error})
        self.send({"type": "error", "errorText": error})
        self.frames.append(DONE)
