"""Lists, search and one run."""

import pytest

import pyobserver as po
from tests.integrations.web.api.asking import published
from tests.integrations.web.client import Reply
from tests.support import wait_until


def emit_runs(host, count):
    for number in range(count):
        with host.run(run_id=f"r{number}", session_id=f"s{number % 3}") as run:
            with run.turn(f"question {number}") as turn:
                turn.usage(10, 2, model=f"m{number % 2}", cost=0.5)
                turn.tool(f"t{number % 5}", {}).result("done")
            if number % 10 == 0:
                run.end("Boom")


def test_filters_and_pages_reach_every_run(app, host):
    emit_runs(host, 120)
    api = app("chat").after(published())

    def numbers(**query):
        return [int(run_id[1:]) for run_id in api.ids(limit=7, **query)][::-1]

    assert numbers() == list(range(120))
    assert numbers(outcome="failure") == list(range(0, 120, 10))
    assert numbers(session="s1", model="m0", tool=["t0", "t1"]) == [
        n for n in range(120) if n % 3 == 1 and n % 2 == 0 and n % 5 < 2
    ]
    times = [api.run(run_id)["run"]["began_at"] for run_id in ("r30", "r40")]
    assert numbers(since=times[0], until=times[1]) == list(range(30, 41))
    assert api.get("api/runs", tool="t0", limit=1)["total"] == 24
    assert numbers(search="QUESTION 11", model="m1") == [11, 111, 113, 115, 117, 119]
    sessions = api.all("api/sessions", limit=2)
    assert [(one["id"], one["runs"], one["cost"], one["query"]) for one in sessions] == [
        (f"s{n}", 40, 20, f"question {n}") for n in (2, 1, 0)
    ]
    assert api.get("api/sessions", outcome="failure", limit=1)["total"] == 3
    total = api.get("api/series", model="m1")["total"]
    assert (total["runs"], total["input_tokens"], total["cost"]) == (60, 600, 30)
    assert total["first_token_ms"] == {"p50": None, "p99": None}
    assert api.get("api/series", session="nobody")["total"]["cost"] is None


def test_a_search_covers_all_text_of_ended_and_open_runs(app, host):
    with host.run(run_id="late") as run:
        run.turn("Straße " * 9000 + "Nädelchen im Heu")
    with host.run(run_id="output") as run:
        run.turn().tool("read", {}).result({"lines": ["x" * 50_000 + "NÄDELCHEN"]})
    turn = host.run(run_id="open").turn()
    turn.text("ein Nädel")
    turn.text("chen \udc80")
    api = app("chat").after(published())
    found = api.all("api/runs", search="nädelchen", limit=1)
    assert [(one["id"], one["match"]["text"], one["match"]["after"]) for one in found] == [
        ("open", "Nädelchen", " \udc80"),
        ("output", "NÄDELCHEN", ""),
        ("late", "Nädelchen", " im Heu"),
    ]
    assert api.all("api/runs", search="STRASSE n")[0]["match"]["text"] == "Straße N"


def test_a_long_search_answers_in_parts(app, host, monkeypatch):
    from pyobserver.integrations.web.api import search

    emit_runs(host, 20)
    monkeypatch.setattr(search, "_SLICE_S", 0)
    monkeypatch.setattr(search, "_LONGEST_S", -1)
    api = app("chat").after(published())
    first = api.get("api/runs", search="question 0")
    assert (first["items"], first["searched"], first["total"]) == ([], 1, None)
    assert [run["id"] for run in api.items(first)] == ["r0"]


