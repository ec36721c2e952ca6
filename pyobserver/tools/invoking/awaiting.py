"""How the gate calls a policy, a confirmation and a tool without blocking the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any

from pyobserver.host.cancellation import CancellationToken, ToolCancelled
from pyobserver.host.recipient import is_async
from pyobserver.tools.invoking.blocking import Invoker, ValueOrError, call_catching, is_awaitable

# An async tool that watches its token gets this long to end by itself before its task is cancelled.
_GRACE_S = 0.1


class AsyncInvoker(Invoker):
    async def policy(self, function: Callable[[], Any], token: CancellationToken) -> ValueOrError:
        return await _settled(call_catching(function), token, 0)

    async def confirm(self, function: Callable[[], Any], token: CancellationToken) -> ValueOrError:
        if _is_async(function):
            return await self.policy(function, token)
        result, error = await _until_cancelled(_on_own_thread(function), token, 0)
        return (None, error) if error else await _settled(result, token, 0)

    async def tool(self, function: Callable[[], Any], token: CancellationToken) -> ValueOrError:
        def unless_cancelled() -> Any:
            # The token may have been cancelled while the tool waited for a free thread.
            token.raise_if_cancelled()
            return function()

        if _is_async(function):
            result = call_catching(function)
        else:
            result = await asyncio.to_thread(call_catching, unless_cancelled)
        return await _settled(result, token, _GRACE_S)


def _is_async(function: Callable[..., Any]) -> bool:
    return is_async(function.func if isinstance(function, functools.partial) else function)


async def _settled(result: ValueOrError, token: CancellationToken, grace_s: float) -> ValueOrError:
    if is_awaitable(result[0]):
        return await _until_cancelled(result[0], token, grace_s)
    return result


async def _until_cancelled(
    work: Awaitable[Any], token: CancellationToken, grace_s: float
) -> ValueOrError:
    """Await `work` in a task that the token cancels. The task has ended when this returns."""
    loop = asyncio.get_running_loop()
    task = loop.create_task(_awaited(work))

    def cancel_after_grace() -> None:
        loop.call_later(grace_s, task.cancel)

    try:
        with token.on_cancel(lambda: loop.call_soon_threadsafe(cancel_after_grace)):
            # With `await task`, a tool could swallow the cancellation of the gate's caller.
            await asyncio.wait([task])
    except asyncio.CancelledError:
        token.cancel()
        task.cancel()
        await asyncio.wait([task])
        raise
    finally:
        if task.cancelled() and inspect.iscoroutine(work):
            work.close()  # it never began
    return (None, ToolCancelled()) if task.cancelled() else task.result()


async def _awaited(work: Awaitable[Any]) -> ValueOrError:
    try:
        return await work, None
    except asyncio.CancelledError:
        return None, ToolCancelled()
    except BaseException as error:
        return None, error


def _on_own_thread(function: Callable[[], Any]) -> asyncio.Future[ValueOrError]:
    """Call `function` on a daemon thread.

    A person may never answer, and that must neither fill the loop's thread pool nor hold up the
    exit.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[ValueOrError] = loop.create_future()

    def answer(result: ValueOrError) -> None:
        if not future.done():
            future.set_result(result)

    def ask() -> None:
        result = call_catching(function)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(answer, result)

    run = contextvars.copy_context().run
    threading.Thread(target=run, args=(ask,), name="pyobserver confirm", daemon=True).start()
    return future
