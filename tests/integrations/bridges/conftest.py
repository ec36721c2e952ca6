import os
import subprocess

import pytest

from tests.integrations.bridges.nats_server import NatsServer
from tests.support import cli_command

_OUTSIDE_SETTINGS = ("NATS_", "OTEL_")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(_OUTSIDE_SETTINGS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start(*args, **options):
        servers.append(NatsServer(tmp_path / f"nats-{len(servers)}", *args, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def start_bridge(start_process):
    """Start `pyobserver bridge`, and return once it reads its source."""

    def start(*args):
        bridge = start_process(cli_command("bridge", *args), stderr=subprocess.PIPE)
        said = []
        for line in bridge.stderr:
            if line.startswith(("pyobserver: forwarding", "pyobserver: exporting")):
                return bridge
            said.append(line)
        pytest.fail(f"the bridge ended: {said}")

    return start
