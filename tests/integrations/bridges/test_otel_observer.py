# ruff: noqa: E402
import dataclasses
import json
import math

import pytest

import pyobserver as p
from tests.samples import EVERY_KIND
from tests.support import ROOT, require, shared

require("opentelemetry.sdk")

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from pyobserver.integrations.otel import OpenTelemetryObserver, names

MS = 1_000_000


class Scene:
    """An observer, and what it exported. `play` gives event number n the time n ms."""

    def __init__(self, **options):
        self._spans, self._metrics = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._spans))
        meters = MeterProvider([self._metrics], shutdown_on_exit=False)
        self.observer = OpenTelemetryObserver(self.tracers, meters, **options)
        self._seq = 0

    def play(self, *events, run="r", producer="p", missed=0):
        for event in events:
            self._seq += 1
            event = event.__replace__(run_id=run)
            seen = p.ObservedEvent(event, producer, self._seq, self._seq * MS, missed)
            p.deliver([seen], self.observer, raise_errors=True)
            missed = 0
        return self

    def spans(self, prefix=""):
        return [span for span in self._spans.get_finished_spans() if span.name.startswith(prefix)]

    def outline(self, prefix=""):
        return [
            (s.name, s.start_time / MS, s.end_time / MS, s.attributes.get("error.type"))
            for s in self.spans(prefix)
        ]

    def points(self, name):
        data = self._metrics.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return [point for one in found if one.name == name for point in one.data.data_points]


START, TURN = p.RunStartContext(), p.TurnStartContext(0, query="q")
DELTA, TURN_END, END = p.TextDeltaContext(0, "a"), p.TurnEndContext(0, True), p.RunEndContext(True)


def test_our_names_are_those_of_the_conventions():
    attributes = require("opentelemetry.semconv._incubating.attributes.gen_ai_attributes")
    metrics = require("opentelemetry.semconv._incubating.metrics.gen_ai_metrics")
    errors = require("opentelemetry.semconv.attributes.error_attributes")
    theirs = vars(attributes) | vars(metrics)
    ours = {key: value for key, value in vars(names).items() if key.startswith("GEN_AI_")}
    assert len(ours) > 20
    assert ours == {key: theirs[key] for key in ours}
    for key in ("CHAT", "EXECUTE_TOOL", "INVOKE_AGENT"):
        assert getattr(names, key) == attributes.GenAiOperationNameValues[key].value
    assert (errors.ERROR_TYPE, errors.ErrorTypeValues.OTHER.value) == (
        names.ERROR_TYPE,
        names.OTHER,
    )


def test_a_recorded_stream_makes_one_model_call_under_the_callers_span():
    from pyobserver.streams import read_sse

    scene, host = Scene(content=True, provider="anthropic"), p.ObserverHost(raise_errors=True)
    host.register(scene.observer)
    body = shared("streams", "anthropic", "opus_4_7-messages_streaming_tools_smoke-0.sse")
    with scene.tracers.get_tracer("app").start_as_current_span("request"):  # noqa: SIM117
        with host.run(session_id="s1") as run, run.turn("q") as turn:
            response = read_sse([body.read_bytes()], turn)
    chat, agent, request = scene.spans()
    assert (chat.parent, agent.parent) == (agent.context, request.context)
    assert (chat.name, chat.kind.name) == (f"chat {response.model}", "CLIENT")
    assert chat.attributes["gen_ai.response.finish_reasons"] == (response.stop_reason,)
    assert chat.attributes["gen_ai.conversation.id"] == "s1"
    assert chat.attributes["gen_ai.provider.name"] == "anthropic"
    [message] = json.loads(chat.attributes["gen_ai.output.messages"])
    calls = [part["arguments"] for part in message["parts"] if part["type"] == "tool_call"]
    assert calls == [call.input for call in response.tool_calls] != []


def test_without_a_stream_event_the_deltas_give_the_times():
    scene = Scene().play(START, TURN, DELTA, DELTA, p.UsageContext(0, None, 2), TURN_END, END)
    assert scene.outline() == [("chat", 2, 4, None), ("invoke_agent", 1, 7, None)]
    assert scene.points("gen_ai.client.operation.time_to_first_chunk")[0].sum == 0.001
    [tokens] = scene.points("gen_ai.client.token.usage")
    assert (tokens.attributes["gen_ai.token.type"], tokens.sum) == ("output", 2)


