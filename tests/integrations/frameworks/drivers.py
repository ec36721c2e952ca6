"""The same agent, written for each integration.

A driver is made with a host (or None, to run unobserved), a wire format and async tools, and is
awaited with a prompt. Clients find the loopback server through the environment.
"""

import asyncio
import json
from dataclasses import dataclass, field

from pyobserver.integrations import observe_client
from pyobserver.streams import aread_sse, read_reply
from tests.support import require

NAME = "test-model"


async def fetch(url: str, ms: int) -> str:
    """Fetch a page."""
    await asyncio.sleep(ms / 1000)
    return f"page {url}"


async def mul(x: int, y: int) -> int:
    """Multiply."""
    return x * y


async def lookup(key: str) -> str:
    """Look a key up."""
    raise KeyError(key)


def sdk_client(wire, *, sync=False, retries=0, http_client=None):
    sdk = require("anthropic" if wire == "anthropic" else "openai")
    name = ("" if sync else "Async") + ("Anthropic" if wire == "anthropic" else "OpenAI")
    return getattr(sdk, name)(max_retries=retries, http_client=http_client)


def resource(client, wire, prompt):
    """The part of a client that calls the model, and the arguments of a call."""
    messages = [{"role": "user", "content": prompt}]
    if wire == "anthropic":
        return client.messages, {"model": NAME, "messages": messages, "max_tokens": 99}
    if wire == "chat":
        return client.chat.completions, {"model": NAME, "messages": messages}
    return client.responses, {"model": NAME, "input": messages}


@dataclass
class Driver:
    host: object
    wire: str = "responses"
    tools: list = field(default_factory=lambda: [fetch, mul, lookup])
    retries: int = 0  # of the HTTP client
    options: dict = field(default_factory=dict)  # of the integration
    system: str | None = None  # for the frameworks
    http_client: object = None

    def __post_init__(self):
        self.client = sdk_client(self.wire, retries=self.retries, http_client=self.http_client)
        self.set_up()

    def set_up(self):
        pass

    def run(self, prompt, stream=True):
        return self.finish(self(prompt, stream))

    def finish(self, work):
        async def main():
            async with self.client:
                return await work

        return asyncio.run(main())


class ByHand(Driver):
    """The reference: a loop on the host's own handles and `read_sse`."""

    async def __call__(self, prompt, stream=True):
        api, arguments = resource(self.client, self.wire, prompt)
        with self.host.run() as run:
            while True:
                with run.turn(prompt) as turn:
                    request = api.with_streaming_response.create(**arguments, stream=stream)
                    async with request as response:
                        if stream:
                            reply = await aread_sse(response.iter_bytes(), turn)
                        else:
                            reply = read_reply(await response.read(), turn)
                    await asyncio.gather(*(self.call(turn, call) for call in reply.tool_calls))
                if not reply.tool_calls:
                    return
                prompt = ""

    async def call(self, turn, call):
        tool = next(tool for tool in self.tools if tool.__name__ == call.name)
        with turn.tool(call.name, call.input, call_id=call.call_id) as handle:
            handle.result(await tool(**call.input))


class Client(Driver):
    def set_up(self):
        if self.host:
            observe_client(self.client, self.host, **self.options)

    async def __call__(self, prompt, stream=True):
        if not self.host:
            return await self.loop(prompt, stream)
        with self.host.run():
            await self.loop(prompt, stream)

    async def loop(self, prompt, stream):
        api, arguments = resource(self.client, self.wire, prompt)
        while True:
            reply = await api.create(**arguments, stream=stream)
            items = [item async for item in reply] if stream else [reply]
            if '"call_' not in json.dumps([item.to_dict(warnings=False) for item in items]):
                return
            history = arguments.get("messages") or arguments["input"]
            history.append({"role": "tool", "content": "done"})


class LangChain(Driver):
    def set_up(self):
        module = require("pyobserver.integrations.langchain")
        self.handler = self.host and module.ObserverCallbackHandler(self.host, **self.options)
        self.config = {"callbacks": [self.handler] if self.host else []}
        middleware = require("langchain.agents.middleware")

        @middleware.wrap_tool_call
        async def go_on(request, handler):
            try:
                return await handler(request)
            except KeyError:
                message = require("langchain_core.messages").ToolMessage
                return message("It went wrong.", tool_call_id=request.tool_call["id"])

        create_agent = require("langchain.agents").create_agent
        self.agent = create_agent(
            self.model(), self.tools, middleware=[go_on], system_prompt=self.system
        )

    def model(self, name=NAME, **options):
        if self.wire == "anthropic":
            kind = require("langchain_anthropic").ChatAnthropic
        else:
            kind = require("langchain_openai").ChatOpenAI
            options["use_responses_api"] = self.wire == "responses"
            options["http_async_client"] = self.client._client  # closed with the test's loop
        return kind(model=name, max_retries=self.retries, **options)

    async def __call__(self, prompt, stream=True):
        input = {"messages": [prompt]}
        if not stream:
            return await self.agent.ainvoke(input, self.config)
        async for _ in self.agent.astream(input, self.config, stream_mode="messages"):
            pass


class Agents(Driver):
    def set_up(self):
        agents = require("agents")
        module = require("pyobserver.integrations.openai_agents")
        self.runner = (
            module.ObservedRunner(self.host, **self.options) if self.host else agents.Runner
        )
        is_chat = self.wire == "chat"
        kind = agents.OpenAIChatCompletionsModel if is_chat else agents.OpenAIResponsesModel
        tools = [agents.function_tool(tool) for tool in self.tools]
        self.agent = agents.Agent(
            name="main", model=kind(NAME, self.client), tools=tools, instructions=self.system
        )

    async def __call__(self, prompt, stream=True):
        if not stream:
            return await self.runner.run(self.agent, prompt)
        async for _ in self.runner.run_streamed(self.agent, prompt).stream_events():
            pass


class PydanticAI(Driver):
    def set_up(self):
        pydantic_ai = require("pydantic_ai")
        module = require("pyobserver.integrations.pydantic_ai")

        class GoOn(require("pydantic_ai.capabilities").AbstractCapability):
            async def on_tool_execute_error(self, ctx, *, error, **_):
                if not isinstance(error, KeyError):
                    raise error
                return "It went wrong."

        self.observing = [module.ObserverCapability(self.host, **self.options)] if self.host else []
        self.agent = pydantic_ai.Agent(
            self.model(),
            name="main",
            tools=self.tools,
            instructions=self.system,
            capabilities=[*self.observing, GoOn()],
        )

    def model(self, name=NAME):
        if self.wire == "anthropic":
            provider = require("pydantic_ai.providers.anthropic").AnthropicProvider
            kind = require("pydantic_ai.models.anthropic").AnthropicModel
            return kind(name, provider=provider(anthropic_client=self.client))
        provider = require("pydantic_ai.providers.openai").OpenAIProvider
        models = require("pydantic_ai.models.openai")
        kind = models.OpenAIChatModel if self.wire == "chat" else models.OpenAIResponsesModel
        return kind(name, provider=provider(openai_client=self.client))

    async def __call__(self, prompt, stream=True):
        async def read(ctx, events):
            async for _ in events:
                pass

        return await self.agent.run(prompt, event_stream_handler=read if stream else None)


FRAMEWORKS = [LangChain, Agents, PydanticAI]
INTEGRATIONS = [Client, *FRAMEWORKS]
WIRES = [
    (driver, wire)
    for driver in INTEGRATIONS
    for wire in ("chat", "responses", "anthropic")
    if (driver, wire) != (Agents, "anthropic")
]
