import urllib.request

import pytest

import pyobserver as po
from tests.support import cli_command, require, wait_until


@pytest.mark.parametrize("by", ["name", "path"])
def test_serve_shows_the_lag_of_readers_and_consumers(by, start_process, tmp_path):
    require("uvicorn")
    parse = require("prometheus_client.parser").text_string_to_metric_families
    journal, host = tmp_path / "runs", po.ObserverHost()

    def scrape(name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}metrics", timeout=20) as reply:
            samples = [one for family in parse(reply.read().decode()) for one in family.samples]
        return {(*one.labels.values(),): one.value for one in samples if one.name.endswith(name)}

    with po.EventHub(name="chat", journal=journal) as hub, hub.subscribe():
        host.register(hub)
        server = start_process(
            cli_command("serve", "chat" if by == "name" else journal, "--port", 0)
        )
        url = server.stdout.readline().split()[-1]
        turn = host.run().turn()
        for _ in range(8):
            turn.text("x")
        with po.read_events(journal, consumer="billing") as billing:
            billing.recv_batch(3)
            billing.commit()
        wait_until(lambda: scrape("_events_total").get(("text.delta",)) == 8)
        assert max(scrape("reader_lag_events").values()) == 10
        assert max(scrape("reader_lag_seconds").values()) > 0
        assert scrape("consumer_lag_seconds")["billing",] > 0
        assert scrape("unsaved_rings") == {(): 0}
    assert scrape("consumer_lag_events") == {("billing",): 7}
    journal.rename(tmp_path / "gone")
    assert scrape("consumer_lag_events") == {}