def test_each_attempt_is_a_span_with_its_own_usage():
    failure, success = p.StreamFailureContext(0, "Overloaded: later"), p.StreamContext(0)
    first = DELTA, failure, p.UsageContext(0, 5, 1), p.AttemptResetContext(0)
    scene = Scene().play(START, TURN, *first, DELTA, success, p.UsageContext(0, 5, 9), TURN_END)
    assert scene.outline() == [("chat", 2, 4, "Overloaded"), ("chat", 6, 8, None)]
    assert [s.attributes["gen_ai.usage.output_tokens"] for s in scene.spans()] == [1, 9]


def test_a_second_call_in_a_turn_starts_after_its_tool():
    tool = p.ToolPreContext(0, "c", "t"), p.ToolPostContext(0, "c", "t")
    reply = p.ResponseContext(0, "a")
    scene = Scene().play(START, TURN, reply, *tool, reply, TURN_END)
    assert scene.outline("chat") == [("chat", 2, 3, None), ("chat", 5, 6, None)]


def test_a_tools_error_is_not_the_models_and_its_text_is_content():
    result = p.ToolPostContext(0, "c", "t", output="KeyError: 'private'", is_error=True)
    failed = p.TurnEndContext(0, False, error="KeyError: x")
    gate = p.GateDecisionContext(0, "c", "t", p.Verdict.FAILED, reason="private", rule="all")
    scene = Scene().play(START, TURN, DELTA, p.ToolPreContext(0, "c", "t"), gate, result, failed)
    assert scene.outline() == [("execute_tool t", 4, 6, "KeyError"), ("chat", 2, 3, None)]
    tool = scene.spans()[0]
    assert (tool.status.status_code.name, tool.attributes[names.VERDICT]) == ("ERROR", "failed")
    assert tool.events[0].attributes["pyobserver.rule"] == "all"
    assert "private" not in tool.to_json()


def test_a_call_that_fails_before_its_first_token_has_a_span():
    scene = Scene().play(START, TURN, p.TurnEndContext(0, False, error="Timeout: slow"))
    assert scene.outline() == [("chat", 2, 3, "Timeout")]
    [duration] = scene.points("gen_ai.client.operation.duration")
    assert duration.attributes["error.type"] == "Timeout"


@pytest.mark.parametrize("error", [None, "CancelledError: "])
def test_a_cancelled_run_is_no_error(error):
    end = p.RunEndContext(False, error=error, stop_reason="cancelled")
    [span] = Scene().play(START, end).spans()
    assert (span.status.is_ok, span.attributes[names.STOP_REASON]) == (True, "cancelled")


def test_a_model_call_that_a_cancellation_cut_short_is_no_error():
    why = "Cancelled: the run was cancelled by ada"
    scene = Scene().play(
        START,
        TURN,
        p.StreamFailureContext(0, why),
        p.ResponseContext(0, "Hel", stop_reason="cancelled"),
        p.TurnEndContext(0, False, error=why, stop_reason="cancelled"),
        p.RunEndContext(False, error=why, stop_reason="cancelled"),
    )
    assert [span.status.is_ok for span in scene.spans()] == [True, True]


def test_a_sub_agent_joins_its_parents_trace_even_after_that_ended():
    child = p.RunStartContext(parent_run_id="r")
    scene = Scene().play(START).play(child, END, run="a", producer="q")
    first, parent, second = scene.play(END).play(child, END, run="b").spans()
    assert first.parent == second.parent == parent.context


def test_a_lost_producer_ends_only_what_is_its_own():
    scene = Scene().play(START).play(START, run="s", producer="q")
    scene.play(p.ToolPreContext(0, "c", "t"), producer="forked")
    scene.play(p.ProducerLostContext(1), run="", producer="forked")
    scene.play(p.ProducerLostContext(2), run="", producer="p").play(END, run="s", producer="q")
    assert scene.outline() == [
        ("execute_tool t", 3, 4, "ProducerLost"),
        ("invoke_agent", 1, 5, "ProducerLost"),
        ("invoke_agent", 2, 6, None),
    ]
    assert scene.points(names.PRODUCERS_LOST)[0].value == 2


def test_losses_show_on_the_runs_that_were_open_and_in_a_counter():
    scene = Scene().play(START).play(END, missed=7).play(START, END, run="later")
    assert [span.attributes.get(names.MISSED) for span in scene.spans()] == [7, None]
    assert scene.points(names.EVENTS_MISSED)[0].value == 7


def test_a_run_whose_start_was_lost_has_spans_but_no_made_up_latency():
    result = p.ToolPostContext(0, "c", "t", duration_ms=0.5)
    scene = Scene().play(DELTA, result, END, missed=2)
    assert [span.attributes[names.START_UNSEEN] for span in scene.spans()] == [True] * 3
    assert scene.outline("execute") == [("execute_tool t", 1.5, 2, None)]
    assert scene.points("gen_ai.client.operation.time_to_first_chunk") == []


