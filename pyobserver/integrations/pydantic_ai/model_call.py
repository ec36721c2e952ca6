"""One model call of pydantic-ai, with its fallbacks and the polls for a reply that is queued."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from pydantic_ai import exceptions, messages
from pydantic_ai.models import StreamedResponse

from pyobserver.integrations._agent_run import AgentModelCall, AgentRun
from pyobserver.integrations._chunk_usage import ChunkUsage
from pyobserver.integrations._claims import setting
from pyobserver.integrations._common import harmless, text_of
from pyobserver.integrations._model_call import Reply, Tokens
from pyobserver.integrations._overheard import BROKE_OFF, Body, overhear
from pyobserver.integrations._provider_reply import ProviderReply, reply_behind
from pyobserver.integrations.pydantic_ai.gating import announced
from pyobserver.streams import provider_id

_REJECTED = "Rejected: the reply was refused"

# A request has one call for each host that is watching it.
_asking: contextvars.ContextVar[tuple[PydanticModelCall, ...]] = contextvars.ContextVar(
    "pyobserver_pydantic_ai_calls", default=()
)


class PydanticModelCall:
    """`models` has the names of a `FallbackModel`'s models in order, or that of the only model."""

    def __init__(
        self, agent: AgentRun, asked: AgentModelCall, models: Sequence[str], advisor: str
    ) -> None:
        self.asked = asked
        self.is_queued = False
        self._agent = agent
        self._models = models
        self._advisor = advisor
        self._attempts_told = 0
        self._usage = ChunkUsage()
        self.body: Body | None = None

    def poll(self) -> None:
        """The framework asks again for the reply that was queued."""
        self.is_queued, self._attempts_told, self.body = False, 0, None

    @harmless
    def opened(self, stream: StreamedResponse) -> None:
        response = stream.get()
        self._tell_attempts(response.failed_attempts or (), response.model_name)
        # A `FallbackModel` has read up to the first event by now.
        self._usage = ChunkUsage(_tokens(response.usage))
        _count_chunks(stream, self._usage)

    @harmless
    def closed(self, stream: StreamedResponse) -> None:
        response = stream.get()
        if response.state in ("incomplete", "interrupted") or _lacks_bedrocks_end(stream):
            reply = self._reply_of(response)
            # If it was read to its end, the provider left it unfinished and not the reader.
            why = (reply.failure or BROKE_OFF) if stream._finished else GeneratorExit()
            self._agent.failed(self.asked, why, reply)
        else:
            self.answered(response)

    @harmless
    def answered(self, response: messages.ModelResponse) -> None:
        self._tell_attempts(response.failed_attempts or (), response.model_name)
        reply = self._reply_of(response)
        # Anthropic's `pause_turn` is suspended too, but it is a whole reply with its own usage.
        is_background = (response.provider_details or {}).get("background")
        if response.state == "suspended" and (reply.is_queued or is_background):
            self.is_queued = True
        else:
            self._agent.answered(self.asked, reply)

    @harmless
    def failed(self, error: BaseException, stream: StreamedResponse | None) -> None:
        if stream is not None:
            self._agent.failed(self.asked, error, self._reply_of(stream.get()))
        elif isinstance(error, exceptions.FallbackExceptionGroup) and error.attempts:
            *earlier, last = error.attempts
            self._tell_attempts(earlier, last.model_name)
            self._agent.failed(self.asked, error, _billed_for(last))
        else:
            self._failed_without_fallback(error)

    def _failed_without_fallback(self, error: BaseException) -> None:
        """A `FallbackModel` that is stopped midway puts what was billed on the error."""
        attempts = getattr(error, "_pydantic_ai_failed_attempts", ())
        self._tell_attempts(attempts, next(iter(self._models[len(attempts) :]), None))
        if partial := getattr(error, "_pydantic_ai_partial_response", None):
            self._agent.failed(self.asked, error, self._reply_of(partial))
        elif sent := reply_behind(error):
            self._agent.rejected(self.asked, error, sent)
        else:
            self._agent.failed(self.asked, error)

    def _tell_attempts(
        self, failed: Sequence[messages.ModelRequestAttempt], next_model: str | None
    ) -> None:
        """A `FallbackModel` tries its models out of our sight, and lists those that failed."""
        attempts = failed[self._attempts_told :]
        if not attempts:
            return
        self._attempts_told = len(failed)
        successors = [*(attempt.model_name for attempt in attempts[1:]), next_model]
        for attempt, successor in zip(attempts, successors, strict=True):
            self._agent.failed(self.asked, attempt.error or _REJECTED, _billed_for(attempt))
            self.asked.try_again(successor or "")
        # The next model was asked when the last attempt ended, and we have been waiting since.
        waited = datetime.now(timezone.utc) - (attempts[-1].timestamp + attempts[-1].duration)
        self.asked.backdate(max(waited.total_seconds(), 0))

    def _reply_of(self, response: messages.ModelResponse) -> ProviderReply:
        parts, details, cost = response.parts, response.provider_details or {}, response.usage.cost
        text = "".join(part.content for part in parts if isinstance(part, messages.TextPart))
        reply = ProviderReply(
            text or text_of(details.get("refusal")),
            "".join(part.content for part in parts if isinstance(part, messages.ThinkingPart)),
            [announced(part) for part in response.tool_calls],
            details.get("finish_reason") or response.finish_reason,
            response.model_name or "",
            self._usage.tokens if self._usage.has_totals else _tokens(response.usage),
            # The framework adds its own estimate only after the reply has passed through here.
            None if cost is None else float(cost),
            provider_id(
                response.pricing_provider or response.provider_url or response.provider_name
            ),
        )
        if (advice := _advisors_tokens(response.usage.details)) != Tokens():
            reply.other_bills = [Reply(model=self._advisor, tokens=advice)]
        reply.judge([details.get("finish_reason"), response.finish_reason])
        # The last reply that was heard may be that of a model which a `FallbackModel` gave up.
        if self.body and response.provider_url and self.body.url.startswith(response.provider_url):
            self.body.correct(reply)
        return reply


