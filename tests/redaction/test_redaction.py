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
        *("sk-" + rest for rest in ("dummy", "dummy-key", "test-12345", "proj-abc123")),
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
        "Incorrect API key provided: {}. See your account.",
        "invalid token '{}'",
        "https://x/v1?alt=sse&key={}&q=1",
        "curl -u me:{} https://x",
        "curl --user 'me:{}' https://x",
        "login --password {} --verbose",
        'run --db-password "{}" now',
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


def test_an_option_in_a_list_labels_the_next_item():
    command = ["curl", "-u", "me:pw", "--api-key", "k", "x"]
    assert cleaned(command) == ["curl", "-u", "me:[redacted]", "--api-key", "[redacted]", "x"]


def test_ordinary_rows_and_words_are_left_alone():
    plain = [
        "task-management-for-everyone",
        "the token: a unit",
        "max_tokens=100",
        "sk-learn, or /items?key=name",
        "date -u +%H:%M; docker run -u 1000:1000 x; git push -u origin; pip install -U https://x",
        "login --password --verbose --max-tokens 100",
        "the password is incorrect, and token authentication failed",
        ["sort", "-u", "names.txt"],
        {"page_token": "2"},
    ]
    assert cleaned(plain) == plain
    for seen in one_of_each_kind():
        row = json.loads(seen.to_json())
        assert po.redact_secrets(row) == row


@pytest.mark.parametrize(
    "unit",
    [
        *("eyJ", "eyJ-", "SG.", "://a:", "token=", 'token:"', f"-----BEGIN {PEM}", "bearer "),
        *(
            "-u",
            " -u a",
            "--token ",
            "token ",
            "?key=",
            "token=[",
            "token:{'a':",
            "token=a&",
            "cookie:a",
            "\npassword: a",
            "\npassphrase:   ",
            "redis://a:1/",
        ),
    ],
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


def run_with(redact, folder):
    with (
        po.EventLedgerObserver(folder, redact=redact) as ledger,
        po.TrajectoryObserver(folder, redact=redact) as trajectory,
        host_of(ledger, trajectory).run(metadata={"k": "hush"}) as run,
        run.turn("hush") as turn,
    ):
        turn.text("hush")
        turn.emit(po.ToolPreContext(0, "unfinished", "t", input="hush"))
        turn.tool("t", {"x": "hush"}).result("hush")
        turn.usage(1, 2)
    (record,) = rows(folder, "trajectory.jsonl")
    return record


@pytest.mark.parametrize(
    "redact",
    [
        lambda row: row | {"data": {}},
        lambda row: row | {"data": "[redacted]"},
        lambda row: row | {"data": dict.fromkeys(row["data"])},
        lambda row: {key: row[key] for key in row if key != "data"},
        lambda row: {"kind": row["kind"]},
    ],
)
def test_a_redact_that_takes_data_away_serves_both_files(redact, tmp_path):
    record = run_with(redact, tmp_path)
    assert [seen.seq for seen in po.read_ledger(tmp_path, strict=True)] == list(range(1, 10))
    assert not [file for file in tmp_path.iterdir() if "hush" in file.read_text()]
    assert record["outcome"] == "success"
    assert [call["finished"] for call in record["turns"][0]["tool_calls"]] == [False, True]


def test_a_redact_may_be_written_for_records_alone(tmp_path):
    def redact(record):
        record["turns"][0]["query"] = "gone"
        return record

    (turn,) = run_with(redact, tmp_path)["turns"]
    assert (turn["query"], turn["responses"][0]["text"]) == ("gone", "hush")


def test_a_redact_that_fits_neither_shape_withholds_the_record(tmp_path):
    record = run_with(lambda row: row["turns"] and row["data"], tmp_path)
    assert record["truncated"]
    assert "hush" not in json.dumps(record)


def test_a_record_has_no_part_of_a_key_that_was_split_over_deltas(tmp_path):
    with (
        po.TrajectoryObserver(tmp_path, redact=po.redact_secrets) as trajectory,
        host_of(trajectory).run() as run,
        run.turn() as turn,
    ):
        turn.text(KEY[:20])
        turn.text(KEY[20:])
    assert rows(tmp_path, "trajectory.jsonl")[0]["turns"][0]["responses"][0]["text"] == "[redacted]"
