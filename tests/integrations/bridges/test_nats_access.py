# ruff: noqa: E402
import ssl
import time

import pytest

from pyobserver import HubError, read_events
from pyobserver.cli import main
from tests.integrations.bridges.helpers import deltas, take
from tests.integrations.bridges.nats_logins import Operator, new_key
from tests.support import require

require("nats")

from pyobserver.integrations.nats import Forwarder, link, subscribe


def crosses(url, **options):
    with Forwarder(url, "chat", **options) as forwarder:
        forwarder.send(deltas(1, 2))
    return list(subscribe(url, "chat", "oldest", follow=False, **options)) == deltas(1, 2)


def test_a_password_comes_from_the_url_an_option_or_the_environment(start_server, monkeypatch):
    server = start_server('authorization { user: ann, password: "s3,cret" }')
    assert crosses(server.url.replace("//", "//ann:s3,cret@"))
    assert crosses(server.url, user="ann", password="s3,cret")
    monkeypatch.setenv("NATS_USER", "ann")
    monkeypatch.setenv("NATS_PASSWORD", "s3,cret")
    assert crosses(server.url)


@pytest.mark.parametrize(
    ("authorization", "login"),
    [
        ('user: ann, password: "port/starboard"', "ann:port%2Fstarboard"),
        ('user: "ann@sea:1", password: "é #?%"', "ann%40sea%3A1:%C3%A9%20%23%3F%25"),
        ('token: "to:k/en"', "to%3Ak%2Fen"),
        ('user: ann, password: "a/b@c#d?e:[f"', "ann:a/b@c#d?e:[f"),
        ('user: ann, password: "p%41ss"', "ann:p%41ss"),
        ('user: ann, password: "p%ffss"', "ann:p%ffss"),
    ],
)
def test_a_login_in_a_url_may_be_encoded_or_raw(start_server, capsys, authorization, login):
    url = start_server(f"authorization {{ {authorization} }}").url_for(login)
    assert crosses(url)
    assert list(read_events(f"{url}/chat")) == deltas(1, 2)
    assert main(["stats", f"{url}/chat", "--json"]) == 0
    assert '"events":2' in capsys.readouterr().out.replace(" ", "")


@pytest.mark.parametrize(
    "source",
    [
        "nats://ann:se/cret@{}/chat",
        "nats://ann:se#cret@{}/chat",
        "nats://ann:cret@cret@{}/chat",
        "nats://ann:se/cret@{}",
        "nats://ann:se/cret@{}/a/b",
        "nats://ann:se/cret@{}x/chat",
        "nats://ann:cret/chat",
        "nats://ann:cret,nats://cret:cret@{}/chat",
        "http://ann:cret@{}/chat",
    ],
)
def test_a_bad_url_or_login_is_an_error_without_the_password(start_server, capsys, source):
    server = start_server("authorization { user: ann, password: right }")
    assert main(["stats", source.format(f"127.0.0.1:{server.port}")]) == 1
    said = capsys.readouterr().err
    assert said.count("\n") == 1
    assert "cret" not in said


def test_a_source_may_list_several_servers_and_their_logins(start_server):
    down, other = start_server(), start_server("authorization { token: other }")
    up = start_server('authorization { token: "a/b" }')
    down.kill()
    for url in (
        f"{down.url_for('a%2Fb')},{up.url}",
        f"{down.url},{other.url_for('wrong')},{up.url_for('a/b')}",
    ):
        assert crosses(url, dont_randomize=True)
        assert list(read_events(f"{url}/chat")) == deltas(1, 2)
    with pytest.raises(HubError, match="Authorization"):
        read_events(f"{down.url},{up.url}/chat")


def test_a_password_that_is_changed_ends_both_sides_with_an_error(start_server):
    server = start_server("authorization { token: old }")
    url = server.url_for("old")
    forwarder, reader = Forwarder(url, "chat"), subscribe(url, "chat")
    server.reload("authorization { token: new }")
    with pytest.raises(HubError, match="Authorization Violation"):
        forwarder.send(deltas(1, 1))
    with pytest.raises(HubError, match="Authorization Violation"):
        reader.recv(20)
    server.reload("authorization { token: old }")
    with pytest.raises(HubError, match="Authorization Violation"), forwarder:
        forwarder.send(deltas(2, 2))


