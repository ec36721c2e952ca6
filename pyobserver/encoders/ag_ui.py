"""The events of AG-UI 1.0."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyobserver.encoders.writer import (
    Call,
    Finish,
    Part,
    Writer,
    as_text,
    head_of,
    known,
    total_tokens,
)
from pyobserver.runs import RunState

Message = dict[str, Any]


class AgUiWriter(Writer):
    """Keeps a copy of the client's messages, since only a snapshot of them all can remove one."""

    def __init__(self, run: RunState, request: Mapping[str, Any]) -> None:
        super().__init__(run, request)
        # The prefix of message ids is the same when this run is replayed, but differs for a later
        # run that reuses the run's id.
        self._prefix = f"{run.id}:{run.first_ns // 1000:x}:"
        thread_id = as_text(run.session_id or request.get("threadId") or run.id)
        self._ids = {"threadId": thread_id, "runId": run.id}
        self._history: list[Message] = []
        self._messages: dict[str, Message] = {}
        self._parts: dict[str, Part] = {}
        self._open: set[Part] = set()
        # For each turn, the id of the message that takes its calls.
        self._callers: dict[int | None, str] = {}

    def start(self) -> None:
        parent = known(parentRunId=as_text(self.run.parent_run_id or "") or None)
        self.send({"type": "RUN_STARTED", **self._ids, "protocolVersion": "1.0", **parent})
        given = self.request.get("messages")
        replayed: list[Message] = []
        for message in given if isinstance(given, list) else ():
            if isinstance(message, dict) and isinstance(message.get("id"), str):
                is_ours = message["id"].startswith(self._prefix)
                (replayed if is_ours else self._history).append(message)
        # Only the ids of calls that have a result are used up. An earlier run's call without a
        # result may get it from this run.
        self.used_call_ids.update(str(message.get("toolCallId")) for message in self._history)
        # A client that reconnects already has a part of this run. Remove that part, or the client
        # would append the replay to it.
        if replayed:
            self._send_snapshot([one["id"] for one in replayed if one.get("role") == "reasoning"])

    def _id(self, part: Part) -> str:
        return f"{self._prefix}{part.number}"

    def open_part(self, part: Part) -> None:
        role, kind = ("reasoning", "REASONING") if part.is_thinking else ("assistant", "TEXT")
        message_id = self._id(part)
        self._messages[message_id], self._parts[message_id] = {"id": message_id, "role": role}, part
        self._open.add(part)
        if part.is_thinking:
            self.send({"type": "REASONING_START", "messageId": message_id})
        else:
            self._callers[part.turn] = message_id
        self.send({"type": f"{kind}_MESSAGE_START", "messageId": message_id, "role": role})
        part.head = head_of({"type": f"{kind}_MESSAGE_CONTENT", "messageId": message_id}, "delta")

    def close_part(self, part: Part) -> None:
        self._open.remove(part)
        ends = ("REASONING_MESSAGE", "REASONING") if part.is_thinking else ("TEXT_MESSAGE",)
        for kind in ends:
            self.send({"type": f"{kind}_END", "messageId": self._id(part)})

    def take_back(self, parts: list[Part]) -> bool:
        for part in parts:
            if part in self._open:
                self.close_part(part)
            del self._parts[message_id := self._id(part)]
            # A message with tool calls stays without its text, since those calls did run.
            if "toolCalls" not in self._messages[message_id]:
                del self._messages[message_id]
        self._send_snapshot([self._id(part) for part in parts if part.is_thinking])
        return True

    def _send_snapshot(self, void_reasoning: list[str]) -> None:
        messages = [*self._history]
        for message_id, message in self._messages.items():
            part = self._parts.get(message_id)
            messages.append(message | {"content": part.text} if part else message)
        # The client keeps all of its reasoning messages unless the snapshot has one, so send an
        # empty one.
        if void_reasoning and not any(one.get("role") == "reasoning" for one in messages):
            messages.append({"id": void_reasoning[0], "role": "reasoning", "content": ""})
        self.send({"type": "MESSAGES_SNAPSHOT", "messages": messages})

    def _announce(self, call: Call) -> None:
        parent_id = self._callers.get(call.state.turn)
        if parent_id not in self._messages:
            parent_id = self._callers[call.state.turn] = f"{self._prefix}call:{call.id}"
        name, arguments, its = call.state.tool, as_text(call.input), {"toolCallId": call.id}
        function = {"name": name, "arguments": arguments}
        parent = self._messages.setdefault(parent_id, {"id": parent_id, "role": "assistant"})
        parent.setdefault("toolCalls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
        start = {"toolCallName": name, "parentMessageId": parent_id}
        self.send({"type": "TOOL_CALL_START", **its, **start})
        self.send({"type": "TOOL_CALL_ARGS", **its, "delta": arguments})
        self.send({"type": "TOOL_CALL_END", **its})

    def show_call(self, call: Call, before: str) -> None:
        if before == "requested":
            self._announce(call)
        if call.told == "waiting":
            self.show_data("waiting", {"toolCallId": call.id, "reason": call.question}, True)
        elif call.told != "running":
            message_id = f"{self._prefix}result:{call.id}"
            result = {
                "role": "tool",
                "toolCallId": call.id,
                "content": call.output_text,
                "metadata": {"outcome": call.told},
            }
            self._messages[message_id] = {"id": message_id, **result}
            self.send({"type": "TOOL_CALL_RESULT", "messageId": message_id, **result})

    def show_data(self, name: str, value: Any, is_passing: bool) -> None:
        self.send({"type": "CUSTOM", "name": name, "value": value})

    def show_sub_agent(self, run: RunState, outcome: str, text: str) -> None:
        its = {"subagentRunId": run.id}
        if outcome == "running":
            parent = None if run.parent_run_id == self.run.id else run.parent_run_id
            more = known(name="sub-agent", parentSubagentRunId=parent)
            self.send({"type": "SUBAGENT_STARTED", **its, **more})
        elif outcome == "success":
            self.send({"type": "SUBAGENT_FINISHED", **its, **known(result=text or None)})
        else:
            error = as_text(run.error or outcome)
            self.send({"type": "SUBAGENT_ERROR", **its, "message": error, "code": outcome})

    def finish(self, finish: Finish) -> None:
        for call in finish.requested:
            self._announce(call)
        outcome: dict[str, Any] = {"type": "success"}
        if finish.is_paused:
            interrupts = [
                {"id": call.id, "reason": "tool_call", "toolCallId": call.id}
                for call in finish.waiting
            ]
            unnamed = [{"id": f"{self._prefix}pause", "reason": "interrupted"}]
            outcome = {"type": "interrupt", "interrupts": interrupts or unnamed}
        elif finish.requested:
            outcome["pendingToolCallIds"] = [call.id for call in finish.requested]
        self._send_finished(outcome, {"finishReason": finish.reason})

    def fail(self, code: str, error: str) -> None:
        for part in sorted(self._open, key=lambda part: part.number):
            self.close_part(part)
        if code == "cancelled":
            self._send_finished({"type": "cancelled"}, {"error": error})
        else:
            self.send({"type": "RUN_ERROR", "message": error, "code": code, **self._usage()})

    def _send_finished(self, outcome: dict[str, Any], metadata: dict[str, str]) -> None:
        fields = {"outcome": outcome, "metadata": metadata, **self._usage()}
        self.send({"type": "RUN_FINISHED", **self._ids, **fields})

    def _usage(self) -> dict[str, Any]:
        usage = self.run.usage
        counts = known(
            inputTokens=usage.input_tokens,
            outputTokens=usage.output_tokens,
            totalTokens=total_tokens(self.run),
            reasoningTokens=usage.reasoning_tokens,
            cachedInputTokens=usage.cached_input_tokens,
            cacheWriteInputTokens=usage.cache_write_tokens,
        )
        return {"usage": [counts]} if counts else {}