def test_events_outside_a_run_or_after_it_make_no_second_run():
    scene = Scene().play(START, END, p.ToolPostContext(0, "c", "late"))
    scene.play(TURN, DELTA, run="").observer.close()
    run, late, chat = scene.spans()
    assert (late.parent, chat.parent, chat.status.is_ok) == (run.context, None, True)


def test_open_runs_and_metric_series_are_bounded():
    scene = Scene(max_open_runs=2)
    for number in range(150):
        scene.play(START, p.UsageContext(0, 1, None, model=f"m{number}"), run=str(number))
    assert [error for *_, error in scene.outline("invoke")] == ["EndUnseen"] * 148
    points = scene.points("gen_ai.client.token.usage")
    assert (len(points), sum(point.sum for point in points)) == (101, 148)


@pytest.mark.parametrize("content", [False, True])
def test_every_kind_and_odd_values_can_be_encoded(content, caplog):
    encoder = require("opentelemetry.exporter.otlp.proto.common.trace_encoder")
    call = p.ToolCall("\udc00", "t", {"\udc00": "x" * 100_000})
    odd = (
        p.StreamContext(0, model="\udc00", duration_ms=math.nan, first_token_ms=-1),
        p.ResponseContext(0, "y" * 10**6, tool_calls=[call]),
        p.UsageContext(0, 2**70, -1),
        p.BudgetWarnContext("b", 2**70, math.inf),
        p.ToolPostContext(0, "c", "\udc00", output=object(), is_error=True, duration_ms=1e11),
    )
    scene = Scene(content=content).play(START, *odd, *EVERY_KIND[2:], END)
    scene.observer.close()
    assert 0 < encoder.encode_spans(scene.spans()).ByteSize() < 100_000
    assert "budget.warn" in [event.name for span in scene.spans() for event in span.events]
    assert caplog.records == []


def test_without_content_no_kind_exports_a_prompt_or_a_value():
    names_and_errors = {"run_id", "session_id", "parent_run_id", "model", "provider", "call_id"}
    names_and_errors |= {"tool", "verdict", "rule", "actor", "surface", "args_digest", "name"}
    names_and_errors |= {"decided_by"}
    names_and_errors |= {"from_model", "to_model", "budget", "action", "effect_id", "family"}
    names_and_errors |= {"layer", "stop_reason", "error", "kind"}

    def marked(event):
        fields = (one for one in dataclasses.fields(event) if one.name not in names_and_errors)
        numbers = ("int", "float", "bool", "Sequence[int", "Sequence[float")
        texts = (one for one in fields if not one.type.startswith(numbers))
        return event.__replace__(
            **{one.name: ["SECRET"] if "Sequence" in one.type else "SECRET" for one in texts}
        )

    def exported(content):
        scene = Scene(content=content)
        for event in EVERY_KIND:
            scene.play(START, TURN, marked(event), END)
        return "".join(span.to_json() for span in scene.spans())

    assert p.RequestContext in map(type, EVERY_KIND)
    assert "SECRET" in exported(True)
    assert "SECRET" not in exported(False)


def test_a_request_names_the_model_of_a_call_that_never_answers():
    failed = p.TurnEndContext(0, False, error="Timeout: slow")
    scene = Scene().play(START, TURN, p.RequestContext(0, model="m"), failed)
    assert scene.outline() == [("chat m", 2, 4, "Timeout")]


@pytest.mark.parametrize(("given", "shown"), [({}, "x_ai"), ({"provider": "ours"}, "ours")])
def test_a_model_call_has_the_provider_and_the_cost_of_its_usage(given, shown):
    usage = p.UsageContext(0, 1, None, provider="x-ai", cost=0.25)
    scene = Scene(**given).play(START, TURN, usage, TURN_END)
    [span], [tokens] = scene.spans(), scene.points("gen_ai.client.token.usage")
    assert span.attributes[names.COST] == 0.25
    assert {one.attributes[names.GEN_AI_PROVIDER_NAME] for one in (span, tokens)} == {shown}


def test_the_tracer_and_the_meter_name_the_version_that_the_docs_do():
    scene = Scene().play(START, END)
    [metrics] = scene._metrics.get_metrics_data().resource_metrics[0].scope_metrics
    url = "https://opentelemetry.io/schemas/semconv-genai-dev/0.1.0-dev"
    assert scene.spans()[0].instrumentation_scope.schema_url == metrics.scope.schema_url == url
    assert url in (ROOT / "docs" / "otel.md").read_text(encoding="utf-8")


