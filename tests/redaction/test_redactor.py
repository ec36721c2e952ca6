"""What a Redactor matches in a whole text or value."""

import base64
import collections
import json
import pickle
import random
import re

import pytest

import pyobserver as po
from tests.ledger.helpers import host_of, rows
from tests.support import doc_examples, run_python

KEY = "sk-" + "aB3dE6gH" * 5
R = "[redacted]"


def only(*patterns, values=()):
    return po.Redactor(values, patterns, secrets=False)


def random_pattern(rng, depth=0):
    """No part of it can be empty, since an empty match is none to a Redactor."""
    if depth > 2 or rng.random() < 0.3:
        return rng.choice(["a", "b", "é", " ", ".", "[ab]", "[^a]", r"\w", r"\S", r"\d", "(?i:É)"])
    one, two = random_pattern(rng, depth + 1), random_pattern(rng, depth + 1)
    repeat = rng.choice(["*", "?", "*?", "??", "+", "+?", "{2}", "{1,3}", "{0,2}?"])
    anchor = rng.choice([r"\b", r"\B", "^", "(?m:^)", "(?m:$)", r"\Z"])
    shapes = [one + two, f"(?:{one}|{two})", f"{one}({two}){repeat}", f"({one}){repeat}{two}"]
    return rng.choice([*shapes, anchor + one, one + anchor])


def test_a_pattern_matches_what_re_does():
    rng = random.Random(16)
    for _ in range(500):
        pattern = random_pattern(rng)
        redactor = only(pattern)
        for _ in range(20):
            text = "".join(rng.choices("aaabbé É1\n🙂", k=rng.randrange(14)))
            assert redactor.text(text) == re.sub(pattern, R, text), (pattern, text)


def test_a_compiled_pattern_keeps_its_flags_and_an_empty_match_is_none():
    assert only(re.compile("a.c", re.I | re.S), "x*").text("A\nC y xx") == f"{R} y {R}"


def test_matches_that_overlap_are_one_and_neighbours_are_two():
    redactor = only(values=["abcd", "cdef", "b", "", "a.*", "\ud800🙂"])
    assert redactor.text("abcdef cdefcdef ab a.* \ud800🙂") == f"{R} {R}{R} a{R} {R} {R}"


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        *((one, "look-around") for one in ("a(?=b)", "a(?!b)", "(?<=a)b", "(?<!a)b")),
        *((one, "back-reference") for one in (r"(a)\1", "(?P<x>a)(?P=x)", "(a)?(?(1)b|c)")),
        ("(a", "no regular expression"),
        ("(a{1000}){1000}", "too large"),
        ("(){4000000000}", "too large"),
        ("(" * 2000 + ")" * 2000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_that_cannot_be_followed_is_refused(pattern, cause):
    with pytest.raises(ValueError, match=rf"patterns\[1\] .*{cause}"):
        only("fine", pattern)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": KEY}, "values must be a list of strings, not one str"),
        ({"values": {"NAME": KEY}}, "not one dict"),
        ({"values": [KEY, None]}, r"values\[1\] must be a str, not NoneType"),
        ({"fields": "ssn"}, "fields must be a list"),
        ({"patterns": [re.compile(b"a")]}, "not of bytes"),
        ({"secrets": [KEY]}, "secrets must be True or False.* values="),
        ({"pii": KEY}, "pii must be True or False"),
        ({"key": 7}, "key must be bytes or a str"),
    ],
)
def test_a_wrong_argument_is_named_and_not_quoted(arguments, message):
    with pytest.raises(TypeError, match=message) as caught:
        po.Redactor(**arguments)
    assert KEY not in str(caught.value)


def test_what_may_still_match_at_the_limit_counts_to_its_end():
    redactor = only("<a*>")
    assert redactor.text("<" + "a" * 510 + "!") == "<" + "a" * 510 + "!"
    assert redactor.text("<" + "a" * 511 + "!") == f"{R}!"
    assert redactor.text("<" + "a" * 5000 + "> b") == f"{R} b"
    long = "v" + "w" * 999
    assert only(values=[long]).text(f"{long[:-1]} {long}") == f"{long[:-1]} {R}"


