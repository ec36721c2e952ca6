# ruff: noqa: E402
"""Under a limit of the server or the account, we either work or raise an error that names it."""

import json

import pytest

from pyobserver import EventHub, HubError, ObserverHost, TextDeltaContext
from pyobserver.cli import main
from tests.integrations.bridges.helpers import deltas, noise, take
from tests.support import released, require, run_python

require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe, wire

LOGIN = "ann:oar"


def account(jetstream="max_streams: -1", more="", permissions="publish: '>'"):
    user = f"{{ user: ann, password: oar, permissions: {{ {permissions} }} }}"
    return f"accounts {{ CREW {{ jetstream {{ {jetstream} }}, users: [{user}]\n{more} }} }}"


def denied(action, subject):
    return account(permissions=f"{action}: {{ deny: '{subject}' }}")


def forward(url, events, **options):
    with Forwarder(url, "chat", **options) as forwarder:
        forwarder.send(events)
        forwarder.flush()


def stored(url, **options):
    return list(subscribe(url, "chat", "oldest", follow=False, **options))


def use_everything(url):
    """Use the stream, the bucket and each kind of consumer."""
    events = deltas(1, 3, text=noise(20_000))
    forward(url, events[:1], hub="chat")
    with subscribe(url, "chat", durable="d") as reader:
        forward(url, events[1:], max_age_s=3600)
        assert take(reader, 2) == events[1:]
    assert stored(url, durable="d") == []
    assert stored(url) == events


WORKABLE = {
    "max_bytes_required": (account("max_bytes_required: true"), ""),
    "a quota of just 1 GiB": (account("max_bytes_required: true, max_file: 1GB"), ""),
    "a small quota": (account("max_file: 4MB, max_mem: 0"), ""),
    "max_stream_bytes": (account("max_bytes_required: true, disk_max_stream_bytes: 1MB"), ""),
    "a small server": (
        account("max_bytes_required: true"),
        "max_file_store: 8MB, max_mem_store: 0",
    ),
    "max_streams": (account("max_streams: 2"), ""),
    "max_consumers": (account("max_consumers: 1"), ""),
    "max_ack_pending": (account("max_ack_pending: 1"), "limits { max_ack_pending: 1 }"),
    "max_request_batch": (account(), "limits { max_request_batch: 1 }"),
    "duplicate_window": (account(), "limits { duplicate_window: '1s' }"),
    "the account's max_payload": (account(more="limits { max_payload: 3000 }"), ""),
    "no deleting of consumers": (denied("publish", "$JS.API.CONSUMER.DELETE.>"), ""),
    "no asking for the quota": (denied("publish", "$JS.API.INFO"), ""),
}


@pytest.mark.parametrize(("config", "limits"), WORKABLE.values(), ids=WORKABLE)
def test_everything_works_under_a_limit_that_leaves_room(start_server, config, limits):
    use_everything(start_server(config, limits=limits).url_for(LOGIN))


REFUSED = {
    "maximum number of streams": account("max_streams: 1"),
    "insufficient storage": account("max_file: 0, max_mem: 1MB"),
    "not enabled for account": "accounts { CREW { users: [{ user: ann, password: oar }] } }",
    "maximum subscriptions": account(more="limits { max_subscriptions: 1 }"),
    "maximum payload": account(more="limits { max_payload: 300 }"),
    "maximum account active connections": account(more="limits { max_connections: 1 }"),
    'publish to "pyobserver.chat.p"': denied("publish", "pyobserver.>"),
    'publish to "$js.api.stream.create': denied("publish", "$JS.API.STREAM.CREATE.>"),
    'publish to "$js.api.consumer.create': denied("publish", "$JS.API.CONSUMER.CREATE.>"),
    'publish to "$js.api.consumer.msg.next': denied("publish", "$JS.API.CONSUMER.MSG.>"),
    'publish to "$kv.pyobserver': denied("publish", "$KV.>"),
    'subscription to "_inbox': denied("subscribe", "_INBOX.>"),
}


