import builtins
import dataclasses
import datetime
import enum
import gzip
import json
import os
import sys
from collections import namedtuple
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import describe_error
from pyobserver.effects import (
    CutShort,
    Dispatcher,
    Effect,
    Failure,
    Recording,
    RecordingError,
    Replayer,
)
from tests.support import require

SAMPLE = Path(__file__).with_name("recording-v1.jsonl")
ASK = Effect("tool", {})
Point = namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True, slots=True)
class Pixel:
    at: Point
    colour: Colour


class QuotaError(LookupError):
    def __init__(self, *, used):
        super().__init__(f"used {used}")
        self.used = used


def replayed(reloaded, handler):
    recording = Recording()
    Dispatcher(handler, recording=recording).call(ASK)
    return Dispatcher(Replayer(reloaded(recording))).call(ASK)


def replayed_error(tmp_path, error, edit=lambda text: text):
    def fails(effect, dispatch):
        raise error

    recording, path = Recording(), tmp_path / "error.jsonl"
    with pytest.raises(type(error)):
        Dispatcher(fails, recording=recording).call(ASK)
    recording.save(path)
    path.write_text(edit(path.read_text()))
    with pytest.raises(Exception) as caught:  # noqa: PT011 (the callers check which)
        Dispatcher(Replayer(Recording.load(path))).call(ASK)
    return caught.value


keys = st.sampled_from(["$", "v", "$ref", 1, None, (1, 2)]) | st.text()
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**80), 2**80)
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.datetimes()
    | st.timedeltas()
    | st.decimals(allow_nan=False)
    | st.uuids()
    | st.sets(st.integers()),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(values)
def test_any_value_comes_back_equal(reloaded, value):
    back = replayed(reloaded, lambda *_: value)
    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    "value",
    [
        "x\udc00y\u2028",
        bytes(range(256)),
        {"$": "utf8", "v": "not bytes"},
        float("nan"),
        Pixel(Point(1, 2), Colour.RED),
        [Path("a/b"), datetime.date(2026, 1, 2), frozenset([1])],
    ],
    ids=range(6),
)
def test_awkward_values_come_back_the_same(reloaded, value):
    assert repr(replayed(reloaded, lambda *_: value)) == repr(value)


def test_an_integer_too_long_to_print_survives(reloaded):
    assert replayed(reloaded, lambda *_: -(10**5000)) == -(10**5000)


def test_an_sdk_object_comes_back_as_one(reloaded):
    message = require("openai.types.chat").ChatCompletionMessage.construct(
        role="assistant", tool_calls=[{"id": "c", "type": "function", "function": {}}], novel=1
    )
    back = replayed(reloaded, lambda *_: message)
    assert (back, back.to_dict()) == (message, message.to_dict())


def test_a_value_that_cannot_be_kept_exactly_is_logged(reloaded, caplog):
    cycle = []
    cycle += [cycle, cycle]
    assert replayed(reloaded, lambda *_: cycle) == '["<cycle>","<cycle>"]'
    assert replayed(reloaded, lambda *_: range(3)) == "range(0, 3)"
    assert "holds itself" in caplog.text
    assert "a range is recorded" in caplog.text


@pytest.mark.parametrize(
    "error",
    [
        KeyError("x"),
        Exception(),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        json.JSONDecodeError("bad", "{", 1),
        QuotaError(used=3),
    ],
    ids=describe_error,
)
def test_an_error_replays_with_its_class_message_and_attributes(tmp_path, error):
    back = replayed_error(tmp_path, error)
    assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))


def test_an_error_keeps_its_cause_but_not_the_live_objects_that_it_holds(tmp_path):
    error = QuotaError(used=object())
    error.__cause__ = TimeoutError("slow")
    error.__cause__.__cause__ = error
    back = replayed_error(tmp_path, error)
    assert (back.used, repr(back.__cause__)) == (None, "TimeoutError('slow')")


def test_a_group_of_errors_replays_with_its_members(tmp_path):
    group = getattr(builtins, "ExceptionGroup", None) or pytest.skip("needs Python 3.11")
    error = group("two failed", [KeyError("x"), QuotaError(used=3)])
    assert repr(replayed_error(tmp_path, error)) == repr(error)


@pytest.mark.parametrize("stranger", ["this:Gone", "builtins:SystemExit", "os:system"])
def test_a_file_makes_nothing_import_or_run(tmp_path, stranger):
    name = f"{__name__}:QuotaError"
    back = replayed_error(tmp_path, QuotaError(used=3), lambda text: text.replace(name, stranger))
    assert isinstance(back, LookupError)
    assert describe_error(back) == f"{stranger.partition(':')[2]}: used 3"
    assert "this" not in sys.modules


def test_format_1_is_still_read():
    answer, stream, broken, left, folded = Recording.load(SAMPLE).records
    assert answer.effect == Effect("tool", {"n": 2**70})
    assert (answer.outcome, answer.published) == ({"png": b"\x89PNG", "size": (1, 2)}, "shown")
    assert (stream.origin, stream.items, stream.outcome) == (("acme", "m1"), ["é", "b"], "éb")
    assert broken.outcome == Failure(ConnectionResetError(104, "reset"), b"a")
    assert left.outcome == CutShort("a")
    assert (folded.items, folded.outcome) == ([], "ab")


