"""Stopping a run and answering a waiting call."""

import re
import signal

from pyobserver.control import Control
from tests.integrations.web.page.steps import CONTROL, expect, open_run, show_view
from tests.support import wait_until

ASKING = """
    import pyobserver as po
    from pyobserver.control import RemoteConfirm
    from pyobserver.tools import PatternPolicy, ToolContext, ToolGate
    host = po.ObserverHost()
    host.register(hub := po.EventHub(name="chat", control=True))
    gate = ToolGate(PatternPolicy(ask="deploy"), confirm=RemoteConfirm(hub, timeout=100))
    call, turn = po.ToolCall("c", "deploy", {}), host.run().turn()
    print(gate.run(lambda _: "done", call, ToolContext("s"), turn=turn).output, flush=True)
    input()
"""


def test_a_run_is_stopped_in_the_name_of_who_asked(page, serve, agent):
    with agent.host.run() as run, run.turn("endless"):
        page.goto(serve("chat", *CONTROL).url)
        open_run(page, "endless")
        page.get_by_role("button", name="Stop run").click()
        page.get_by_label("Your name").fill("ada")
        page.get_by_label("Reason").fill("it loops")
        assert not run.cancel_token.cancelled
        page.get_by_role("button", name="Stop it now").click()
        expect(page.get_by_text("The run was told to stop")).to_be_visible()
        assert run.cancel_token.cancelled
    expect(page.locator(".run .title .badge")).to_have_text("cancelled")
    for word in ("ada", "it loops"):
        expect(page.locator(".details")).to_contain_text(word)


def test_waiting_calls_are_approved_and_rejected_with_their_whole_input(page, serve, agent):
    turn = agent.host.run().turn("ship it")
    script = "echo fine; " * 2000 + "echo the last word"
    first = agent.ask(turn, {"script": script})
    page.goto(serve("chat", *CONTROL).url)
    show_view(page, "Approvals 1")
    cards = page.get_by_role("article")
    expect(cards.locator("pre")).to_contain_text(script)
    assert cards.locator("pre").evaluate("pre => pre.scrollHeight <= pre.clientHeight")
    cards.get_by_label("Your name").fill("ada")
    cards.get_by_label("Your name").press("Enter")
    second = agent.ask(turn, {"script": "rm -r build"}, "c2")
    expect(cards.locator(".badge")).to_have_text(["waiting", "waiting"])
    expect(cards.last.get_by_label("Your name")).to_have_value("ada")
    expect(page).to_have_title(re.compile(r"^\(2\) "))

    cards.first.get_by_role("button", name="Approve").click()
    assert first.result(20).output == "done"
    cards.last.get_by_label("Your name").fill("bob")
    cards.last.get_by_label("Reason").fill("keep the build")
    cards.last.get_by_role("button", name="Reject").click()
    assert "keep the build" in second.result(20).output
    expect(cards.locator(".badge")).to_have_text(["approved", "rejected"])
    show_view(page, "Audit")
    expect(page.locator("tbody tr")).to_contain_text(["bob", "ada"])


def test_a_call_answered_elsewhere_makes_no_room_for_another_under_the_pointer(page, serve, agent):
    turn, control = agent.host.run().turn(), Control("chat")
    agent.ask(turn, {"version": 1})
    [question] = wait_until(control.pending)
    agent.ask(turn, {"version": 2}, "c2")
    page.goto(serve("chat", *CONTROL).url)
    show_view(page, "Approvals 2")
    approve = page.get_by_role("article").last.get_by_role("button", name="Approve")
    place = approve.bounding_box()
    control.reject(question.id, by="bob")
    expect(page.locator("article .badge")).to_have_text(["no longer waiting", "waiting"])
    expect(page.get_by_role("button", name="Approve")).to_have_count(1)
    assert approve.bounding_box() == place


def test_a_call_of_a_silent_agent_is_not_taken_to_be_over(page, serve, start_process):
    agent = start_process(ASKING)
    page.goto(f"{serve('chat', *CONTROL).url}#/approvals")
    expect(standing := page.locator("article .badge")).to_have_text("waiting")
    agent.send_signal(signal.SIGSTOP)
    try:
        expect(standing).to_have_text("its agent does not answer")
    finally:
        agent.send_signal(signal.SIGCONT)
    page.get_by_role("button", name="Approve").click()
    assert agent.stdout.readline() == "done\n"


def test_without_control_nothing_offers_it(page, serve, agent):
    agent.host.run().turn("endless")
    url = serve("chat").url
    page.goto(url)
    open_run(page, "endless")
    expect(page.locator(".connection")).to_have_text("connected")
    expect(page.get_by_role("button", name="Stop run")).to_have_count(0)
    expect(page.get_by_role("link", name="Approvals")).to_have_count(0)
    page.goto(f"{url}#/approvals")
    expect(page.get_by_text("Control is off")).to_be_visible()
