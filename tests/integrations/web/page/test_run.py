"""One run: its tree, its details and its live text."""

import re

import pytest

import pyobserver as po
from tests.integrations.web.page.steps import (
    expect,
    fact,
    open_run,
    recording,
    tree_rows,
    write_script,
)


def test_two_turns_that_use_one_call_id_keep_their_own_outcomes(page, serve, agent):
    with agent.host.run() as run:
        for tool in ("read_file", "delete_file"):
            with run.turn("tidy up") as turn:
                agent.call(turn, tool, {"path": "a"}, call_id="c1")
    page.goto(serve("chat").url)
    open_run(page, "tidy up")
    expect(page.locator("a.call .badge")).to_have_text(["ok", "refused"])
    page.get_by_role("treeitem", name="read_file").click()
    expect(page.locator(".decision .badge")).to_have_text(["allowed", "executed"])
    page.get_by_role("treeitem", name="delete_file").click()
    expect(page.locator(".decision .badge")).to_have_text(["denied"])
    expect(page.locator(".decision")).to_contain_text("rule deny:delete_* · asked by bot")


def test_a_call_that_is_tried_again_under_its_id_shows_both_attempts(page, serve, host):
    with host.run() as run, run.turn("fetch it") as turn:
        turn.tool("fetch", {}, call_id="c1").result("timed out", is_error=True)
        turn.tool("fetch", {}, call_id="c1").result("the page")
    page.goto(serve("chat").url)
    open_run(page, "fetch it")
    expect(page.locator("a.call .badge")).to_have_text(["error", "ok"])
    for position, output in enumerate(["timed out", "the page"]):
        page.get_by_role("treeitem", name="fetch").nth(position).click()
        expect(page.locator(".details pre").last).to_have_text(output)


def test_a_50_kb_output_is_whole_on_request(page, serve, tmp_path):
    output = "0123456789" * 5000 + "the end"
    with recording(tmp_path) as host, host.run() as run, run.turn("read") as turn:
        turn.tool("read_file", {"id": 2**70 + 1}).result(output)
    page.goto(serve(tmp_path).url)
    open_run(page, "read")
    page.get_by_role("treeitem", name="read_file").click()
    expect(page.locator(".details pre").first).to_contain_text(f'"id": {2**70 + 1}')
    page.get_by_role("button", name="Show all 50,007 characters").click()
    expect(page.locator(".details pre").last).to_have_text(output)


def test_300_turns_and_150_calls_are_whole_on_request(page, serve, tmp_path):
    with recording(tmp_path) as host, host.run() as run:
        for index in range(300):
            with run.turn(f"query {index}") as turn:
                for number in range(150 if index == 299 else 0):
                    turn.tool(f"tool_{number}", {}).result(f"output {number}")
    page.goto(serve(tmp_path).url)
    open_run(page, "query 0")
    page.get_by_role("treeitem", name="Show all 300 turns").click()
    expect(page.locator(".of-turn")).to_have_count(300)
    page.get_by_role("treeitem", name="Show all 150 calls").click()
    expect(page.locator(".of-call")).to_have_count(150)
    page.get_by_role("treeitem", name="tool_149").click()
    page.reload()
    expect(page.locator(".details pre").last).to_have_text("output 149")
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()


def test_sub_agents_are_a_tree(page, serve, host):
    with host.run() as run, run.turn("plan") as turn, turn.tool("delegate", {}):
        child = host.run(parent=run)
        with child, child.turn("research"), host.run(parent=child) as inner:
            inner.turn("look it up").text("found it")
            inner.turn().usage(1, 1, cost=2)
    page.goto(serve("chat").url)
    open_run(page, "plan")
    labels = ["Run", "Turn 0", "delegate", "Sub-agent research", "Turn 0", "Sub-agent look it up"]
    expect(tree_rows(page)).to_contain_text([*labels, "Turn 0", "Turn 1"])
    levels = page.get_by_role("treeitem").evaluate_all("rows => rows.map(row => +row.ariaLevel)")
    assert levels == [1, 2, 3, 3, 4, 5, 6, 6]
    expect(fact(page, "Cost with sub-agents")).to_contain_text("$2.00")
    page.get_by_role("treeitem").nth(-2).click()
    page.reload()
    expect(page.locator(".reply")).to_have_text("found it")
    open_run(page, "research")
    expect(fact(page, "Sub-agent of")).to_have_text("plan")