def test_renamed_attributes_and_metrics_have_both_names():
    usage = p.UsageContext(
        0, 20, 7, cached_input_tokens=0, cache_write_tokens=2, reasoning_tokens=3
    )
    scene = Scene().play(START, TURN, DELTA, p.StreamContext(0), usage, TURN_END)
    [span] = scene.spans()
    for name in ("cache_creation", "cache_write"):
        assert span.attributes[f"gen_ai.usage.{name}.input_tokens"] == 2
    assert span.attributes["gen_ai.request.stream"] is True

    def sums(name):
        return [point.sum for point in scene.points(f"gen_ai.client.{name}")]

    for group in ("operation", "inference"):
        assert sums(f"{group}.duration") == [0.002]
        assert sums(f"{group}.time_to_first_chunk") == [0.001]
    assert sums("token.usage") == [20, 7]
    assert sums("inference.operation.input_tokens") == [20]
    assert sums("inference.operation.output_tokens") == [7]

    def counted(name):
        points = scene.points(f"gen_ai.client.inference.usage.{name}")
        return [(point.value, point.attributes.get("gen_ai.token.modality")) for point in points]

    assert counted("input_tokens") + counted("output_tokens") == [(20, "unknown"), (7, "unknown")]
    assert counted("cache_write.input_tokens") == [(2, "unknown")]
    assert counted("reasoning.output_tokens") == [(3, None)]
    assert counted("cache_read.input_tokens") == []


def test_a_failed_call_without_usage_is_counted_with_no_tokens():
    scene = Scene().play(START, TURN, p.TurnEndContext(0, False, error="Timeout: slow"))
    [point] = scene.points("gen_ai.client.inference.operation.input_tokens")
    assert (point.count, point.sum, point.attributes["error.type"]) == (1, 0, "Timeout")
    assert scene.points("gen_ai.client.token.usage") == []
    [span] = scene.spans()
    assert span.attributes["gen_ai.response.finish_reasons"] == ("error",)
    assert "gen_ai.request.stream" not in span.attributes


def test_runs_and_tools_are_measured_and_a_further_bill_is_no_further_call():
    bills = [p.UsageContext(0, 5, 1, model=name) for name in ("main", "advisor", "other")]
    failed = p.ToolPostContext(0, "c", "t", output="KeyError: x", is_error=True)
    reply = p.StreamContext(0), *bills, p.ToolPreContext(0, "c", "t"), failed
    scene = Scene(agent_name="pilot").play(START, TURN, *reply, TURN_END, END)
    [tool], [run] = (scene.points(f"gen_ai.{n}.duration") for n in ("execute_tool", "invoke_agent"))
    named = {"gen_ai.agent.name": "pilot", "gen_ai.tool.name": "t", "error.type": "KeyError"}
    assert (tool.sum, tool.attributes, run.sum) == (0.001, named, 0.009)
    for name in ("inference_calls", "tool_calls"):
        assert [point.sum for point in scene.points(f"gen_ai.invoke_agent.{name}")] == [1]
    assert len(scene.points("gen_ai.client.inference.duration")) == 1
    assert len(scene.points("gen_ai.client.inference.usage.input_tokens")) == 3


def test_the_wait_before_a_stream_was_read_is_part_of_its_times():
    read = p.StreamContext(0, model="answered", duration_ms=1.5, first_token_ms=0.5)
    scene = Scene().play(START, TURN, p.RequestContext(0, model="asked"), DELTA, read, TURN_END)
    assert scene.outline() == [("chat asked", 2, 5, None)]
    attributes = scene.spans()[0].attributes
    assert attributes["gen_ai.response.time_to_first_chunk"] == 0.002
    assert attributes["gen_ai.response.model"] == "answered"
    assert scene.points("gen_ai.client.inference.duration")[0].sum == 0.003


@pytest.mark.parametrize(
    "end",
    [
        p.StreamContext(0, duration_ms=1.5, first_token_ms=0.5, since_sent_ms=1.5),
        p.StreamFailureContext(0, "E: cut", since_sent_ms=1.5),
    ],
    ids=lambda end: end.kind,
)
def test_the_time_before_a_request_was_sent_is_no_part_of_its_times(end):
    scene = Scene().play(START, TURN, p.RequestContext(0), DELTA, end, TURN_END)
    assert scene.spans()[0].attributes["gen_ai.response.time_to_first_chunk"] == 0.0005
    assert scene.points("gen_ai.client.inference.time_to_first_chunk")[0].sum == 0.0005
    assert scene.points("gen_ai.client.inference.duration")[0].sum == 0.0015
