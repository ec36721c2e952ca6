"""What the last release hid stays hidden."""

import itertools
import json
import random

import pyobserver as po
from pyobserver.redaction.names import is_secret
from tests.support import released, run_python

SECRET = "hunter2hunter2"
STARTS = ["", "user", "x", "next", "page", "continuation", "idempotency", "api", "pass", "token"]
ENDS = [
    *("token", "key", "word", "wd", "phrase", "password", "secret", "cookie", "authorization"),
    *("id", "ids", "count", "limit", "auth", "session"),
]
NAMES = [
    case(start + between + end)
    for start, between, end in itertools.product(STARTS, ["", "_", "-", " "], ENDS)
    for case in (str.lower, str.upper)
] + [start + end.title() for start, end in itertools.product(STARTS, ENDS)]
PIECES = [
    *("password", "token", "api_key", "--password", " -u ", "Bearer ", "authorization", "?key="),
    *("://", "@", " ", ":", "=", '"', "'", '\\"', "\n", ",", "&", "/", "b", "12", SECRET, SECRET),
]


def ask_release(tmp_path, imports, function, items):
    (path := tmp_path / "items.json").write_text(json.dumps(items))
    code = f"""
        import json, pathlib
        from {imports} import {function}
        items = json.loads(pathlib.Path({str(path)!r}).read_text())
        print(json.dumps(list(map({function}, items))))
    """
    return json.loads(run_python(code, **released()).stdout)


def test_a_row_shows_no_more_than_it_did(tmp_path):
    rng = random.Random(0)
    values = [
        *({name: SECRET} for name in NAMES),
        *([f"--{name}", SECRET] for name in NAMES),
        *(form % (name, SECRET) for name in NAMES for form in ("%s=%s", '"%s": "%s"', "%s: %s")),
        *("".join(rng.choices(PIECES, k=rng.randint(2, 7))) for _ in range(20_000)),
    ]
    rows = [{"data": {"input": one}} for one in values] + [{"data": {"call_id": f"sk-{SECRET}"}}]
    then = ask_release(tmp_path, "pyobserver", "redact_secrets", rows)
    assert sum("[redacted]" in str(row) for row in then) > 1000
    shown = [
        row
        for row, old in zip(rows, then, strict=True)
        if str(po.redact_secrets(row)).count(SECRET) > str(old).count(SECRET)
    ]
    assert shown == []


def test_a_recording_drops_the_headers_and_parameters_that_it_did(tmp_path):
    then = ask_release(tmp_path, "pyobserver.effects.credentials", "is_secret", NAMES)
    dropped = list(itertools.compress(NAMES, then))
    assert "token_id" in dropped
    assert list(itertools.filterfalse(is_secret, dropped)) == []
