"""What LangChain and pydantic-ai drop of a reply, and only its bytes tell."""

import contextlib
import json

import pytest

from pyobserver import ObserverHost, ResponseContext, StreamFailureContext
from pyobserver.testing import EventLog
from tests.integrations.frameworks.checks import assert_well_formed, turn_outcomes
from tests.integrations.frameworks.drivers import LangChain, PydanticAI, sdk_client
from tests.integrations.frameworks.scripted import anthropic, chat, responses
from tests.integrations.frameworks.test_replies import BILL, HELLO, bills, each_manner, ends
from tests.model_server import aws_frames, sse
from tests.support import require

each_driver = pytest.mark.parametrize("driver", [LangChain, PydanticAI])
DONE = b"data: [DONE]\n\n"
ERROR = {"code": 502, "message": "boom"}


def up_to_the_text(wire):
    events = {"chat": chat, "responses": responses, "anthropic": anthropic}[wire](HELLO)[1]
    return events[: 1 + next(n for n, event in enumerate(events) if '"lo"' in json.dumps(event))]


def errors(log):
    return " ".join(one.error for one in log.of(StreamFailureContext))


@each_driver
@pytest.mark.parametrize("wire", ["chat", "responses", "anthropic"])
def test_a_stream_that_broke_off_is_a_failure(driver, wire, model, host, log):
    model.queue(sse(*up_to_the_text(wire)))
    with contextlib.suppress(Exception):  # some versions raise, and some go on
        driver(host, wire).run("Hi")
    assert ends(log) == ["failure"]
    assert [(one.text, one.stop_reason) for one in log.of(ResponseContext)] == [("Hello", "error")]
    assert turn_outcomes(log) != ["ok"]
    assert_well_formed(log)


@each_driver
def test_a_server_that_gives_no_finish_reason_succeeds_by_its_done(driver, model, host, log):
    model.queue(sse(*up_to_the_text("chat"), done=True))
    driver(host, "chat").run("Hi")
    assert (ends(log), turn_outcomes(log)) == (["success"], ["ok"])


@each_driver
def test_a_second_message_in_place_of_the_first_is_a_failure(driver, model, host, log):
    start, *rest = anthropic(HELLO)[1]
    second = start | {"message": start["message"] | {"id": "another"}}
    model.queue(sse(*up_to_the_text("anthropic"), second, *rest))
    driver(host, "anthropic").run("Hi")
    assert "another message began" in errors(log)


@each_driver
@pytest.mark.parametrize(
    "said",
    [
        f"error: {json.dumps(ERROR)}\n\n".encode(),
        f"event: error\ndata: {json.dumps(ERROR)}\n\n".encode(),
        sse({"object": "error", **ERROR}),
        sse(chat(HELLO)[1][-2] | {"x_groq": {"error": "boom"}}),
    ],
    ids=["llama.cpp", "event", "vLLM", "Groq"],
)
def test_an_error_that_the_sdk_passes_over_is_a_failure(driver, said, model, host, log):
    model.queue(sse(*up_to_the_text("chat")) + said + DONE)
    with contextlib.suppress(Exception):
        driver(host, "chat").run("Hi")
    assert ends(log) == ["failure"]
    assert "boom" in errors(log)


@each_driver
@each_manner
@pytest.mark.parametrize(
    "fields", [{"native_finish_reason": "MALFORMED_FUNCTION_CALL"}, {"error": ERROR}], ids=str
)
def test_a_failure_in_a_field_of_the_choice_counts(driver, stream, fields, model, host, log):
    whole, events = chat(HELLO)
    (events[-2] if stream else whole)["choices"][0] |= fields
    model.queue(sse(*events, done=True) if stream else whole)
    driver(host, "chat").run("Hi", stream)
    assert (ends(log), turn_outcomes(log), bills(log)) == (["failure"], ["StreamError"], [BILL])


@each_driver
def test_the_usage_in_an_errors_chunk_is_kept(driver, model, host, log):
    *text, _, usage = chat(HELLO)[1]
    model.queue(sse(*text, usage | {"error": ERROR}, done=True))
    with pytest.raises(Exception, match="boom"):
        driver(host, "chat").run("Hi")
    assert (ends(log), bills(log)) == (["failure"], [BILL])


@each_driver
def test_the_input_of_a_stream_that_anthropic_gave_up_is_billed(driver, model, host, log):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    model.queue(sse(*up_to_the_text("anthropic"), overloaded))
    with pytest.raises(Exception, match="Overloaded"):
        driver(host, "anthropic").run("Hi")
    assert [read for read, _ in bills(log)] == [20]


