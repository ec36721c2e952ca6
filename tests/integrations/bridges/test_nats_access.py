# ruff: noqa: E402
import base64
import os
import ssl

import pytest

from pyobserver import HubError
from tests.integrations.bridges.helpers import deltas
from tests.support import require

require("nats")

from pyobserver.integrations.nats import Forwarder, subscribe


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


def test_a_wrong_token_is_refused_and_never_shown(start_server):
    server = start_server("authorization { token: right }")
    assert crosses(server.url.replace("//", "//right@"))
    with pytest.raises(HubError, match="Authorization") as refusal:
        subscribe(server.url.replace("//", "//wrong@"), "chat")
    assert "wrong" not in str(refusal.value)


def test_an_nkey_logs_in(start_server, tmp_path, monkeypatch):
    nkeys = require("nkeys")
    raw = bytes([nkeys.PREFIX_BYTE_SEED | nkeys.PREFIX_BYTE_USER >> 5, 0]) + os.urandom(32)
    seed = base64.b32encode(raw + nkeys.crc16_checksum(raw)).rstrip(b"=")
    (tmp_path / "user.nk").write_bytes(seed + b"\n")
    public = nkeys.from_seed(bytearray(seed)).public_key.decode()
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


def test_a_server_without_jetstream_is_named_as_the_cause(start_server):
    with pytest.raises(HubError, match="started with -js"):
        Forwarder(start_server(jetstream=False).url, "chat")


def test_a_server_that_is_down_fails_at_once_unless_another_is_listed(start_server):
    down, up = start_server(), start_server()
    down.kill()
    with pytest.raises(HubError, match=f"NATS at {down.url}: .*[Cc]onnect"):
        subscribe(down.url, "chat")
    assert crosses(f"{down.url},{up.url}", dont_randomize=True)
