"""An OpenAI-compatible endpoint. Any number of uvicorn workers can serve it.

It checks nobody's identity. A real service would, before it starts or streams a run.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field, PositiveInt
from starlette.background import BackgroundTask

from pyobserver.control import Control
from pyobserver.integrations.web import EventStream

events, control = EventStream("engine"), Control("engine")


class Part(BaseModel):
    text: str


class Message(BaseModel):
    content: str | list[Part] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return " ".join(part.text for part in self.content)
        return self.content or ""


class Completion(BaseModel):
    messages: list[Message] = Field(min_length=1)
    stream: Literal[True]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    user: str = ""


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with events:
        yield


app = FastAPI(lifespan=lifespan)


async def start_run(asked: Completion) -> str:
    try:
        reader, writer = await asyncio.open_unix_connection("engine.sock")
    except OSError:
        raise HTTPException(503, "the engine is not running") from None
    with contextlib.closing(writer):
        limit = asked.max_completion_tokens or asked.max_tokens or 16
        work = {"prompt": asked.messages[-1].text(), "max_tokens": limit, "user": asked.user}
        writer.write(json.dumps(work).encode())
        writer.write_eof()
        return (await reader.read()).decode()


async def cancel(run_id: str) -> None:
    """Cancelling a run that has ended does nothing, so this can follow every response."""
    await control.acancel(run_id, by="web", reason="the client left")


@app.post("/v1/chat/completions")
async def complete(asked: Completion, request: Request) -> Response:
    run_id = await start_run(asked)
    response = await events.response(request, run_id=run_id, format="openai-chat")
    response.headers["x-run-id"] = run_id
    response.background = BackgroundTask(cancel, run_id)
    return response


@app.get("/v1/runs/{run_id}")
async def replay(run_id: str, request: Request) -> Response:
    """Stream any stored run from its start. The engine's hub says where its journal is."""
    return await events.response(request, run_id=run_id, format="openai-chat")