def test_a_streams_compaction_and_advisor_are_billed(model, host, log):
    events = anthropic(HELLO)[1]
    uncached = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    events[-2]["usage"]["iterations"] = [
        {"type": "compaction", "input_tokens": 1000, "output_tokens": 100, **uncached},
        {"type": "advisor_message", "model": "wise", "input_tokens": 200, "output_tokens": 20},
        {"type": "message", "input_tokens": 20, "output_tokens": 7, **uncached},
    ]
    model.queue(sse(*events))
    LangChain(host, "anthropic").run("Hi")
    assert (ends(log), bills(log)) == (["success"], [(1020, 107), (200, 20)])


@each_driver
def test_a_reply_that_only_the_framework_can_read_is_no_failure(driver, model, host, log):
    whole = responses(HELLO)[0]
    del whole["object"]
    model.queue(whole)
    driver(host).run("Hi", stream=False)
    assert (ends(log), bills(log)) == (["success"], [BILL])


def test_streams_that_are_read_in_turn_keep_their_own_ends(model, host, log):
    driver = LangChain(host, "chat")
    model.queue(sse(*up_to_the_text("chat")))
    model.queue(sse(*chat(HELLO)[1], done=True))
    cut, whole = (driver.model().stream("Hi", driver.config) for _ in range(2))
    next(cut)
    list(whole)
    list(cut)
    assert ends(log) == ["success", "failure"]


def test_a_request_that_the_reader_makes_meanwhile_is_not_the_models(model, host, log):
    driver = LangChain(host, "chat")
    model.queue(sse(*chat(HELLO)[1], done=True))
    model.queue(sse(*up_to_the_text("chat")))
    stream = driver.model().stream("Hi", driver.config)
    next(stream)
    with sdk_client("chat", sync=True) as client:
        list(client.chat.completions.create(model="m", messages=[], stream=True))
    list(stream)
    assert ends(log) == ["success"]


@pytest.mark.filterwarnings("ignore:.*(v3|beta|experimental)")
def test_a_cut_is_heard_under_langchains_third_protocol(model, host, log):
    driver = LangChain(host, "chat")
    model.queue(sse(*up_to_the_text("chat")))
    list(driver.agent.stream_events({"messages": ["Hi"]}, driver.config, version="v3"))
    assert ends(log) == ["failure"]


def test_each_of_two_hosts_hears_the_cut(model, host, log):
    other, other_log = ObserverHost(), EventLog()
    other.register(other_log)
    driver = LangChain(host, "chat")
    driver.config["callbacks"].append(type(driver.handler)(other))
    model.queue(sse(*up_to_the_text("chat")))
    driver.run("Hi")
    assert ends(log) == ends(other_log) == ["failure"]


def test_a_model_of_the_users_own_is_taken_at_its_word(model, host, log):
    config = LangChain(host).config

    class Own(require("langchain_core.language_models").SimpleChatModel):
        _llm_type = "own"

        def _call(self, *args, **options):
            with sdk_client("chat", sync=True) as client:
                list(client.chat.completions.create(model="m", messages=[], stream=True))
            return "I managed without it."

    model.queue(sse(*up_to_the_text("chat")))
    Own().invoke("Hi", config)
    assert (len(model.requests), ends(log)) == (1, ["success"])


@pytest.mark.parametrize(
    ("kind", "end"),
    [
        ("fake", "success"),
        ("amazon_bedrock_converse_chat", "failure"),
        ("chat-google-generative-ai", "failure"),
    ],
)
def test_only_a_model_that_always_gives_a_reason_fails_without_one(kind, end, host, log):
    class Model(require("langchain_core.language_models").GenericFakeChatModel):
        @property
        def _llm_type(self):
            return kind

    handler = require("pyobserver.integrations.langchain").ObserverCallbackHandler(host)
    list(Model(messages=iter(["Hello"])).stream("Hi", {"callbacks": [handler]}))
    assert ends(log) == [end]


def test_the_failure_of_a_model_that_was_given_up_is_not_its_successors(model, host, log):
    driver = PydanticAI(host, "chat")
    spare = require("pydantic_ai.models.test").TestModel(call_tools=[])
    driver.agent.model = require("pydantic_ai.models.fallback").FallbackModel(driver.model(), spare)
    model.queue(sse({"error": ERROR}, done=True))
    driver.run("Hi")
    assert ends(log) == ["failure", "success"]


@pytest.mark.parametrize("end", ["success", "failure"])
def test_a_stream_of_bedrock_needs_its_message_stop(end, model, host, log):
    driver = PydanticAI(host)
    client = require("boto3").client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=model.url,
        aws_access_key_id="test",
        aws_secret_access_key="test",
    )
    provider = require("pydantic_ai.providers.bedrock").BedrockProvider(bedrock_client=client)
    kind = require("pydantic_ai.models.bedrock").BedrockConverseModel
    driver.agent.model = kind("us.amazon.nova-micro-v1:0", provider=provider)
    events = [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Hello"}}},
        {"messageStop": {"stopReason": "end_turn"}},
    ]
    model.queue(aws_frames(*events[: 3 if end == "success" else 2]))
    with contextlib.closing(client):
        driver.run("Hi")
    assert ends(log) == [end]