def test_a_stop_at_the_token_limit_and_a_gap_are_marked_on_the_time_axis(page, serve, tmp_path):
    script = [
        (0, po.RunStartContext(run_id="a")),
        (0, po.TurnStartContext(0, query="first", run_id="a")),
        (4, po.ResponseContext(0, "the old rep", stop_reason="max_tokens", run_id="a")),
        (5, po.ToolPreContext(0, "c", "search", run_id="a")),
        (10, po.ToolPostContext(0, "c", "search", run_id="a"), 7),
        (10, po.TurnEndContext(0, True, run_id="a")),
        (10, po.RunEndContext(True, run_id="a")),
    ]
    page.goto(serve(write_script(tmp_path / "events.jsonl", script)).url)
    open_run(page, "first")
    labels = ["Run", re.compile("Turn 0.*max_tokens"), "search", "7 events missed"]
    expect(tree_rows(page)).to_contain_text(labels)
    expect(page.locator("[role=tree] .length")).to_have_text(["10.0 s", "10.0 s", "5.0 s", ""])
    places = page.locator(".span").evaluate_all(
        "all => all.map(({style}) => style.left + style.width)"
    )
    assert places == ["0%100%", "0%100%", "50%50%", "100%0%"]
    expect(page.locator(".reply")).to_have_text("the old rep")
    expect(page.locator(".exchange h4 .badge")).to_have_text(["max_tokens", "7 events missed"])
    expect(fact(page.locator(".run"), "Began")).to_have_text("2023-11-15 12:00:00 UTC")
    expect(page.locator(".losses")).to_have_text("7 events missed")


def test_a_turn_shows_its_request_failed_attempts_tokens_and_cost(page, serve, host):
    messages = []
    with host.run() as run:
        for query in ("Hello", "And then?"):
            messages.append({"role": "user", "content": query})
            with run.turn(query) as turn:
                turn.request(model="m", system="Be brief.", messages=messages)
                turn.emit(po.StreamFailureContext(turn.index, "Overloaded: try later"))
                turn.emit(po.AttemptResetContext(turn.index))
                turn.emit(po.ResponseContext(turn.index, "The end.", thinking="Hm."))
                turn.emit(po.LoopDetectedContext("search", 3, turn=turn.index))
                turn.usage(1200, 30, cached_input_tokens=1000, cost=0.25)
    page.goto(serve("chat").url)
    open_run(page, "Hello")
    page.get_by_role("treeitem", name=re.compile("Turn 1.*1 failed attempt")).click()
    details = page.locator(".details")
    for name, value in {"Tokens in": "1,200", "From the cache": "1,000", "Cost": "$0.2500"}.items():
        expect(fact(details, name)).to_have_text(value)
    for text in ("Overloaded: try later", "The end.", "Hm.", "loop.detected"):
        expect(details.get_by_text(text)).to_be_visible()
    details.get_by_text("System prompt").click()
    expect(details.get_by_text("Be brief.")).to_be_visible()
    expect(details.locator(".message .value")).to_have_text(["And then?"])
    details.get_by_role("button", name="Show 1 earlier message").click()
    expect(details.locator(".message .value")).to_have_text(["Hello", "And then?"])


def test_text_streams_live_and_a_retry_takes_it_back(page, serve, host):
    page.goto(serve("chat", "--token", "dummy&token").url)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    turn = host.run().turn("What is 2+2?")
    turn.text("a false start")
    open_run(page, "What is 2+2?")
    expect(page.locator(".reply")).to_have_text("a false start")
    turn.emit(po.AttemptResetContext(0))
    # With no status to tell of a change, only the stream can bring the rest.
    page.route("**/api/status", lambda route: None)
    turn.text("It is "), turn.text("4.")
    expect(page.locator(".reply")).to_have_text("It is 4.")
    turn.run.end()
    expect(page.locator(".run .title .badge")).to_have_text("success")


