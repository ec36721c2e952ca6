"""What a tool is given besides its arguments."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, runtime_checkable

from pyobserver.events.contexts import UserEventContext
from pyobserver.events.observed import ObservedEvent
from pyobserver.events.values import PartialResult, Progress, SubAgent, UserEvent
from pyobserver.host.cancellation import CancellationToken
from pyobserver.host.host import ObserverHost
from pyobserver.tools.budget import page_of
from pyobserver.tools.outlet import Outlet, Target
from pyobserver.tools.texts import TEXTS, Language


@runtime_checkable
class LLMClient(Protocol):
    """A model that a tool may consult. It may be sync or async, as the application is."""

    def complete(self, prompt: str, /) -> str | Awaitable[str]: ...


@runtime_checkable
class SessionStore(Protocol):
    """Values that outlast a call, kept for each session."""

    def get(self, session_id: str, key: str, /) -> Any: ...

    def set(self, session_id: str, key: str, value: Any, /) -> object: ...


class ToolContext:
    """What a tool is given: a way to reach the user, back ends, a cancel token and limits.

    The gate gives each call a clone that also knows `run_id`, `turn` and `call_id`. User events go
    to the outlet `user_event_tx`, which is a queue or a function. Emitting is safe from any thread,
    never waits for a queue, and is no error without an outlet.
    """

    def __init__(
        self,
        session_id: str,
        *,
        user_event_tx: Target | None = None,
        llm_client: LLMClient | None = None,
        session_store: SessionStore | None = None,
        language: Language | str = Language.EN,
        cancel_token: CancellationToken | None = None,
        max_output_chars: int | None = None,
        host: ObserverHost | None = None,
    ) -> None:
        if max_output_chars is not None and (
            not isinstance(max_output_chars, int) or max_output_chars < 1
        ):
            raise ValueError(
                f"max_output_chars must be a whole number from 1 up, or None, "
                f"not {max_output_chars!r}"
            )
        if language not in TEXTS:
            raise ValueError(f"language must be one of {', '.join(Language)}, not {language!r}")
        if cancel_token is not None and not isinstance(cancel_token, CancellationToken):
            raise TypeError(f"cancel_token must be a CancellationToken, not {cancel_token!r}")
        if host is not None and not isinstance(host, ObserverHost):
            raise TypeError(f"host must be an ObserverHost, not {type(host).__name__}")
        self.session_id = session_id
        self.llm_client = llm_client
        self.session_store = session_store
        self.language = Language(language)
        self.cancel_token = cancel_token or CancellationToken()
        self.max_output_chars = max_output_chars
        self.host = host
        self.run_id = ""
        self.turn: int | None = None
        self.call_id = ""
        self._outlet = Outlet(user_event_tx)
        # The functions that an event passes through on its way out, innermost first.
        self._stages: tuple[Callable[[UserEvent], UserEvent], ...] = ()

    @classmethod
    def for_test(cls, session_id: str = "test", **options: Any) -> ToolContext:
        """A context without an outlet, a host or back ends, unless `options` give them."""
        return cls(session_id, **options)

    @property
    def user_event_tx(self) -> Target | None:
        return self._outlet.target

    @user_event_tx.setter
    def user_event_tx(self, target: Target | None) -> None:
        self._outlet = Outlet(target)

    @property
    def dropped(self) -> int:
        """How many user events the outlet did not take, since it was full, closed or raised."""
        return self._outlet.dropped

    def clone(self) -> ToolContext:
        """A copy that shares the outlet, the token and the back ends."""
        clone = object.__new__(type(self))
        clone.__dict__ = self.__dict__.copy()
        return clone

    def for_sub_agent(self, agent_id: str) -> ToolContext:
        """A clone with a child token, whose events go out as `SubAgent(agent_id, event)`."""
        clone = self._with_stage(lambda event: SubAgent(agent_id, event))
        clone.cancel_token = self.cancel_token.child()
        return clone

    def tap(self, listener: Callable[[UserEvent], object]) -> ToolContext:
        """A clone that first shows `listener` each event emitted through it or its own clones.

        Passing those events to `emit_user_event` later repeats what the tool emitted.
        """
        side_outlet = Outlet(listener)

        def show(event: UserEvent) -> UserEvent:
            side_outlet.send(event)
            return event

        return self._with_stage(show)

    def _with_stage(self, stage: Callable[[UserEvent], UserEvent]) -> ToolContext:
        clone = self.clone()
        clone._stages = (stage, *self._stages)
        return clone

    def emit_user_event(self, event: UserEvent) -> None:
        """Send `event` to `user_event_tx`, and a copy to the host.

        `is_self_echo` knows the copy.
        """
        if not isinstance(event, UserEvent):
            raise TypeError(
                "a user event is a Progress, PartialResult, Structured or SubAgent, "
                f"not {type(event).__name__}"
            )
        for stage in self._stages:
            event = stage(event)
        self._outlet.send(event)
        if self.host is not None:
            self.host.on_user_event(
                UserEventContext(event, turn=self.turn, call_id=self.call_id, run_id=self.run_id)
            )

    def emit_progress(self, text: str) -> None:
        """Tell the user what the tool is doing. The model does not see it."""
        self.emit_user_event(Progress(text))

    def emit_partial_result(self, tool_call_id: str, content: str, is_partial: bool) -> None:
        """Show the user a piece of the output. `is_partial` is false for the last piece."""
        self.emit_user_event(PartialResult(tool_call_id, content, is_partial))

    def truncate(self, text: str, offset: int = 0) -> str:
        """The page of `text` from `offset`: at most `max_output_chars`, its mark included.

        The mark ends every page but the last, and gives the next offset.
        """
        return page_of(text, offset, self.max_output_chars, TEXTS[self.language].truncated)

    def __repr__(self) -> str:
        call = f", call {self.call_id}" if self.call_id else ""
        return f"<ToolContext of session {self.session_id!r}{call}>"


def is_self_echo(ctx: object) -> bool:
    """Whether this is the host's copy of an event that also went to a `user_event_tx`.

    It takes the context or its envelope.
    """
    if isinstance(ctx, ObservedEvent):
        ctx = ctx.event
    return isinstance(ctx, UserEventContext) and ctx.agent_id is None