@pytest.mark.parametrize(("cause", "config"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_is_an_error_that_names_it(start_server, cause, config):
    with pytest.raises(HubError) as refusal:
        use_everything(start_server(config).url_for(LOGIN))
    assert cause in str(refusal.value).lower()


def test_the_bridge_ends_with_its_hub_where_max_bytes_is_required(start_server, start_bridge):
    url, host = start_server(account("max_bytes_required: true")).url_for(LOGIN), ObserverHost()
    with EventHub(name="chat") as hub:
        host.register(hub)
        bridge = start_bridge("chat", "--nats", url)
        host.on_text_delta(TextDeltaContext(0, "Ahoy"))
    assert bridge.wait(20) == 0
    assert [seen.event.delta for seen in stored(url)] == ["Ahoy"]


def test_an_idle_bridge_ends_when_its_last_events_are_refused(start_server, start_bridge, tmp_path):
    url = start_server(denied("publish", "pyobserver.>")).url_for(LOGIN)
    (ledger := tmp_path / "events.jsonl").write_text(deltas(1, 1)[0].to_json() + "\n")
    bridge = start_bridge(ledger, "--nats", url, "--name", "chat", "--follow")
    assert bridge.wait(20) == 1
    [line] = bridge.stderr
    assert "permissions violation for publish" in line


@pytest.mark.parametrize("command", ["tail", "stats", "audit"])
def test_a_command_that_may_not_read_says_so(start_server, capsys, command):
    url = start_server(denied("publish", "$JS.API.CONSUMER.MSG.>")).url_for(LOGIN)
    forward(url, deltas(1, 1))
    assert main([command, f"{url}/chat"]) == 1
    assert "permissions violation" in capsys.readouterr().err


def test_a_default_size_shrinks_with_a_notice_and_a_given_size_does_not(start_server, caplog):
    server = start_server(account("max_file: 64MB"))
    with pytest.raises(HubError, match="pyobserver_chat: insufficient storage"):
        forward(server.url_for(LOGIN), [], max_bytes=65 << 20)
    forward(server.url_for(LOGIN), [])
    assert server.stream(login=LOGIN).config.max_bytes == 32 << 20
    assert "keeps 32 MiB" in caplog.text


def test_a_quota_that_others_have_used_up_is_an_error(start_server):
    async def fill(js):
        await js.add_stream(name="other", subjects=["other"])
        await js.publish("other", bytes(900_000))

    server = start_server(account("max_file: 1MB"))
    forward(server.url_for(LOGIN), deltas(1, 1))
    server.jetstream(fill, LOGIN)
    with pytest.raises(HubError, match="resource limits exceeded for account"):
        forward(server.url_for(LOGIN), deltas(2, 2, text=noise(600_000)))


def test_a_reader_keeps_to_max_request_batch_with_one_consumer(start_server):
    server = start_server(limits="limits { max_request_batch: 16 }")
    with Forwarder(server.url, "chat") as forwarder:
        for seen in deltas(1, 100):
            forwarder.send([seen])
    before = server.jetstream(lambda js: js.account_info()).api.total
    assert stored(server.url) == deltas(1, 100)
    assert server.jetstream(lambda js: js.account_info()).api.total - before < 8


def test_a_reader_keeps_to_max_pending(start_server):
    url = start_server("max_payload: 64KB, max_pending: 128KB").url
    forward(url, events := deltas(1, 20, text=noise(400_000)))
    assert stored(url) == events


def test_a_message_larger_than_a_pull_is_read(start_server):
    server, events = start_server("max_payload: 8MB"), deltas(1, 1, text=noise(9_000_000))
    [(body, _)] = wire.encode("p", events)
    forward(server.url, [])
    headers = wire.Label(0, 1).headers()
    server.jetstream(lambda js: js.publish("pyobserver.chat.p", body, 20, headers=headers))
    assert len(body) > 4 << 20
    assert stored(server.url) == events


def test_one_reader_too_many_is_refused_and_the_other_outlasts_a_restart(start_server):
    server = start_server(account("max_consumers: 1"))
    forward(url := server.url_for(LOGIN), deltas(1, 1))
    with subscribe(url, "chat", "oldest") as reader:
        assert take(reader, 1) == deltas(1, 1)
        with pytest.raises(HubError, match="maximum consumers"):
            stored(url)
        server.kill()
        server.start()
        forward(url, deltas(2, 2))
        assert take(reader, 1) == deltas(2, 2)


def test_a_durable_reader_learns_that_its_place_is_no_longer_saved(start_server):
    server = start_server(account())
    forward(url := server.url_for(LOGIN), deltas(1, 1))
    reader = subscribe(url, "chat", "oldest", durable="d")
    server.reload(denied("publish", "$KV.>"))
    with pytest.raises(HubError, match=r"violation for publish to .\$kv"):
        take(reader, 2)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"max_msgs": 1, "discard": "new"}, "maximum messages exceeded"),
        ({"max_msg_size": 20}, "message size exceeds maximum"),
        ({"no_ack": True}, "has no_ack"),
        ({"subjects": ["other.>"]}, "does not take the subjects pyobserver.chat"),
        ({"retention": "workqueue"}, "(?i)workqueue|ack policy"),
    ],
)
def test_an_unfit_stream_that_someone_else_made_is_an_error(server, config, cause):
    def cross():
        forward(server.url, deltas(1, 1) + deltas(1, 1, "q"))
        stored(server.url)

    config = {"name": "pyobserver_chat", "subjects": ["pyobserver.>"]} | config
    server.jetstream(lambda js: js.add_stream(**config))
    with pytest.raises(HubError, match=cause):
        cross()


