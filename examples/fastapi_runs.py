"""Start a run in one worker, and stream it from any.

    uvicorn examples.fastapi_runs:app --workers 4 --timeout-graceful-shutdown 5
    curl localhost:8000/runs --json '{"prompt": "one two three"}'
    curl -N localhost:8000/runs/RUN_ID/events

The model is a stand-in that repeats the words of the prompt.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, Field

from pyobserver import (
    EventHub,
    ObserverHost,
    Run,
    RunEndContext,
    RunEvicted,
    RunNotFound,
    TextDeltaContext,
)
from pyobserver.integrations.web import EventStream

HUB = "fastapi-runs"

host = ObserverHost()
events = EventStream(HUB)
agents: set[asyncio.Task[None]] = set()


class Question(BaseModel):
    prompt: str
    seconds_per_token: float = Field(default=0.05, ge=0, le=10)


@contextlib.asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # Each worker publishes into its own ring under the same hub name, and reads the rings of all
    # workers.
    with EventHub(name=HUB) as hub:
        host.register(hub)
        async with events:
            yield
            for agent in agents:
                agent.cancel()
            await asyncio.gather(*agents, return_exceptions=True)


app = FastAPI(lifespan=lifespan)


async def answer(run: Run, question: Question) -> None:
    with run, run.turn(question.prompt) as turn:
        for word in question.prompt.split():
            await asyncio.sleep(question.seconds_per_token)
            turn.text(f"{word} ")


@app.post("/runs", status_code=201)
async def start_run(question: Question) -> dict[str, object]:
    # The run starts before the reply leaves, so no worker can be asked for it too early.
    run = host.run()
    agent = asyncio.create_task(answer(run, question))
    agents.add(agent)
    agent.add_done_callback(agents.discard)
    return {"run_id": run.id, "worker": os.getpid()}


@app.get("/runs/{run_id}/events")
async def stream_run(run_id: str, request: Request) -> Response:
    # Here a real app checks that the run is this user's.
    response = await events.response(request, run_id=run_id)
    response.headers["x-worker"] = str(os.getpid())
    return response


@app.get("/runs/{run_id}")
async def await_run(run_id: str) -> dict[str, object]:
    """Wait for the run to end, and return its whole text. This reads the RunFeed directly."""
    words, missed, outcome = [], 0, {}
    try:
        async for seen in events.feed.stream(run_id):
            missed += seen.missed
            match seen.event:
                case TextDeltaContext(delta=delta):
                    words.append(delta)
                case RunEndContext(success=success, error=error):
                    outcome = {"success": success, "error": error}
    except RunNotFound as error:
        raise HTTPException(404, str(error)) from None
    except RunEvicted as error:
        raise HTTPException(410, str(error)) from None
    return {"text": "".join(words), "missed": missed, **outcome}
