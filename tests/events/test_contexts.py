import copy
import dataclasses
import gc
import inspect
import pickle
import typing
import weakref

import numpy as np
import pytest

import pyobserver
from pyobserver import (
    CustomContext,
    EventKind,
    LoopEvent,
    ObservedEvent,
    ResponseContext,
    RunStartContext,
    TextDeltaContext,
    ToolCall,
    ToolPostContext,
    UsageContext,
)
from pyobserver.events.table import KINDS, UNKNOWN
from pyobserver.host.callbacks import Callbacks
from tests.samples import EVERY_KIND

each_kind = pytest.mark.parametrize("ctx", EVERY_KIND, ids=lambda ctx: str(ctx.kind))


def test_what_is_spelled_out_for_type_checkers_agrees_with_the_table():
    assert set(KINDS) - {UNKNOWN} == set(EventKind)
    assert set(typing.get_args(LoopEvent)) == {row.context for row in KINDS.values()}
    callbacks = {name for name in vars(Callbacks) if name.startswith("on_")}
    assert callbacks == {row.callback for row in KINDS.values()}
    for row in KINDS.values():
        assert typing.get_type_hints(getattr(Callbacks, row.callback))["ctx"] is row.context
        assert getattr(pyobserver, row.context.__name__) is row.context


@each_kind
def test_a_context_survives_pickling_and_copying(ctx):
    for twin in pickle.loads(pickle.dumps(ctx)), copy.deepcopy(ctx), dataclasses.replace(ctx):
        assert twin == ctx
        assert twin.run_id == "run-1"


@each_kind
def test_a_context_is_frozen(ctx):
    with pytest.raises(dataclasses.FrozenInstanceError):
        ctx.run_id = "other"
    with pytest.raises(AttributeError):
        object.__setattr__(ctx, "run_id", "other")


def test_a_kind_prints_as_its_value():
    kind = TextDeltaContext(0, "a").kind
    assert kind is EventKind.TEXT_DELTA
    assert (str(kind), f"{kind}", f"{kind:>11}") == ("text.delta", "text.delta", " text.delta")


def test_contexts_work_in_match():
    match ToolPostContext(1, "c1", "search", output=[2]):
        case TextDeltaContext():
            matched = None
        case ToolPostContext(turn, call_id, tool, output=output):
            matched = turn, call_id, tool, output
    assert matched == (1, "c1", "search", [2])


def test_equality_ignores_the_run_and_nothing_else():
    assert len({TextDeltaContext(0, "a", run_id="x"), TextDeltaContext(0, "a")}) == 1
    assert TextDeltaContext(0, "a") != TextDeltaContext(1, "a")
    assert TextDeltaContext(0, "a") != pyobserver.ThinkingDeltaContext(0, "a")


def test_each_run_start_has_a_fresh_id():
    assert len({RunStartContext().run_id for _ in range(100)}) == 100


def test_unknown_counts_default_to_none():
    usage = UsageContext(0, 1, 2)
    assert (usage.cached_input_tokens, usage.reasoning_tokens) == (None, None)


def test_tool_calls_become_a_tuple():
    call = ToolCall("c", "t", {})
    assert ResponseContext(0, "", tool_calls=[call]).tool_calls == (call,)


def test_a_numpy_integer_will_do_as_a_turn():
    assert type(TextDeltaContext(np.int64(2), "a").turn) is int


@pytest.mark.parametrize(
    ("args", "keywords", "error", "words"),
    [
        ((0,), {}, TypeError, "missing the argument 'delta'"),
        ((0, "a", "run"), {}, TypeError, "takes 2 positional arguments"),
        ((0, "a"), {"turn": 1}, TypeError, "multiple values for argument 'turn'"),
        ((0, "a"), {"text": "b"}, TypeError, "unexpected keyword argument 'text'"),
        ((0, b"a"), {}, TypeError, "delta must be a str, not bytes"),
        (("0", "a"), {}, TypeError, "turn must be an int"),
        ((-1, "a"), {}, ValueError, "turn must be from 0"),
        ((2**70, "a"), {}, ValueError, "turn must be from 0"),
        ((0, "a"), {"run_id": 7}, TypeError, "run_id must be a str"),
        ((0, "a"), {"run_id": "x" * 1001}, ValueError, "at most 1000 characters"),
    ],
)
def test_a_bad_argument_is_named(args, keywords, error, words):
    with pytest.raises(error, match=words):
        TextDeltaContext(*args, **keywords)


def test_the_signature_shows_which_fields_are_keywords():
    parameters = inspect.signature(ToolPostContext).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == ["turn", "call_id", "tool"]


def test_a_cycle_through_a_context_is_collected():
    class Payload:
        pass

    payload = Payload()
    payload.seen = ObservedEvent(CustomContext("x", payload), "p", 1, 0)
    alive = weakref.ref(payload)
    del payload
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("ctx", "added"),
    [
        (UsageContext(0, 1, 2), {"cost": 0.0, "provider": "openai"}),
        (ToolPostContext(0, "c1", "search"), {"stop_reason": "unfinished"}),
    ],
)
def test_a_field_added_to_a_released_kind_is_stored_only_when_it_is_set(ctx, added):
    def stored(event):
        return ObservedEvent(event, "p", 1, 0).to_json().encode(), pickle.dumps(event)

    for name, value in added.items():
        assert not any(name.encode() in form for form in stored(ctx))
        row, pickled = stored(changed := dataclasses.replace(ctx, **{name: value}))
        assert ObservedEvent.from_json(row).event == pickle.loads(pickled) == changed != ctx
