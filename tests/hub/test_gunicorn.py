"""The recipe in docs/hub.md."""

import signal
import socket
import sys
import urllib.request

import pytest

from pyobserver import attach
from tests.support import doc_examples, require

APP = """
from pyobserver import EventHub, ObserverHost
{recipe}

def app(environ, start_response):
    with host.run() as run, run.turn() as turn:
        turn.text(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [b""]
"""


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["opened apart", "inherited"])
def test_workers_that_come_and_go_are_all_read(tmp_path, start_process, options):
    require("gunicorn")
    [recipe] = doc_examples("docs/hub.md", "py")
    (tmp_path / "shop.py").write_text(APP.format(recipe=recipe))
    with socket.create_server(("127.0.0.1", 0)) as listener, attach("api", follow=True) as sub:
        command = [sys.executable, "-m", "gunicorn", "shop:app", "--workers=2", "--max-requests=3"]
        command += [f"--bind=fd://{listener.fileno()}", *options]
        server = start_process(command, cwd=tmp_path, pass_fds=[listener.fileno()])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            for number in range(9):
                direct.open(f"http://127.0.0.1:{listener.getsockname()[1]}/{number}").close()
        finally:
            server.send_signal(signal.SIGTERM)
            server.wait(60)
        events = sub.recv_batch()
    deltas = [seen for seen in events if seen.kind == "text.delta"]
    assert sorted(seen.event.delta for seen in deltas) == [f"/{number}" for number in range(9)]
    assert len({seen.producer for seen in deltas}) >= 3
    assert sub.missed == 0
