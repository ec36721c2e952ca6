import subprocess

import pytest

from pyobserver import EventHub, ObserverHost
from tests.support import cli_command, require


@pytest.fixture
def hub():
    with EventHub(name="chat") as hub:
        yield hub


@pytest.fixture
def host(hub):
    host = ObserverHost()
    host.register(hub)
    return host


@pytest.fixture
def serve(start_process):
    """Start `pyobserver serve` on a free port. The process has `url` and `port`."""
    for package in ("starlette", "uvicorn", "prometheus_client"):
        require(package)

    def start(source, *options, **process_options):
        command = cli_command("serve", source, "--port", 0, *options)
        server = start_process(command, stderr=subprocess.PIPE, **process_options)
        line = server.stdout.readline()
        assert line.startswith("serving at http://127.0.0.1:"), server.stderr.read()
        server.url = line.split()[-1]
        server.port = int(server.url.split(":")[2].split("/")[0])
        return server

    return start
