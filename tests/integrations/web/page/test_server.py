"""The page when its server or an agent goes away, refuses it, or stands under a prefix."""

import socket
import subprocess

import pyobserver as po
from tests.feed.test_run_feed import OPEN_RUN
from tests.integrations.web.page.steps import expect, fact, open_run, recording, titles
from tests.support import require

LEDGER_WRITER = """
    import sys
    from pyobserver import EventLedgerObserver, ObserverHost
    host = ObserverHost()
    host.register(ledger := EventLedgerObserver(sys.argv[1]))
    turn = host.run().turn("never answered")
    ledger.flush()
    print(flush=True)
    sys.stdin.read()
"""

MOUNTED = """
    import sys, socket, uvicorn
    from starlette.applications import Starlette
    from starlette.routing import Mount
    from pyobserver.integrations.web import create_app
    inner = create_app("chat", token="dummy")
    app = Starlette(routes=[Mount("/admin/agents", inner)], lifespan=inner.router.lifespan_context)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[1]))])
"""


def stop(server, page):
    server.kill(), server.wait()
    expect(page.locator(".connection")).to_have_text("reconnecting")


def test_the_run_of_a_ledger_whose_writer_is_killed_is_lost(page, serve, start_process, tmp_path):
    writer = start_process(LEDGER_WRITER, tmp_path)
    writer.stdout.readline()
    page.goto(serve(tmp_path).url)
    open_run(page, "never answered")
    outcomes = page.locator(".rows .badge, .run .title .badge")
    expect(outcomes).to_have_text(["running", "running"])
    writer.kill()
    expect(outcomes).to_have_text(["lost", "lost"])


def test_a_run_that_ends_while_the_server_is_down_has_its_real_end(page, serve, tmp_path):
    with recording(tmp_path) as host:
        turn = host.run().turn("slow")
        server = serve(tmp_path)
        page.goto(server.url)
        open_run(page, "slow")
        expect(page.locator(".run .title .badge")).to_have_text("running")
        stop(server, page)
        turn.run.end("ValueError: the real end")
    serve(tmp_path, "--port", server.port)
    expect(page.locator(".rows .badge, .run .title .badge")).to_have_text(["failure", "failure"])
    expect(page.locator(".details")).to_contain_text("ValueError: the real end")


def test_a_restart_of_the_server_doubles_no_figure(page, serve, host):
    def add_run():
        with host.run() as run, run.turn() as turn:
            turn.usage(100, 10, cost=1)
            turn.tool("search", {}).result("")

    add_run(), add_run()
    server = serve("chat")
    page.goto(server.url)
    figures = page.locator(".totals .figure")
    expect(figures).to_contain_text(["2", "0", "2", "200", "20", "$2.00"])
    stop(server, page)
    expect(page.get_by_text("What you see may be out of date")).to_be_visible()
    add_run()
    serve("chat", "--port", server.port)
    expect(figures).to_contain_text(["3", "0", "3", "300", "30", "$3.00"])
    expect(titles(page)).to_have_count(3)
    expect(page.locator(".warnings")).to_be_empty()


def test_live_text_and_losses_are_not_repeated_by_a_restart(page, serve, hub, start_process):
    server = serve("chat")
    producer = start_process(OPEN_RUN)
    page.goto(server.url)
    open_run(page, "theirs")
    expect(page.locator(".reply")).to_have_text("so far")
    hub.on_event(po.ObservedEvent(po.CustomContext("x", 1), "other", 8, 1, missed=7))
    expect(page.locator(".losses")).to_have_text("7 events missed")
    stop(server, page)
    with page.expect_response("**/live"):
        serve("chat", "--port", server.port)
    expect(page.locator(".connection")).to_have_text("connected")
    expect(page.locator(".reply")).to_have_text("so far")
    producer.kill()
    expect(page.locator(".losses")).to_have_text("7 events missed · 1 producer lost")
    expect(page.locator(".details")).to_contain_text("ProducerLost")


def test_a_wrong_token_gets_one_message_and_no_retries(page, serve, host):
    host.run(run_id="private").end()
    server = serve("chat", "--token", "right")
    page.clock.install()
    page.goto(server.url.replace("right", "wrong"))
    expect(page.get_by_role("heading")).to_have_text(["The token is wrong"])
    page.wait_for_load_state("networkidle")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.clock.run_for(60_000)
    page.get_by_label("Token").fill("right")
    assert asked == []
    page.keyboard.press("Enter")
    expect(titles(page)).to_have_text(["private"])


def test_the_token_is_in_no_address_and_a_sent_link_asks_for_it(new_page, serve, host):
    host.run(run_id="private").end()
    page, other = new_page(), new_page()
    page.goto(serve("chat", "--token", "dummy&token").url)
    open_run(page, "private")
    page.reload()
    expect(fact(page, "Id")).to_have_text("private")
    links = page.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert [url for url in [page.url, *links] if "dummy" in url] == []

    other.goto(page.url)
    expect(other.get_by_role("heading")).to_have_text(["This server needs a token"])
    other.get_by_label("Token").fill("dummy&token")
    other.get_by_role("button", name="Open").click()
    expect(fact(other, "Id")).to_have_text("private")


def test_it_works_under_a_prefix(page, host, start_process):
    require("uvicorn")
    turn = host.run().turn("mounted")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number, port = listener.fileno(), listener.getsockname()[1]
        start_process(MOUNTED, number, pass_fds=[number], stdout=subprocess.DEVNULL)
    paths = []
    page.on("request", lambda request: paths.append(request.url.split(str(port), 1)[1]))
    page.goto(f"http://127.0.0.1:{port}/admin/agents?token=dummy")
    open_run(page, "mounted")
    turn.text("here too")
    expect(page.locator(".reply")).to_have_text("here too")
    assert [path for path in paths if not path.startswith("/admin/agents")] == []