def overhearing(call: PydanticModelCall | None) -> contextlib.AbstractContextManager[object]:
    """The replies that an SDK gets within it belong to `call`."""
    overhear(_listen)
    return setting(_asking, (*_asking.get(), call) if call else ())


def _listen(body: Body) -> None:
    for call in _asking.get():
        call.body = body.listen()


def _lacks_bedrocks_end(stream: StreamedResponse) -> bool:
    """The framework calls a stream of Bedrock complete even if no `messageStop` came."""
    is_bedrock = type(stream).__name__ == "BedrockStreamedResponse"
    return is_bedrock and "finish_reason" not in (stream.provider_details or {})


def _count_chunks(stream: Any, usage: ChunkUsage) -> None:
    """Give `usage` the counts of each chunk, which the stream passes to its `_add_usage`."""
    # A bound method would tie the stream into a cycle.
    add, reference = type(stream)._add_usage, weakref.ref(stream)

    @harmless
    def count(chunk: Any) -> None:
        usage.add(_tokens(chunk))

    def add_usage(chunk: Any, **options: Any) -> None:
        # The framework is right where it knows that the counts are totals.
        if options.get("reported") and not options.get("cumulative"):
            count(chunk)
        add(reference(), chunk, **options)

    stream._add_usage = add_usage


def _billed_for(attempt: messages.ModelRequestAttempt) -> Reply:
    """Its cost is left out, since by now that may be the framework's estimate."""
    tokens = _tokens(attempt.usage) if attempt.usage else Tokens()
    provider = provider_id(attempt.provider_name)
    return Reply(model=attempt.model_name, tokens=tokens, provider=provider)


def _advisors_tokens(details: Mapping[str, int]) -> Tokens:
    """The framework keeps those of Anthropic's advisor tool out of the reply's own counts."""
    names = ("input", "output", "cache_read_input", "cache_creation_input")
    fresh, output, cached, written = (details.get(f"advisor_{name}_tokens", 0) for name in names)
    return Tokens(fresh + cached + written, output, cached, written).without_zeros()


def _tokens(usage: Any) -> Tokens:
    return Tokens(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.output_reasoning_tokens,
    ).without_zeros()
