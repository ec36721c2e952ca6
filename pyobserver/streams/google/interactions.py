"""Google's Interactions: a reply is a list of steps, and its status is its finish reason."""

from __future__ import annotations

from pyobserver.streams.calls import PendingCall
from pyobserver.streams.failures import PENDING
from pyobserver.streams.fold import NO_USAGE, Emit, Fold, Usage
from pyobserver.streams.shapes import Fields, count, error_message, fields, items, string, total

_TEXT = {"event_type": "step.delta", "delta": {"type": "text", "text": str}, "metadata": None}


class InteractionsFold(Fold):
    format = "gemini-interactions"
    goes_on_after_error = True

    def __init__(self, emit_text: Emit, emit_thinking: Emit, emit_tokens: Emit) -> None:
        super().__init__(emit_text, emit_thinking, emit_tokens)
        self._steps: dict[int | None, tuple[str, PendingCall | None]] = {}
        self._earlier_usage = NO_USAGE

    @staticmethod
    def recognizes(event: Fields) -> bool:
        return (
            string(event.get("event_type")).startswith(("interaction.", "step."))
            or event.get("object") == "interaction"
            or ("steps" in event and "status" in event)
        )

    def take(self, event: Fields) -> None:
        if event.get("is_unknown"):  # The SDK wraps an event that it has no class for.
            event = fields(event.get("raw"))
        kind, index = event.get("event_type"), count(event.get("index"))
        self._take_usage(event.get("usage") or fields(event.get("metadata")).get("total_usage"))
        if kind == "step.delta":
            self._take_delta(index, fields(event.get("delta")))
        elif kind == "step.start":
            self._take_step(index, fields(event.get("step")))
        elif kind == "interaction.created":
            # The SDK carries a long reply on in further interactions, and each is billed.
            self._earlier_usage, self.sent_usage, self.stop_reason = self.usage(), {}, ""
            self._steps.clear()
            created = fields(event.get("interaction"))
            self.model = string(created.get("model")) or self.model
            self.job_id = string(created.get("id"))
        elif kind == "interaction.status_update":
            self._take_status(string(event.get("status")))
        elif kind == "interaction.completed":
            interaction = fields(event.get("interaction"))
            self._take_interaction(interaction)
            is_pending = interaction.get("status") in PENDING
            self.saw_last_event = not is_pending and self.stop_reason != "requires_continuation"
        elif kind == "interaction.cancelled":
            self.stop("cancelled")
            self.saw_last_event = True
        elif kind == "error" and not event.get("error"):
            self.fail("the provider sent an error without a message")

    def take_whole(self, reply: Fields) -> None:
        self._take_interaction(reply)
        self.job_id = string(reply.get("id"))
        if (status := string(reply.get("status"))) in PENDING:
            self.stop_reason, self.is_pending = status, True

    def _take_interaction(self, interaction: Fields) -> None:
        self.model = string(interaction.get("model") or interaction.get("agent")) or self.model
        self._take_usage(interaction.get("usage"))
        if not self._steps:
            steps = list(map(fields, items(interaction.get("steps"))))
            # A stored interaction begins with its input, which may hold earlier replies.
            inputs = [at for at, step in enumerate(steps) if step.get("type") == "user_input"]
            for index in range(inputs[-1] + 1 if inputs else 0, len(steps)):
                self._take_step(index, steps[index])
        for error in filter(None, [interaction.get("error"), *items(interaction.get("errors"))]):
            self.fail(error_message(error))
        self._take_status(string(interaction.get("status")))

    def _take_status(self, status: str) -> None:
        if status in PENDING:
            self.stop_reason = ""
        else:
            self.stop(status)

    def _take_step(self, index: int | None, step: Fields) -> None:
        kind, call = string(step.get("type")), None
        if kind == "model_output":
            for content in items(step.get("content")):
                self.add_text(fields(content).get("text"))
            if error := step.get("error"):
                self.fail(error_message(error))
        elif kind == "thought":
            for summary in items(step.get("summary")):
                self.add_thinking(fields(summary).get("text"))
        elif kind == "function_call":
            call = self.add_call(string(step.get("id")), string(step.get("name")))
            call.add(step.get("arguments"))
        elif kind == "function_result":
            self.answered.add(string(step.get("call_id")))
        self._steps[index] = kind, call

    def _take_delta(self, index: int | None, delta: Fields) -> None:
        # A stream that was resumed may begin in the middle of a step.
        step, call = self._steps.setdefault(index, ("model_output", None))
        kind = delta.get("type")
        if kind == "thought_summary":
            self.add_thinking(fields(delta.get("content")).get("text"))
        elif kind == "text" and step == "thought":
            self.add_thinking(delta.get("text"))
        elif kind == "text" and step == "model_output":
            self.add_text(delta.get("text"))
            if index is not None:
                self.skim_text({**_TEXT, "index": index})
        elif kind == "arguments_delta" and call:
            call.add(delta.get("arguments"))

    def _take_usage(self, usage: object) -> None:
        self.sent_usage = dict(fields(usage)) or self.sent_usage

    def usage(self) -> Usage:
        def sent(name: str) -> int | None:
            return count(self.sent_usage.get(f"total_{name}_tokens"))

        prompt, thoughts = total(sent("input"), sent("tool_use")), sent("thought")
        latest = Usage(prompt, total(sent("output"), thoughts), sent("cached"), None, thoughts)
        return Usage(*map(total, self._earlier_usage, latest))
