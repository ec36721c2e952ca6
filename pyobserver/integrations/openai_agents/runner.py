"""The OpenAI Agents SDK: a runner that reports to a host."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from pyobserver import ObserverHost, current_run
from pyobserver.integrations._agent_run import AgentRun
from pyobserver.integrations._common import checked_host, field, needs_extra
from pyobserver.integrations._gating import checked_gate
from pyobserver.tools import ToolGate

with needs_extra("openai-agents"):
    from agents import Agent, RunHooks, Runner, RunResult, RunResultStreaming
    from agents.lifecycle import RunHooksBase
    from agents.run import get_default_agent_runner, set_default_agent_runner

    from pyobserver.integrations.openai_agents import gating
    from pyobserver.integrations.openai_agents.hooks import (
        ReportingHooks,
        active_gating,
        active_hooks,
    )

_active_runner: contextvars.ContextVar[ObservedRunner | None] = contextvars.ContextVar(
    "pyobserver_agents_runner", default=None
)


class ObservedRunner:
    """Use it in place of `agents.Runner`: it has the same methods, arguments and results.

    A run that begins inside one of its runs, as with `agent.as_tool()`, is a child run. The session
    is `session_id`, unless the run has a `session` or a `conversation_id`. With `requests`, what
    the model is asked is reported too. With `gate`, a tool runs only if that permits it, in child
    runs too.
    """

    def __init__(
        self,
        host: ObserverHost,
        *,
        session_id: str = "",
        requests: bool = False,
        gate: ToolGate | None = None,
    ) -> None:
        self._host = checked_host(host)
        self._session_id = session_id
        self._requests = requests
        self._gate = checked_gate(gate)
        if gate is not None:
            gating.install(active_gating)

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._active():
            return await Runner.run(starting_agent, input, **options)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._active():
            return Runner.run_sync(starting_agent, input, **options)

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, *args: Any, **options: Any
    ) -> RunResultStreaming:
        """Events flow as the SDK makes them, whether or not `stream_events()` is read."""
        with self._active():
            return Runner.run_streamed(starting_agent, input, *args, **options)

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        # The SDK starts sub-agents with its own `Runner`, and hands them none of the run's hooks.
        default = get_default_agent_runner()
        if not isinstance(default, _Relay):
            set_default_agent_runner(_Relay(default))  # type: ignore[arg-type]
        token = _active_runner.set(self)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # a dropped coroutine is closed from elsewhere
                _active_runner.reset(token)

    def _begin(self, agent: Agent[Any], options: dict[str, Any]) -> ReportingHooks:
        outer = current_run()
        session_id = (
            field(options.get("session"), "__dict__") or {}  # Its `session_id` property can raise.
        ).get("session_id") or options.get("conversation_id")
        run = self._host.run(
            session_id=session_id or self._session_id or (outer.session_id if outer else ""),
            parent=outer,
            metadata={"agent": agent.name},
        )
        theirs = options.get("hooks") or RunHooks()
        gates = list(around.gates) if (around := active_gating()) else []
        if self._gate is not None and self._gate not in gates:
            gates.append(self._gate)
        options["hooks"] = hooks = ReportingHooks(
            AgentRun(run), theirs, options.get("run_config"), self._requests, gates
        )
        return hooks


class _Relay:
    """The SDK's default runner. Outside a call of an `ObservedRunner` it only passes calls on."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _observing(starting_agent, options, sys._getframe()) as results:
            results.append(await self._inner.run(starting_agent, input, **options))
        return results[0]

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        with _observing(starting_agent, options, None) as results:
            results.append(self._inner.run_sync(starting_agent, input, **options))
        return results[0]

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        if (hooks := _begin(starting_agent, options)) is None:
            return self._inner.run_streamed(starting_agent, input, **options)
        # The run's task copies this context. The caller's must not change, as the run outlives us.
        context = contextvars.copy_context()
        context.run(hooks.agent.run.__enter__)
        context.run(active_hooks.set, hooks)

        def end(error: BaseException | None) -> None:
            if error is not None:
                hooks.note_fatal_error(error)
            hooks.guard.release()
            hooks.agent.end(error)
            context.run(hooks.agent.run.__exit__, None, None, None)

        def task_ended(task: asyncio.Task[Any]) -> None:
            end(hooks.read_streamed_result(result, task))

        try:
            result = context.run(self._inner.run_streamed, starting_agent, input, **options)
        except BaseException as error:
            end(error)
            raise
        hooks.watch_stream(result)
        hooks.guard.hold(reader=result.run_loop_task.get_coro())
        result.run_loop_task.add_done_callback(task_ended)
        return result


def _begin(agent: Agent[Any], options: dict[str, Any]) -> ReportingHooks | None:
    runner, hooks = _active_runner.get(), options.get("hooks")
    if runner is None or isinstance(hooks, ReportingHooks):
        return None
    if hooks is not None and not isinstance(hooks, RunHooksBase):
        return None  # the SDK refuses them, and says why
    return runner._begin(agent, options)


@contextlib.contextmanager
def _observing(
    agent: Agent[Any], options: dict[str, Any], reader: FrameType | None
) -> Iterator[list[Any]]:
    """Yields a list, for the run's result. `reader` awaits the run, unless that is sync."""
    results: list[Any] = []
    if (hooks := _begin(agent, options)) is None:
        yield results
        return
    token = active_hooks.set(hooks)
    with hooks.agent.run:
        try:
            with hooks.guard:
                hooks.guard.hold(reader=reader)
                hooks.is_sync = reader is None
                yield results
        except BaseException as error:
            hooks.note_fatal_error(error)
            hooks.agent.end(error)
            raise
        finally:
            hooks.guard.release()
            with contextlib.suppress(ValueError):
                active_hooks.reset(token)
        hooks.read_result(results[0])
        hooks.agent.end()