@pytest.mark.parametrize(
    "personal",
    [
        *("ada@example.com", "a.b+c@mail.example.co.uk", "josé@correo.es"),
        *("+41 44 668 18 00", "+1 (415) 555-0132", "+442071838750"),
        *("4111111111111111", "4111 1111 1111 1111", "5500-0000-0000-0004", "3782 822463 10005"),
        *("GB82WEST12345698765432", "DE89 3704 0044 0532 0130 00", "NO9386011117947"),
    ],
)
@pytest.mark.parametrize("around", ["{}", "Use {}.", "'{}', 12", "请用{}。"])
def test_pii_is_taken_only_when_asked_for(personal, around):
    text = around.format(personal)
    assert (PERSONAL.text(text), PLAIN.text(text)) == (around.format(R), text)


PLAIN, PERSONAL = po.Redactor(), po.Redactor(pii=True)


@pytest.mark.parametrize(
    "text",
    [
        *("4111 1111 1111 1112", "GB83WEST12345698765432", "0.4111111111111111", "1798200000006"),
        *("2 3 5 7 11 13 17 19 23 29", "3+12345678", "+41 44", "react@18.2.0", "@ada", "me@home"),
    ],
)
def test_what_only_looks_personal_stays(text):
    assert PERSONAL.text(text) == text


def test_a_card_is_found_among_other_numbers():
    assert PERSONAL.text("2024 4111 1111 1111 1111 123") == f"2024 {R} 123"


def test_a_value_is_a_copy_in_which_fields_numbers_and_bytes_are_redacted():
    value = {"a": [{"SSN": {"n": 1}}], "card": 4111111111111111, "raw": KEY.encode(), "n": 123456}
    assert po.Redactor(fields=["ssn"], pii=True).value(value) == {
        "a": [{"SSN": {"n": R}}],
        "card": R,
        "raw": "base64:" + base64.b64encode(R.encode()).decode(),
        "n": 123456,
    }
    assert value["a"] == [{"SSN": {"n": 1}}]
    assert only().value({"password": KEY}) == {"password": KEY}


def test_names_count_in_named_tuples_bytes_and_records():
    login = collections.namedtuple("Login", "user password ssn")("ann", "x", 7)
    value = po.Redactor(fields=["ssn"]).value
    assert value({"rows": [login]}) == {"rows": [["ann", R, R]]}
    assert list(value({b"authorization": b"x"}).values()) == [R]
    assert value([(b"cookie", b"x")])[0][1] == R
    assert value({"name": "DB_PASSWORD", "value": "x"}) == {"name": "DB_PASSWORD", "value": R}
    assert list(value({KEY.encode(): 1})) == ["base64:" + base64.b64encode(R.encode()).decode()]


def test_importing_needs_nothing_private_of_re():
    done = run_python("""
        import sys, pyobserver.effects
        from pyobserver import EventLedgerObserver, ObserverHost, Redactor, redact_secrets
        ObserverHost().run().turn().text("a")
        print("pyobserver.redaction.characters" in sys.modules)
    """)
    assert done.stdout == "False\n"


def test_it_serves_a_ledger_and_a_trajectory_and_leaves_their_ids(tmp_path):
    redactor = po.Redactor(values=["hush"])
    with (
        po.EventLedgerObserver(tmp_path, redact=redactor) as ledger,
        po.TrajectoryObserver(tmp_path, redact=redactor) as trajectory,
        host_of(ledger, trajectory).run(run_id="hush-1", parent="hush-2") as run,
        run.turn("hush") as turn,
    ):
        turn.tool("t", {"call_id": "hush"}, call_id="hush-3").result("hush")
    for name in ("events.jsonl", "trajectory.jsonl"):
        found = re.findall(r"hush[-\d]*", json.dumps(rows(tmp_path, name)))
        assert set(found) == {"hush-1", "hush-2", "hush-3"}


def test_it_can_be_sent_to_another_process_and_prints_no_value():
    redactor = pickle.loads(pickle.dumps(po.Redactor(["hush"], ["a+"], key="k")))
    assert redactor.text("hush aa") == f"{R} {R}"
    assert "hush" not in repr(redactor)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("pattern", ["(a+)+c", "(a|aa|b)*c", "[ab]*a[ab]{25}c", "a|a.*c"])
def test_a_text_made_to_be_slow_takes_linear_time(pattern):
    text = "a" * 100_000 + "".join(random.Random(1).choices("ab", k=200_000))
    assert only(pattern).text(text + "c").startswith(R)


def test_the_manuals_examples_print_what_it_says(tmp_path):
    code, output = ("".join(doc_examples("docs/redaction.md", one)) for one in ("python", "text"))
    assert run_python(code, cwd=tmp_path).stdout == output
