"""The three real clients behind one face: what each shows its user of a response."""

import json
import shutil
import ssl
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pyobserver.encoders import encode
from tests.support import require, unavailable

CLIENTS = Path(__file__).parent / "clients"
QUESTION = [{"id": "u1", "role": "user", "content": "Hello"}]


@dataclass
class Shown:
    """`to_run` has each call that the client would run, as (name, input)."""

    text: str
    thinking: str
    to_run: list
    error: str | None
    finish_reason: str | None
    usage: tuple
    raw: dict = field(repr=False)


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


class Node:
    """One process for all tests, since loading the clients takes a second."""

    def __init__(self):
        if not shutil.which("node") or not (CLIENTS / "node_modules").is_dir():
            unavailable("needs Node, and `npm ci` in tests/encoders/clients")
        self._process = None

    def run(self, job, then=None):
        if self._process is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen(["node", CLIENTS / "read.mjs"], **pipes)
        try:
            job = {name: value for name, value in job.items() if value is not None}
            self._process.stdin.write(json.dumps(job).encode() + b"\n")
            self._process.stdin.flush()
            while "reached" in (result := json.loads(self._process.stdout.readline())):
                then()
        except BaseException:
            # It may be in the middle of this job, and would give its result to the next test.
            self.close()
            raise
        assert result["warnings"] == []
        return result

    def close(self):
        if process := self._process:
            self._process = None
            with process:
                process.kill()


class Reader:
    def read(self, events, request=None, **options):
        """What the client makes of the encoded events."""
        body = b"".join(encode(events, self.format, request=request))
        assert b"\r" not in body
        return self.read_body(body, **options)


class NodeReader(Reader):
    def __init__(self, node):
        self._node = node

    def read_body(self, body, messages=QUESTION, **options):
        job = {"format": self.format, "body": body.decode(), "messages": messages, **options}
        return self.show(self._node.run(job))

    def ask(self, url, *, then=None, **options):
        """Ask a server. At the text `at`, call `then`, or with `drop` lose the connection."""
        job = {"format": self.format, "url": url, "messages": QUESTION, "session": "s1", **options}
        return self.show(self._node.run(job, then))


class AgUi(NodeReader):
    format, path = "ag-ui", "/agent"

    def read_body(self, body, **options):
        pydantic, core = require("pydantic"), require("ag_ui.core")
        if not hasattr(AgUi, "_event"):
            AgUi._event = pydantic.TypeAdapter(core.Event)
        for frame in body.split(b"\n\n")[:-1]:
            event = self._event.validate_python(json.loads(frame.removeprefix(b"data: ")))
            assert not event.model_extra
        shown = super().read_body(body, **options)
        assert "thrown" not in shown.raw
        return shown

    def show(self, raw):
        def content(role):
            return "".join(one.get("content", "") for one in raw["messages"] if one["role"] == role)

        last = raw["events"][-1] if raw["events"] else {}
        outcome, metadata = last.get("outcome", {}), last.get("metadata", {})
        calls = {c["id"]: c["function"] for m in raw["messages"] for c in m.get("toolCalls", ())}
        pending = [calls[call_id] for call_id in outcome.get("pendingToolCallIds", ())]
        [usage] = last.get("usage", [{}])
        return Shown(
            content("assistant"),
            content("reasoning"),
            [(call["name"], parsed(call["arguments"])) for call in pending],
            raw.get("thrown") or last.get("message") or metadata.get("error"),
            metadata["finishReason"] if outcome.get("type") == "success" else None,
            (usage.get("inputTokens"), usage.get("outputTokens")),
            raw,
        )


class AiSdk(NodeReader):
    format, path = "ai-sdk", "/api/chat"

    def show(self, raw):
        replies = [one for one in raw["messages"] if one["role"] == "assistant"]
        raw["parts"] = parts = [part for one in replies for part in one["parts"]]
        usage = replies[-1].get("metadata", {}).get("usage", {}) if replies else {}
        assert raw["chatStatus"] == ("error" if "error" in raw else "ready")
        return Shown(
            "".join(part["text"] for part in parts if part["type"] == "text"),
            "".join(part["text"] for part in parts if part["type"] == "reasoning"),
            [(call["toolName"], call["input"]) for call in raw["toRun"]],
            raw.get("error"),
            raw.get("finishReason", "").replace("-", "_") or None,
            (usage.get("inputTokens"), usage.get("outputTokens")),
            raw,
        )


class OpenAiChat(Reader):
    format, path = "openai-chat", "/v1"

    def __init__(self):
        self._openai, self._http = require("openai"), require("httpx2")

    def read_body(self, body):
        headers = {"content-type": "text/event-stream"}
        reply = self._http.MockTransport(
            lambda request: self._http.Response(200, headers=headers, content=body)
        )
        return self.ask("http://model.test/v1", transport=reply)

    def ask(self, url, *, at=None, then=None, drop=False, again=False, transport=None, **options):
        # Loading the certificates for each client would take longer than its test.
        settings = {"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "trust_env": False}
        http = self._http.Client(transport=transport, **settings)
        state = require("openai.lib.streaming.chat").ChatCompletionStreamState()
        chunks, error = [], None
        with self._openai.OpenAI(base_url=url, api_key="k", max_retries=0, http_client=http) as sdk:
            stream = sdk.chat.completions.create(
                model="m", messages=QUESTION, stream=True, **options
            )
            try:
                for chunk in stream:
                    # The SDK itself builds its objects without checking them.
                    chunks.append(type(chunk).model_validate(chunk.to_dict()))
                    state.handle_chunk(chunk)
                    if at and at in state.current_completion_snapshot.choices[0].message.content:
                        if drop:
                            break
                        at = then() and None
            except self._openai.APIError as raised:
                error = raised
        raw = {"chunks": chunks, "error": error, "headers": stream.response.headers}
        if not chunks:
            return Shown("", "", [], error.message, None, (None, None), raw)
        raw["completion"] = completion = state.current_completion_snapshot
        [choice], usage = completion.choices, completion.usage
        calls = [call.function for call in choice.message.tool_calls or ()]
        return Shown(
            choice.message.content,
            getattr(choice.message, "reasoning_content", ""),
            [(call.name, parsed(call.arguments)) for call in calls],
            error and error.message,
            choice.finish_reason,
            (usage.prompt_tokens, usage.completion_tokens) if usage else (None, None),
            raw,
        )
