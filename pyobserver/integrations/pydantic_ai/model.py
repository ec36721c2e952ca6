"""Wraps pydantic-ai's model, to report each request and to stop it if the run is cancelled."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from pyobserver import CancellationToken
from pyobserver.integrations._common import harmless
from pyobserver.integrations.pydantic_ai.model_call import overhearing
from pyobserver.integrations.pydantic_ai.report import Report
from pyobserver.streams import CancelGuard


class ObservedModel(WrapperModel):
    """The framework wraps the model anew for each attempt, so each failure passes through here."""

    def __init__(self, model: Model, report: Report) -> None:
        super().__init__(model)
        self._report = report

    async def request(
        self, messages: Any, model_settings: Any, model_request_parameters: Any
    ) -> Any:
        given = messages, model_settings, model_request_parameters
        self._report.token.raise_if_cancelled()
        call = self._report.ask(self.wrapped, *given)
        try:
            with CancelGuard(self._report.token), overhearing(call):
                response = await super().request(*given)
        except BaseException as error:
            if call:
                call.failed(error, None)
            raise
        if call:
            call.answered(response)
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: Any,
        model_settings: Any,
        model_request_parameters: Any,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[StreamedResponse]:
        given = messages, model_settings, model_request_parameters
        token = self._report.token
        token.raise_if_cancelled()
        call, stream = self._report.ask(self.wrapped, *given), None
        try:
            async with contextlib.AsyncExitStack() as stack:
                with CancelGuard(token), overhearing(call):
                    opening = super().request_stream(*given, *args, **kwargs)
                    stream = await stack.enter_async_context(opening)
                _guard_events(stream, token)
                if call:
                    call.opened(stream)
                yield stream
        except BaseException as error:
            if call:
                call.failed(error, stream)
            raise
        if call:
            call.closed(stream)


@harmless
def _guard_events(stream: Any, token: CancellationToken) -> None:
    """Let a cancellation wake the reader. Every way of reading uses `_get_event_iterator`."""
    # A bound method would tie the stream into a cycle.
    events_of, reference = type(stream)._get_event_iterator, weakref.ref(stream)

    async def guarded() -> AsyncIterator[Any]:
        guard = CancelGuard(token)
        async with contextlib.aclosing(events_of(reference())) as events:
            while True:
                try:
                    with guard:
                        event = await anext(events)
                except StopAsyncIteration:
                    return
                yield event

    stream._get_event_iterator = guarded