@pytest.mark.parametrize("has_ended", [True, False])
def test_big_values_and_long_lists_come_whole_on_request(app, host, has_ended):
    run, output = host.run(run_id="big", metadata={"n": 2**70}), "0123456789" * 5000
    for number in range(300):
        with run.turn(f"q{number}") as turn:
            message = {"role": "user", "content": f"m{number}"}
            system = None if number else "be brief"
            turn.emit(po.RequestContext(number, system=system, messages=[message], kept=number))
            for call in range(150 if number == 299 else 0):
                turn.tool("read", {"n": call}).result(output if call == 149 else "ok")
    if has_ended:
        run.end()
    api = app("chat").after(published())
    tree = api.run("big")
    assert (len(tree["turns"]["items"]), tree["turns"]["total"]) == (50, 300)
    assert tree["metadata"]["text"] == f'{{"n": {2**70}}}'
    turns = api.items(tree["turns"])
    assert [turn["query"]["text"] for turn in turns] == [f"q{n}" for n in range(300)]
    request, calls = turns[-1]["request"], api.items(turns[-1]["calls"])
    assert (request["count"], request["kept"], request["system"]["text"]) == (300, 299, "be brief")
    assert [one["content"]["text"] for one in api.all(request["whole"])] == [
        f"m{n}" for n in range(300)
    ]
    assert (len(calls), calls[-1]["output"]["chars"]) == (150, 50_000)
    assert api.whole(calls[-1]["output"]) == output
    assert api.whole(api.get("api/calls")["items"][0]["output"]) == output
    assert turns[-1]["began_at"] <= calls[0]["began_at"] <= turns[-1]["ended_at"]


def test_a_run_has_its_attempts_notes_sub_agents_and_namesakes(app, host):
    for _ in range(2):
        with host.run(run_id="a/b ü") as run, run.turn("go") as turn:
            turn.emit(po.StreamFailureContext(0, "Overloaded " * 500))
            turn.emit(po.AttemptResetContext(0))
            turn.emit(po.ResponseContext(0, "cut sh", stop_reason="max_tokens"))
            turn.emit(po.CustomContext("mood", "fine", turn=0))
            host.run(parent=run).end()
    api = app("chat").after(published())
    tree = api.run("a/b ü")
    (turn,), (namesake,) = tree["turns"]["items"], tree["namesakes"]["items"]
    assert api.whole(turn["attempts"]["items"][0]) == "Overloaded " * 500
    assert turn["stop_reason"] == "max_tokens"
    assert [(one["kind"], one["data"]["text"]) for one in turn["notes"]["items"]] == [
        ("custom", '{"name": "mood", "data": "fine"}')
    ]
    children = [api.all(f"api/runs/{one['key']}/children") for one in (namesake, tree["run"])]
    assert [len(one) for one in children] == [1, 1]
    assert children[0] != children[1]


def test_the_audit_names_who_refused_also_outside_a_run(app, host):
    for actor, verdict in (("bot", "rejected"), ("other", "denied")):
        host.emit(po.ToolPreContext(None, actor, "rm", input={"path": "/"}))
        words = {"reason": "not there", "actor": actor, "decided_by": "ada", "rule": "r*"}
        host.emit(po.GateDecisionContext(None, actor, "rm", verdict, **words))
    api = app("chat").after(published())
    (call,) = api.all("api/calls", outcome="refused", actor="bot", tool="r?")
    assert (call["verdict"], call["decided_by"], call["run_key"]) == ("rejected", "ada", None)
    assert (call["reason"]["text"], call["input"]["text"]) == ("not there", '{"path": "/"}')
    assert call["input"]["is_json"]


@pytest.mark.parametrize(
    ("url", "status", "cause"),
    [
        ("runs?outcome=fine", 400, "outcome must be one of"),
        ("runs?limit=0", 400, "limit"),
        ("runs?limit=%C2%B2", 400, "limit"),
        ("sessions?since=nan", 400, "since"),
        ("series?until=1e99", 400, "until"),
        ("series?points=9999", 400, "points"),
        ("calls?outcome=denied", 400, "refused"),
        ("runs/absent", 404, "no such run"),
        ("runs/KEY/turns/7/calls", 404, "nothing at"),
        ("runs/KEY/turns/0/request/whole/0", 404, "nothing at"),
        ("runs/KEY/turns/0/query/text", 404, "nothing at"),
        ("calls/absent/input", 404, "nothing at"),
        ("pending", 403, "--control"),
    ],
)
def test_a_bad_question_is_told_its_fault(app, host, url, status, cause):
    emit_runs(host, 1)
    api = app("chat").after(published())
    reply = api.client.get(f"api/{url}".replace("KEY", api.run("r0")["run"]["key"]))
    assert reply.status_code == status
    assert cause in reply.json()["error"]


