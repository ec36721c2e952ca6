import contextlib
import copy
import dataclasses
import json

import pytest

import pyobserver as po
from tests.ledger.helpers import host_of, note, one_of_each_kind, rows

# Made here, so that no scanner takes this file for a leak.
BODY = "aB3dE6gH" * 5
KEY = "sk-" + BODY
PEM = "PRIVATE KEY-----"


def cleaned(value):
    return po.redact_secrets({"data": value})["data"]


def test_a_key_in_an_error_is_in_neither_file_but_its_type_is(tmp_path):
    with (
        po.EventLedgerObserver(tmp_path, redact=po.redact_secrets) as ledger,
        po.TrajectoryObserver(tmp_path, redact=po.redact_secrets) as trajectory,
        contextlib.suppress(PermissionError),
        host_of(ledger, trajectory).run(metadata={"key": KEY}) as run,
        run.turn(KEY) as turn,
    ):
        turn.text(KEY)
        turn.tool("login", dataclasses.make_dataclass("Form", ["password"])(BODY)).result({KEY})
        raise PermissionError(f"Incorrect API key provided: {KEY}")
    for path in (ledger.path, trajectory.path):
        assert BODY not in path.read_text()
        assert "PermissionError: Incorrect API key provided: [redacted]" in path.read_text()


@pytest.mark.parametrize(
    "secret",
    [
        *(start + BODY for start in ("sk-proj-", "sk-ant-api03-", "AIza", "ghp_", "github_pat_")),
        *(start + BODY for start in ("xoxb-", "hf_", "gsk_", "sk_live_", "glpat-", "xai-")),
        "AKIA" + "A1B2" * 4,
        f"eyJ{BODY}.eyJ{BODY}.{BODY}",
        f"-----BEGIN RSA {PEM}\n{BODY}\n-----END RSA {PEM}",
    ],
)
@pytest.mark.parametrize("around", ["{}", "use {}, please", "a\\n{}", "密钥{}。", "?k%3D{}&b"])
def test_a_secret_is_known_by_its_form(secret, around):
    assert cleaned([around.format(secret)]) == [around.format("[redacted]")]


@pytest.mark.parametrize(
    "around",
    [
        "curl -H 'Authorization: Bearer {}' x",
        "authorization: Basic {}",
        "postgres://ann:{}@db/app",
        "export AWS_SECRET_ACCESS_KEY={} && run",
        "https://x/?api_key={}&q=1",
        '{{"password": "{}", "user": "ann"}}',
        '"{{\\"client_secret\\":\\"{}\\"}}"',
        "x-api-key: {}",
        "token = '{}'",
    ],
)
def test_a_secret_in_text_is_known_by_its_label(around):
    assert cleaned(around.format(BODY)) == around.format("[redacted]")


def test_a_value_is_known_by_its_name_and_the_row_is_left_as_it_was():
    value = {
        "apiKey": "a",
        "env": {"GH_TOKEN": ["b"]},
        "h": [["Cookie", "c"]],
        KEY: 1,
        KEY + "2": 2,
    }
    before = copy.deepcopy(value)
    assert cleaned(value) == {
        "apiKey": "[redacted]",
        "env": {"GH_TOKEN": ["[redacted]"]},
        "h": [["Cookie", "[redacted]"]],
        "[redacted]": 1,
        "[redacted] 4": 2,
    }
    assert value == before


def test_ordinary_rows_and_words_are_left_alone():
    plain = [
        "task-management-for-everyone",
        "the token: a unit",
        "max_tokens=100",
        {"page_token": "2"},
    ]
    assert cleaned(plain) == plain
    for seen in one_of_each_kind():
        row = json.loads(seen.to_json())
        assert po.redact_secrets(row) == row


@pytest.mark.parametrize(
    "unit", ["eyJ", "eyJ-", "SG.", "://a:", "token=", 'token:"', f"-----BEGIN {PEM}", "bearer "]
)
@pytest.mark.timeout(30)
def test_a_long_near_miss_takes_no_quadratic_time(unit):
    assert cleaned(unit * 100_000)


def test_redact_gets_a_copy_of_every_row(tmp_path):
    def redact(row):
        kinds.append(row["kind"])
        row["data"].get("data", {}).clear()
        return row

    kinds, mine = [], {"a": 1}
    with po.EventLedgerObserver(tmp_path, redact=redact) as ledger:
        for event in [note(mine), *[po.TextDeltaContext(0, "a")] * 3]:
            host_of(ledger).emit(event)
    assert kinds == ["custom"] + ["text.delta"] * 3
    assert (mine, rows(tmp_path)[0]["data"]["data"]) == ({"a": 1}, {})


@pytest.mark.parametrize("redact", [lambda row: int(str(row)), lambda row: None])
def test_when_redact_fails_the_data_is_withheld_and_the_row_still_reads(redact, tmp_path, caplog):
    events = one_of_each_kind()
    events.append(events[0].__replace__(event=po.Unknown("newer", {"x": "Zürich"}), seq=99))
    with (
        po.EventLedgerObserver(tmp_path, redact=redact) as ledger,
        po.TrajectoryObserver(tmp_path, redact=redact) as trajectory,
    ):
        po.deliver(events, ledger, raise_errors=True)
        po.deliver(events, trajectory, raise_errors=True)
    got = [(seen.seq, seen.kind, seen.truncated) for seen in po.read_ledger(tmp_path, strict=True)]
    assert got == [(seen.seq, seen.kind, True) for seen in events]
    assert rows(tmp_path, "trajectory.jsonl")[0]["outcome"] == "success"
    everything = ledger.path.read_text("utf-8") + trajectory.path.read_text("utf-8") + caplog.text
    assert not [word for word in ("Zürich", "eather", "moment", "ann") if word in everything]
    assert "withheld" in caplog.text
