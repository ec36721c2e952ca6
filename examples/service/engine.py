"""An engine that steps up to 256 requests at once. Its "model" repeats the prompt.

Requests come in on a Unix socket. Tokens leave only through the hub, and cancellations come back
through the hub's control.
"""

import asyncio
import json
import signal
import zlib
from dataclasses import dataclass

import numpy as np

from pyobserver import EventHub, ObserverHost, ResponseContext, Run, Turn

BATCH = 256
STEP_S = 0.005


@dataclass
class Request:
    run: Run
    turn: Turn
    prompt: list[str]
    max_tokens: int
    made: int = 0

    def token(self, index: int) -> str:
        return f" {self.prompt[index % len(self.prompt)]}"

    def is_over(self) -> bool:
        return self.made >= self.max_tokens or self.run.cancel_token.cancelled

    def finish(self) -> None:
        if self.made >= self.max_tokens:
            text = "".join(map(self.token, range(self.made)))
            self.turn.emit(ResponseContext(self.turn.index, text, stop_reason="length"))
        self.turn.usage(len(self.prompt), self.made, model="echo")
        self.run.end()  # If the run's cancel token is cancelled, the run ends as cancelled.


def step(host: ObserverHost, batch: list[Request]) -> None:
    deltas = [request.token(request.made) for request in batch]
    token_ids = np.array([zlib.crc32(ascii(text).encode()) % 50_000 for text in deltas], np.int32)
    logprobs = np.full(len(batch), -0.25, np.float32)
    host.text_batch([one.turn for one in batch], deltas, token_ids=token_ids, logprobs=logprobs)
    for request in batch:
        request.made += 1


async def serve(host: ObserverHost) -> None:
    requests: list[Request] = []

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        asked = json.loads(await reader.read())
        run = host.run(session_id=asked["user"])
        words = asked["prompt"].split() or ["..."]
        requests.append(Request(run, run.turn(asked["prompt"]), words, asked["max_tokens"]))
        writer.write(run.id.encode())
        writer.close()

    stopping = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with await asyncio.start_unix_server(admit, "engine.sock", backlog=2048):
        print("ready", flush=True)
        while not stopping.is_set():
            going_on = []
            for request in requests:
                if request.is_over():
                    request.finish()
                else:
                    going_on.append(request)
            requests[:] = going_on
            step(host, requests[:BATCH])
            await asyncio.sleep(STEP_S)
    for request in requests:
        request.run.cancel_token.cancel(by="engine", reason="it is shutting down")
        request.finish()


if __name__ == "__main__":
    with EventHub(name="engine", journal="journal", control=True) as hub:
        host = ObserverHost()
        host.register(hub)
        asyncio.run(serve(host))
