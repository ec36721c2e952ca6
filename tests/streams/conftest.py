import socket

import pytest

from tests.model_server import ModelServer


@pytest.fixture
def turn(host, log):
    """An open turn. The log holds only what follows its start."""
    with host.run() as run, run.turn() as turn:
        log.reset()
        yield turn


@pytest.fixture
def server(monkeypatch):
    """A model server. An SDK that looks up any other host is stopped, and fails the test."""
    look_up, others = socket.getaddrinfo, []

    def only_loopback(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not the test's server")
        return look_up(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    with ModelServer() as server:
        yield server
    assert not others
