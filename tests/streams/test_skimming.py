"""Skimming is only a short cut: no event may depend on whether an item took it."""

import copy
import json

import pytest

from pyobserver import ResponseContext
from pyobserver.events.skim import Skim
from pyobserver.streams import tap
from pyobserver.streams.fold import NO_SKIM
from pyobserver.streams.pushing import ReplyFeed
from pyobserver.streams.reply import Reply
from pyobserver.streams.shapes import fields
from tests.host.test_interrupts import witnessed
from tests.streams.recorded import recordings
from tests.streams.wire import FORMATS, chat, counts, outcome, text_reply
from tests.support import require

SHAPE = {"kind": "delta", "parts": [{"text": str, "index": 1}], "error": None}
ITEM = {"kind": "delta", "parts": [{"text": "a", "index": 1}], "other": 5}


def skimmed(item, **options):
    pieces, emitted = [], []
    is_taken = Skim(SHAPE, (pieces,), emitted.append, **options)(item)
    assert pieces == emitted == (["a"] if is_taken else [])
    return is_taken


@pytest.mark.parametrize("empty", [None, False, 0, "", [], {}])
def test_an_item_of_the_shape_is_taken(empty):
    assert skimmed(ITEM | {"error": empty})


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "other"},
        {"kind": None},
        {"error": "x"},
        {"error": object()},
        {"parts": []},
        {"parts": ITEM["parts"] * 2},
        {"parts": [None]},
        {"parts": ["a"]},
        {"parts": [{"text": "", "index": 1}]},
        {"parts": [{"text": b"a", "index": 1}]},
        {"parts": [{"text": "a", "index": True}]},
        {"parts": [{"text": "a"}]},
    ],
)
def test_any_other_item_is_left_alone(change):
    assert not skimmed(ITEM | change)


def test_a_piece_may_not_begin_with_the_barred_character():
    assert not skimmed(ITEM, barred="a")
    assert skimmed(ITEM, barred="{")


def test_the_extra_fields_of_a_model_count():
    class Model(require("pydantic").BaseModel, extra="allow"):
        kind: str

    assert skimmed(Model(**ITEM))
    assert not skimmed(Model(**ITEM, error="x"))


def test_an_extra_field_outranks_a_declared_one_of_its_name():
    class Model(require("pydantic").BaseModel, extra="allow"):
        kind: str
        parts: list

    item = Model(**ITEM)
    item.__pydantic_extra__["parts"] = None
    assert not skimmed(item)
    assert fields(item) == ITEM | {"parts": None}
    assert item.__dict__["parts"] == ITEM["parts"]


def test_names_are_compared_by_their_text():
    assert skimmed(json.loads(json.dumps(ITEM)))
    assert not skimmed(json.loads(json.dumps(ITEM | {"error": "x"})))


def test_looking_at_an_item_runs_none_of_its_code():
    asked = []

    class Lazy:
        @property
        def __pydantic_extra__(self):
            asked.append("extra")
            return ITEM

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            asked.append(other)
            return super().__eq__(other)

    assert not skimmed(Lazy())
    assert not skimmed(ITEM | {Name("error"): "x"})
    assert asked == []
    assert fields(Lazy()) == ITEM


def test_a_model_whose_slot_is_unset_is_left_to_the_fold():
    model = require("pydantic").BaseModel
    item = model.__new__(model)
    vars(item).update(ITEM)
    assert not skimmed(item)
    assert fields(item) == ITEM


def test_only_an_item_that_does_not_fit_goes_to_the_fallback():
    pieces, rest = [], []
    for item in (ITEM, {"kind": "other"}):
        Skim(SHAPE, (pieces,)).or_else(rest.append, item)
    assert (pieces, rest) == (["a"], [{"kind": "other"}])


@pytest.mark.parametrize(
    "shape", [{1: str}, {"a": []}, {"a": [{"b": object()}]}, dict.fromkeys(map(str, range(65)))]
)
def test_what_is_no_shape_is_refused(shape):
    with pytest.raises(ValueError, match="no shape"):
        Skim(shape, ())


def fold(items, *, skims):
    """What a reader learns of the items, and how many were skimmed."""
    (host, told), taken = witnessed(), 0
    with host.run() as run, run.turn() as turn:
        reply = Reply(turn)
        for item in items:
            if (reply.fold.skim if skims else NO_SKIM)(item):
                taken += 1
            elif reply.take(item):
                break
        reply.end()
    (response,) = [ctx for ctx in told if type(ctx) is ResponseContext]
    calls = [(call.name, call.input) for call in response.tool_calls]
    events = [(ctx.kind, getattr(ctx, "delta", None)) for ctx in told]
    ending = response.text, response.thinking, response.model, response.stop_reason
    return (events, calls, ending, reply.fold.usage()), taken


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "gemini"])
def test_every_piece_of_text_but_the_first_is_skimmed(format):
    before, after = text_reply(format, "abcd")
    assert fold([*before, *after], skims=True)[1] == 3


def test_every_recorded_stream_reads_the_same_without_skimming():
    total = 0
    for row in (*recordings(), *recordings("more-streams")):
        lines = [line[5:].strip() for line in row.body.splitlines() if line.startswith(b"data:")]
        items = [json.loads(line) for line in lines if line.startswith(b"{")]
        slowly, _ = fold(copy.deepcopy(items), skims=False)
        quickly, taken = fold(items, skims=True)
        assert quickly == slowly, row.file
        total += taken
    assert total > 1000


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "gemini"])
@pytest.mark.parametrize(
    "error",
    [
        {"error": {"message": "no"}},
        {"base_resp": {"status_code": 1027}},
        {"error_code": "LIMIT", "message": "no"},
    ],
)
def test_an_error_beside_a_delta_is_not_skimmed_past(format, error, turn, log):
    (*before, last), after = text_reply(format, "abcd")
    list(tap([*before, last | error, *after], turn))
    assert log.of(ResponseContext)[0].stop_reason == "error"


def test_no_delta_follows_the_response_if_an_observer_closes_the_stream(host, turn, log):
    class Closer:
        def on_text_delta(self, ctx):
            stream.close()

    host.register(Closer())
    list(stream := tap([chat(content=piece) for piece in "abc"], turn))
    assert (log.text, log.kinds[-1]) == ("a", "response")


def test_a_model_that_is_named_late_is_not_skimmed_past(turn, log):
    unnamed = [chat(content="a") | {"model": ""}] * 2
    list(tap([*unnamed, chat(content="b"), chat("stop") | {"model": ""}], turn))
    assert log.of(ResponseContext)[0].model == "m"


@pytest.mark.parametrize(
    ("error", "reason"), [(None, "error"), (OSError(), "error"), (GeneratorExit(), "cancelled")]
)
def test_a_feed_that_ends_early_keeps_what_came(turn, log, error, reason):
    feed = ReplyFeed(turn)
    for piece in "ab":
        feed.push(chat(content=piece))
    feed.end(error)
    assert outcome(log) == ("ab", reason)


def test_a_feed_tells_a_whole_reply_once(turn, log):
    feed = ReplyFeed(turn)
    before, after = text_reply("anthropic", "abc")
    for item in (*before, *after):
        feed.push(item)
    feed.end()
    assert outcome(log) == ("abc", "end_turn")
    assert counts(log)[:2] == (5, 7)
