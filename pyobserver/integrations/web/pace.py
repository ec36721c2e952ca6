"""How often clients are written to."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from pyobserver.integrations.web import wire

# A write costs about 60 µs however little it carries. Pausing after each for this long for every
# client keeps writing to a fifth of one core: a few clients wait for nothing, and 200 wait 60 ms.
_PAUSE_PER_CLIENT_S = 300e-6
_LONGEST_PAUSE_S = 0.1
# Timers are no finer than 1 ms, and so few clients cost little.
_FEW_CLIENTS = 8


class Pace:
    """All pauses end together, so that the clients of a run want the same bytes, made once."""

    def __init__(self) -> None:
        self.clients = 0
        self._paused: list[asyncio.Future[None]] = []

    async def paced(self, chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
        self.clients += 1
        try:
            async with contextlib.aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
                    # A large chunk means a client that is behind.
                    if self.clients >= _FEW_CLIENTS and 0 < len(chunk) < wire.CHUNK_BYTES // 8:
                        await self._pause()
                    else:
                        await asyncio.sleep(0)
        finally:
            self.clients -= 1

    def _pause(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        # The timer of a loop that has stopped would never end the pause.
        if not self._paused or self._paused[0].get_loop() is not loop:
            self._paused = []
            pause_s = min(self.clients * _PAUSE_PER_CLIENT_S, _LONGEST_PAUSE_S)
            loop.call_later(pause_s, _resume, self._paused)
        self._paused.append(waiter := loop.create_future())
        return waiter


def _resume(paused: list[asyncio.Future[None]]) -> None:
    for waiter in paused:
        if not waiter.done():
            waiter.set_result(None)
    paused.clear()
