"""The server-sent events of one open run."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Callable

from pyobserver.integrations.web.index.documents import is_streaming
from pyobserver.runs import RunState

# Text is sent about as often as a screen can show it. Any other change costs the client a request.
_TEXT_PAUSE_S = 0.03
_TEXTS_TO_A_CHANGE = 4


def _message(kind: str, **fields: object) -> bytes:
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()


async def follow(find_run: Callable[[], RunState | None]) -> AsyncGenerator[bytes, None]:
    """It compares the run with what it has sent, so a slow client holds no queue."""
    sent: dict[tuple[int, str], str] = {}
    told_change = told_text = None
    rounds_to_wait = 0
    while run := find_run():
        messages, rounds_to_wait = [], rounds_to_wait - 1
        if told_change != (change := (id(run), run.note.changes)) and rounds_to_wait <= 0:
            told_change, rounds_to_wait = change, _TEXTS_TO_A_CHANGE
            messages.append(_message("changed"))
        if told_text != (progress := (change, run.note.deltas)):
            texts = {
                (turn.index, part): getattr(turn, part)
                for turn in run.turns
                if is_streaming(run, turn)
                for part in ("thinking", "text")
            }
            for (turn, part), text in texts.items():
                if text != (before := sent.get((turn, part), "")):
                    append = bool(before) and text.startswith(before)
                    news = text[len(before) :] if append else text
                    messages.append(
                        _message("text", turn=turn, part=part, text=news, append=append)
                    )
            told_text, sent = progress, texts
        if messages:
            yield b"".join(messages)
        await asyncio.sleep(_TEXT_PAUSE_S)
    yield _message("end")