def test_live_text_leaves_focus_selection_and_scroll_alone(page, serve, host):
    turn = host.run().turn("Count")
    turn.text("".join(f"line {number}\n" for number in range(2000)))
    page.goto(serve("chat").url)
    open_run(page, "Count")
    details, reply = page.locator(".details"), page.locator(".reply .prose")
    expect(reply).to_contain_text("line 1999")
    details.focus()
    details.evaluate("pane => pane.scrollTop = 300")
    reply.evaluate("({firstChild: text}) => getSelection().setBaseAndExtent(text, 7, text, 13)")

    turn.text("and the last")
    expect(reply).to_contain_text("and the last")
    turn.tool("search", {}).result("")
    turn.run.end()
    expect(page.locator(".run .title .badge")).to_have_text("success")
    expect(reply).to_contain_text("and the last")
    expect(details).to_be_focused()
    assert details.evaluate("pane => [pane.scrollTop, `${getSelection()}`]") == [300, "line 1"]


@pytest.mark.parametrize("earlier_turns", [0, 60])
def test_a_running_run_opens_at_its_end_and_stays_there(page, serve, host, earlier_turns):
    run = host.run()
    for _ in range(earlier_turns):
        run.turn("Count").end()
    (turn := run.turn("Count")).text("the first\n")
    page.goto(serve("chat").url)
    open_run(page, "Count")
    expect(details := page.locator(".details")).to_contain_text("the first")
    turn.text("line\n" * 100 + "the last")
    expect(details).to_contain_text("the last")
    assert details.evaluate("pane => pane.scrollHeight - pane.scrollTop - pane.clientHeight") < 2
    expect(fact(page.locator(".run > header"), "Duration")).to_have_text(re.compile(r"\d"))


def test_a_lost_run_is_drawn_up_to_its_last_event(page, serve, tmp_path):
    script = [
        (0, po.RunStartContext(run_id="a")),
        (0, po.TurnStartContext(0, query="first", run_id="a")),
        *((second, po.TextDeltaContext(0, "word ", run_id="a")) for second in (1, 2, 15)),
        (99, po.ProducerLostContext(7)),
    ]
    page.goto(serve(write_script(tmp_path / "events.jsonl", script)).url)
    open_run(page, "first")
    expect(tree_rows(page)).to_contain_text(["Run", "cut off"])
    expect(page.locator(".axis .track")).to_contain_text("15.0 s")
    widths = page.locator(".span").evaluate_all("all => all.map(({style}) => style.width)")
    assert widths == ["100%", "100%"]


def test_a_call_shows_its_latest_progress_and_a_run_what_came_after_its_end(page, serve, host):
    turn = host.run().turn("Build")
    turn.tool("make", {}, call_id="c")
    for step in range(120):
        turn.emit(po.UserEventContext(po.Progress(f"step {step}"), turn=0, call_id="c"))
    page.goto(serve("chat").url)
    open_run(page, "Build")
    expect(page.locator("a.call")).to_contain_text("step 119")
    expect(page.locator(".details .note")).to_have_count(0)
    turn.run.end()
    host.emit(po.UsageContext(0, 500, 1, run_id=turn.run.id))
    expect(page.get_by_text("1 event came after its end")).to_be_visible()
    expect(page.locator(".details .note")).to_contain_text("usage")
    page.get_by_role("link", name="1 call").click()
    expect(page.get_by_role("searchbox", name="Run")).to_have_value(turn.run.id)
    expect(page.locator(".summary")).to_have_text("1 call")


def test_the_thinking_of_an_attempt_that_was_taken_back_is_gone(page, serve, host):
    turn = host.run().turn("Think")
    turn.thinking("a wrong idea")
    page.goto(serve("chat").url)
    open_run(page, "Think")
    turn.thinking(", and another")
    expect(page.locator(".thinking .value")).to_have_text("a wrong idea, and another")
    turn.emit(po.AttemptResetContext(0))
    turn.text("An answer.")
    expect(page.locator(".reply")).to_have_text("An answer.")
    expect(page.locator(".thinking")).to_have_count(0)