def test_credentials_that_expire_are_an_error_unless_their_file_was_renewed(start_server, tmp_path):
    operator, renewed, stale = Operator(), tmp_path / "renewed.creds", tmp_path / "stale.creds"
    url = start_server(operator.config).url
    expiry = int(time.time()) + 4
    for path in (renewed, stale):
        path.write_text(operator.credentials(expiry))
    with subscribe(url, "chat", user_credentials=renewed) as lasting:
        doomed = subscribe(url, "chat", user_credentials=stale)
        renewed.write_text(operator.credentials(), newline="\r\n")
        with pytest.raises(HubError, match="expired"):
            doomed.recv(30)
        assert crosses(url, user_credentials=str(renewed))
        assert take(lasting, 2) == deltas(1, 2)


@pytest.mark.parametrize("variable", ["NATS_CREDS", "NATS_NKEY"])
def test_a_file_that_holds_no_credentials_is_named(server, tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, str(path := tmp_path / "login"))
    with pytest.raises(HubError, match="credentials: No such file"):
        subscribe(server.url, "chat")
    path.write_text("hello\n")
    with pytest.raises(HubError, match=r"login (is|holds) no"):
        subscribe(server.url, "chat")


def test_a_wrong_token_is_refused_and_never_shown(start_server):
    server = start_server("authorization { token: right }")
    assert crosses(server.url.replace("//", "//right@"))
    with pytest.raises(HubError, match="Authorization") as refusal:
        subscribe(server.url.replace("//", "//wrong@"), "chat")
    assert "wrong" not in str(refusal.value)


def test_an_nkey_logs_in(start_server, tmp_path, monkeypatch):
    key = new_key("USER")
    (tmp_path / "user.nk").write_bytes(key.seed + b"\r\n")
    public = key.public_key.decode()
    server = start_server(f"authorization {{ users: [{{ nkey: {public} }}] }}")
    monkeypatch.setenv("NATS_NKEY", str(tmp_path / "user.nk"))
    assert crosses(server.url)


def test_tls_checks_the_server_and_shows_a_client_certificate(start_server, tmp_path, monkeypatch):
    authority = require("trustme").CA()
    ca, both = tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    files = f'cert_file: "{both}", key_file: "{both}", ca_file: "{ca}"'
    url = start_server(f"tls {{ {files}, verify: true }}").url.replace("nats:", "tls:")
    with pytest.raises(HubError, match="certificate"):
        subscribe(url, "chat")
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(both)
    assert crosses(url, tls=context)
    monkeypatch.setenv("NATS_CA", str(ca))
    monkeypatch.setenv("NATS_CERT", str(both))
    assert crosses(url)
    monkeypatch.setenv("NATS_CA", str(tmp_path / "absent.pem"))
    with pytest.raises(HubError, match=r"NATS_CA=.*absent\.pem"):
        subscribe(url, "chat")


def test_a_tls_url_never_logs_in_without_tls(start_server):
    """nats-py before 2.17 would send the token in the clear."""
    url = start_server("authorization { token: right }").url_for("right").replace("nats:", "tls:")
    with pytest.raises(HubError, match="secure connection"):
        subscribe(url, "chat")


def test_a_server_without_jetstream_is_named_as_the_cause(start_server):
    with pytest.raises(HubError, match="started with -js"):
        Forwarder(start_server(jetstream=False).url, "chat")


def test_so_is_a_server_that_comes_back_without_it(start_server, monkeypatch):
    monkeypatch.setattr(link, "_ELECTION_S", 0.3)
    server = start_server()
    with Forwarder(server.url, "chat"):
        pass
    with subscribe(server.url, "chat") as reader:
        server.restart_without_jetstream()
        with pytest.raises(HubError, match="started with -js"):
            reader.recv(30)


@pytest.mark.parametrize("scheme", ["nats", "tls"])
def test_a_login_for_tls_is_not_lent_to_a_plain_server(scheme, start_server):
    down, up = start_server(), start_server("authorization { user: ann, password: secret }")
    down.kill()
    url = f"{down.url_for('ann:secret').replace('nats', scheme)},{up.url}"
    if scheme == "nats":
        assert crosses(url)
    else:
        with pytest.raises(HubError, match="login is not valid"):
            crosses(url)


def test_a_server_that_is_down_fails_at_once_unless_another_is_listed(start_server):
    down, up = start_server(), start_server()
    down.kill()
    with pytest.raises(HubError, match=f"NATS at {down.url}: .*[Cc]onnect"):
        subscribe(down.url, "chat")
    assert crosses(f"{down.url},{up.url}", dont_randomize=True)