def test_saving_what_was_loaded_gives_the_same_private_file(tmp_path):
    path = tmp_path / "new" / "copy.jsonl"
    Recording.load(SAMPLE).save(path)
    assert path.read_bytes() == SAMPLE.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "run.jsonl"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        Recording.load(SAMPLE).save(path)
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old")]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r", b" \r\n\t\r\n"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\n \n", b"\xef\xbb\xbf\r\n"])
def test_a_file_as_an_editor_saves_it_reads_the_same(tmp_path, start, newline):
    path = tmp_path / "edited.jsonl"
    path.write_bytes(start + SAMPLE.read_bytes().replace(b"\n", newline).rstrip())
    assert Recording.load(path).records == Recording.load(SAMPLE).records


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda good: b"<<<<<<< HEAD\n" + good, "line 1: .* merge conflict"),
        (lambda good: good.replace(b"\n", b"\n=======\n", 1), "line 2: .* merge conflict"),
        (lambda good: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        (lambda good: good.decode().encode("utf-16"), "in UTF-16"),
        (lambda good: good.decode().encode("utf-16-be"), "in UTF-16"),
        (lambda good: good.decode().encode("cp1252"), "line 5: byte 10 is not UTF-8"),
        (lambda good: good + good, "line 18: a second header"),
        (lambda good: good.partition(b"\n")[2], "header .* is missing"),
        (lambda good: good.replace(b":", b";", 1), "line 1: it is not JSON at column 8"),
        (lambda good: b'{\n  "kind": "pyobserver.recording"\n}', "formatter"),
        (lambda good: b'{"v":1,"seq":1,"kind":"run.start"}', "a ledger"),
        (lambda good: b'{"name":"app"}', "not a recording, but another kind of JSON"),
        (lambda good: b"id,name\n1,a\n", "another kind of file, which starts with 'id,name'"),
        (lambda good: b"interactions:\n- request:\n", "VCR.py"),
        (lambda good: b"\n", "empty"),
        (gzip.compress, "gzip"),
    ],
)
def test_damage_is_named(tmp_path, damage, cause):
    path = tmp_path / "run.jsonl"
    path.write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(RecordingError, match=cause):
        Recording.load(path)


def test_a_line_that_is_cut_anywhere_is_said_to_be(tmp_path):
    path, lines = tmp_path / "run.jsonl", SAMPLE.read_bytes().splitlines(keepends=True)
    for at, line in enumerate(lines):
        for size in range(2, len(line) - 1):
            path.write_bytes(b"".join([*lines[:at], line[:size], b"\n", *lines[at + 1 :]]))
            with pytest.raises(RecordingError, match=f"line {at + 1}: it is cut off"):
                Recording.load(path)


def test_a_file_that_is_cut_anywhere_or_lacks_a_line_is_refused(tmp_path):
    path, whole = tmp_path / "cut.jsonl", SAMPLE.read_bytes().rstrip()
    lines = whole.splitlines(keepends=True)
    damaged = [whole[:size] for size in range(len(whole))]
    damaged += [b"".join(lines[:at] + lines[at + 1 :]) for at in range(len(lines))]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(RecordingError, match=r"cut\.jsonl.* damaged"):
            Recording.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"v":1,', '"v":2,', "version 2, which is newer"),
        ('"$":"base64"', '"$":"pickle"', "line 3: a tagged value"),
        ('"id":"2"', '"id":"1"', "line 4: there is a record 1 already"),
        ('["acme","m1"]', '"acme"', "line 4: an origin"),
        ('"end":"fold"', '"end":"error"', "no readable error"),
    ],
)
def test_a_wrong_file_gets_an_error_that_names_the_cause(tmp_path, old, new, message):
    path = tmp_path / "wrong.jsonl"
    path.write_text(SAMPLE.read_text("utf-8").replace(old, new, 1), "utf-8")
    with pytest.raises(RecordingError, match=message):
        Recording.load(path)


class NosyError(Exception):
    calls = []  # noqa: RUF012

    def __new__(cls, *args):
        cls.calls.append("new")
        return super().__new__(cls)

    def __init__(self, *args):
        self.calls.append("init")

    def __str__(self):
        self.calls.append("str")
        return "nosy"


def file_with_error(path, parts):
    rows = [
        {"kind": "pyobserver.recording", "v": 1, "records": 1},
        {"id": "1", "family": "tool", "request": {}},
        {"end": "error", "error": {"$": "error", "v": parts}},
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("before", [[], ["builtins:Other"]])
def test_loading_runs_no_method_of_a_class_and_replaying_no_constructor(tmp_path, before):
    parts = {"classes": [*before, f"{__name__}:NosyError"], "message": "nosy", "args": ["x"]}
    NosyError.calls.clear()
    recording = Recording.load(file_with_error(tmp_path / "run.jsonl", parts))
    assert NosyError.calls == []
    with pytest.raises(NosyError):
        Dispatcher(Replayer(recording)).call(ASK)
    assert set(NosyError.calls) <= {"str"}


def test_looking_for_a_class_does_not_wake_a_lazy_module(tmp_path, monkeypatch):
    woken = []

    class Lazy(type(sys)):
        def __getattribute__(self, name):
            woken.append(name)
            return super().__getattribute__(name)

    path = file_with_error(tmp_path / "run.jsonl", {"classes": ["lazy:Error"], "message": "m"})
    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    assert describe_error(Recording.load(path).records[0].error) == "Error: m"
    assert woken == []


@pytest.mark.parametrize(
    "damage", [{"classes": []}, {"classes": [1]}, {"message": 1}, {"args": 1}, {"cause": {}}]
)
def test_a_damaged_error_is_refused_on_loading(tmp_path, damage):
    parts = {"classes": ["builtins:KeyError"], "message": "m"} | damage
    with pytest.raises(RecordingError, match="line 3"):
        Recording.load(file_with_error(tmp_path / "run.jsonl", parts))
