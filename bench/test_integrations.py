"""What observing adds to a streamed call through an SDK's client, and to a LangChain token.

Also what a long conversation stores when its requests are reported.
"""

import tempfile
import uuid
from pathlib import Path

from pyobserver import EventHub, EventLedgerObserver, ObserverHost
from pyobserver.integrations import observe_client
from tests.integrations.frameworks.scripted import Say, chat
from tests.model_server import sse
from tests.support import require

TOKENS = 1000


def test_an_observed_client(race):
    openai, httpx = require("openai"), require("httpx2")
    body = sse(*chat(Say((" word",) * TOKENS))[1], done=True)

    def reader(observe):
        # With no socket, nothing but the SDK's own work hides ours.
        transport = httpx.MockTransport(lambda request: httpx.Response(200, content=iter([body])))
        http_client = httpx.Client(transport=transport)
        client = openai.OpenAI(api_key="-", base_url="http://127.0.0.1", http_client=http_client)
        create = observe(client).chat.completions.create

        def read():
            for _ in create(model="m", messages=[], stream=True):
                pass

        return read

    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        race(
            "read a chunk through observe_client, into a hub",
            reader(lambda client: observe_client(client, host)),
            {"the openai SDK alone": reader(lambda client: client)},
            per=TOKENS,
            targets={"the openai SDK alone": 1.1},
        )


def test_the_bytes_of_a_conversation(race, tmp_path):
    openai, httpx = require("openai"), require("httpx2")
    reply = chat(Say((" word",) * 50))[0]
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json=reply))

    def kilobytes(turns):
        host, folder = ObserverHost(), Path(tempfile.mkdtemp(dir=tmp_path))
        http_client = httpx.Client(transport=transport)
        client = openai.OpenAI(api_key="-", base_url="http://127.0.0.1", http_client=http_client)
        create = observe_client(client, host, requests=True).chat.completions.create
        # With no system prompt or tools, nothing that is stored once flatters the ratio.
        messages = []
        with client, EventLedgerObserver(folder) as ledger:
            host.register(ledger)
            with host.run():
                for index in range(turns):
                    messages.append({"role": "user", "content": f"Question {index}:" + " why" * 50})
                    answer = create(model="m", messages=messages).choices[0].message
                    messages.append({"role": "assistant", "content": answer.content})
        stored = (folder / "events.jsonl").read_bytes()
        assert stored.count(b'"kind":"request"') == turns
        return len(stored) / 1000

    race(
        "a conversation of 200 turns in a ledger, with `requests=True`",
        lambda: kilobytes(200),
        {"itself with 20 turns": lambda: kilobytes(20)},
        unit="kB",
        targets={"itself with 20 turns": 12},
        rounds=1,
        warm_up=False,
    )


def test_a_langchain_token(race):
    callbacks = require("langchain_core.callbacks")
    message = require("langchain_core.messages").AIMessageChunk(content=" word")
    chunk = require("langchain_core.outputs").ChatGenerationChunk(message=message)
    handler_type = require("pyobserver.integrations.langchain").ObserverCallbackHandler

    def streamer(handler):
        def stream():
            manager = callbacks.CallbackManager([handler])
            (call,) = manager.on_llm_start({}, ["Hi"], run_id=uuid.uuid4())
            for _ in range(TOKENS):
                call.on_llm_new_token(" word", chunk=chunk)
            call.on_llm_error(GeneratorExit())

        return stream

    host = ObserverHost()
    with EventHub() as hub:
        host.register(hub)
        race(
            "pass a LangChain token to a handler, into a hub",
            streamer(handler_type(host)),
            {"a handler that does nothing": streamer(callbacks.BaseCallbackHandler())},
            per=TOKENS,
        )