def test_live_text_is_appended_voided_by_a_retry_and_whole_after_a_reconnect(served, host):
    api, run = served("chat"), host.run(run_id="r")
    (turn := run.turn()).text("Hel")
    path = f"/api/runs/{api.run('r')['run']['key']}/live"
    wait_until(lambda: api.get("api/stats")["events"] == 3)

    def next_text(messages):
        found = next(one.data for one in messages if one.data["type"] == "text")
        return found["text"], found["append"]

    with Reply(api.server.port, path) as reply:
        assert next_text(messages := iter(reply)) == ("Hel", False)
        turn.text("lo")
        assert next_text(messages) == ("lo", True)
        with Reply(api.server.port, path) as again:
            assert next_text(again) == ("Hello", False)
        turn.emit(po.AttemptResetContext(0))
        turn.text("Bye")
        assert next_text(messages) == ("Bye", False)
        assert api.run("r")["turns"]["items"][0]["replies"]["items"][0]["streaming"]
        run.end()
        assert [one.data["type"] for one in messages][-1] == "end"


def test_a_server_that_stops_does_not_end_a_live_run(served, host):
    api = served("chat")
    host.run(run_id="r").turn()
    with Reply(api.server.port, f"/api/runs/{api.run('r')['run']['key']}/live") as reply:
        api.server.terminate()
        assert {row["type"] for row in reply.rows()} <= {"changed"}
    assert api.server.communicate(timeout=30) == ("", "")


@pytest.mark.parametrize("is_written", [False, True])
def test_events_after_the_end_of_a_run_are_shown_with_it(app, host, is_written):
    turn = host.run(run_id="r").turn()
    turn.run.end()
    api = app("chat").after(published()) if is_written else None
    host.emit(po.UsageContext(0, 500, 1, cost=9, run_id="r"))
    host.emit(po.ToolPostContext(0, "c", "slow", run_id="r"))
    api = (api or app("chat")).after(published())
    tree = api.run("r")
    assert [note["kind"] for note in tree["late"]["items"]] == ["usage", "tool.result"]
    assert (tree["run"]["late_events"], api.get("api/stats")["cost"]) == (2, 9)
    assert [call["run_key"] for call in api.all("api/calls")] == [tree["run"]["key"]]


def test_the_first_token_of_every_reply_counts_as_in_stats(app, host):
    with host.run(session_id="s") as run:
        with run.turn() as turn:
            turn.text("taken back")
            turn.emit(po.AttemptResetContext(0))
            for waited_ms in (100, 2000):
                turn.emit(po.StreamContext(0, first_token_ms=waited_ms))
        with run.turn() as turn:
            turn.emit(po.StreamContext(1, first_token_ms=3000))
    api = app("chat").after(published())
    stats = api.get("api/stats")["first_token_ms"]
    assert (stats["count"], stats["p50"]) == (3, 2000)
    for series in (api.get("api/series"), api.get("api/series", session="s")):
        for sums in (series["total"], *series["points"]):
            assert sums["first_token_ms"].items() <= stats.items()


def test_a_run_is_found_by_each_model_that_it_paid_for(app, host):
    with host.run(run_id="r") as run, run.turn() as turn:
        turn.request(model="primary", messages=[])
        turn.usage(1, 1, model="backup", cost=1)
    api = app("chat").after(published())
    assert api.ids(model="backup") == api.ids(model="primary") == ["r"]
    assert api.ids(model="back") == []
    assert api.run("r")["turns"]["items"][0]["model"] == "backup"


def test_more_text_of_a_reply_leaves_the_version_as_it_is(app, host):
    (turn := host.run().turn()).text("one")
    api = app("chat").after(published())
    version = api.get("api/status")["version"]
    turn.text("two")
    assert api.after(published()).get("api/status")["version"] == version
    turn.end()
    assert api.after(published()).get("api/status")["version"] != version


def test_what_a_route_would_ignore_is_refused(app, host):
    api = app("chat")
    for url in ("series?search=a", "sessions?search=a", "calls?outcom=ok", "runs?before=x"):
        reply = api.client.get(f"api/{url}")
        name = url.partition("?")[2].partition("=")[0]
        assert (reply.status_code, name in reply.json()["error"]) == (400, True)
    assert "no route 'nope'" in api.client.get("api/nope").json()["error"]
