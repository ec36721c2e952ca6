import getpass

import pytest

from pyobserver import EventHub, EventLedgerObserver
from pyobserver.tools import ToolCall
from tests.control.conftest import control, hub, pool  # noqa: F401
from tests.control.helpers import gated, waiting

# ruff: noqa: F811


def test_a_call_is_listed_answered_and_audited(cli, hub, host, control, pool):
    host.register(ledger := EventLedgerObserver("logs"))
    with ledger, host.run(run_id="r1") as run, run.turn() as turn:
        assert cli("pending", "chat") == (0, "", "pyobserver: no call waits for an answer\n")
        for verb, words in ("approve", ()), ("reject", ("--by", "ada", "--reason", "too late")):
            result = pool.submit(gated, hub, turn)
            [ask] = waiting(control)
            [listed] = cli("pending", "chat", "--json").json
            assert (listed["id"], listed["input"]) == (ask.id, {"version": "1.0"})
            assert cli(verb, "chat", ask.id, *words).code == 0
            assert result.result().is_error == (verb == "reject")
            code, _, error = cli(verb, "chat", ask.id)
            assert (code, "answered already" in error) == (1, True)
    calls = cli("audit", "logs", "--json").json
    assert [call["decided_by"] for call in calls] == [getpass.getuser(), "ada"]
    assert calls[1]["reason"] == "too late"
    assert "decided by ada  (too late)" in cli("audit", "logs").out
    assert "decided by ada  (too late)" in cli("show", "logs", "r1").out
    assert "decided by ada" in cli("tail", "logs").out
    record = cli("show", "logs", "r1", "--json").json
    assert record["turns"][0]["tool_calls"][1]["decisions"][1]["decided_by"] == "ada"


def test_pending_shows_all_of_an_input_and_only_as_text(cli, hub, host, control, pool):
    call = ToolCall("c\x1b[2J\n", "deploy", {"command": "x" * 5000 + "\u202e; rm\x9b"})
    pool.submit(gated, hub, host.run().turn(), call)
    [ask] = waiting(control)
    head, _, given = cli("pending", "chat").out.splitlines()
    assert head.startswith(ask.id)
    assert head.endswith(r"deploy [c\x1b[2J\n]")
    assert given.endswith("x" * 5000 + r'\u202e; rm\x9b"}')


def test_cancel_takes_a_whole_id_or_a_unique_part(cli, hub, host):
    whole, one, two = (host.run(run_id=id) for id in ("request", "request-0001", "request-0002"))
    assert "matches several runs" in cli("cancel", "chat", "request-").err
    assert cli("cancel", "chat", "request").out == "cancelled request\n"
    assert cli("cancel", "chat", "request").code == 1
    assert cli("cancel", "chat", "…st-0001", "--by", "ada").out == "cancelled request-0001\n"
    assert [run.cancel_token.by for run in (whole, one)] == [getpass.getuser(), "ada"]
    assert not two.cancel_token.cancelled


@pytest.mark.parametrize("command", ["pending", "cancel r", "approve q", "reject q"])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("plain", "control=True"), ("plian", "open hubs: 'plain'"), ("a/b", "cannot name a hub")],
)
def test_a_hub_that_cannot_be_controlled_is_one_line(cli, command, name, cause):
    verb, *subject = command.split()
    with EventHub(name="plain"):
        code, out, error = cli(verb, name, *subject)
    assert (code, out, error.count("\n")) == (1, "", 1)
    assert cause in error