def test_a_stream_may_limit_its_consumers(server):
    """Servers before 2.10 ignore `consumer_limits`."""
    limits = {"inactive_threshold": 5 * 10**9, "max_ack_pending": 1}
    config = {"name": "pyobserver_chat", "subjects": ["pyobserver.chat.*"]}
    request = json.dumps(config | {"consumer_limits": limits}).encode()
    server.jetstream(lambda js: js._api_request("$JS.API.STREAM.CREATE.pyobserver_chat", request))
    use_everything(server.url)


def test_what_the_last_release_stored_is_read_and_continued(server):
    code = """
        import sys
        from pyobserver import ObservedEvent, TextDeltaContext
        from pyobserver.integrations import nats
        with nats.Forwarder(sys.argv[1], "chat") as forwarder:
            forwarder.send(
                ObservedEvent(TextDeltaContext(0, str(n), run_id="r"), "p", n, n * 1001)
                for n in range(1, 4)
            )
        with nats.subscribe(sys.argv[1], "chat", "oldest", durable="d") as reader:
            reader.recv(20)
    """
    run_python(code, server.url, **released())
    forward(server.url, deltas(2, 5), hub="chat")
    assert stored(server.url) == deltas(1, 5)
    assert stored(server.url, durable="d") == deltas(2, 5)


def test_the_permissions_that_the_manual_lists_are_enough(start_server):
    calls = [f"STREAM.{call}.*" for call in ("INFO", "CREATE", "UPDATE", "MSG.GET")]
    calls += ["CONSUMER.CREATE.pyobserver_chat", "CONSUMER.MSG.NEXT.pyobserver_chat.*"]
    subjects = ["pyobserver.chat.*", "$KV.pyobserver.>", *(f"$JS.API.{call}" for call in calls)]
    permissions = f"publish: {json.dumps(subjects)}, subscribe: '_INBOX.>'"
    use_everything(start_server(account(permissions=permissions)).url_for(LOGIN))


def test_replicas_need_a_cluster(server):
    with pytest.raises(HubError, match="replicas > 1 not supported"):
        forward(server.url, [], replicas=3)
