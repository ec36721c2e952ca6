import contextlib

import pytest

from tests.integrations.web.api.asking import Api
from tests.support import require


@pytest.fixture
def app():
    """Runs `create_app(source, **options)` in this process, and gives its `Api`."""
    require("prometheus_client"), require("httpx")
    web, testclient = require("pyobserver.integrations.web"), require("starlette.testclient")
    with contextlib.ExitStack() as stack:

        def start(source, **options):
            made = web.create_app(source, **options)
            client = testclient.TestClient(made, base_url="http://localhost")
            return Api(stack.enter_context(client))

        yield start


@pytest.fixture
def served(serve):
    """Runs `pyobserver serve`, and gives its `Api`, which has the `server`."""
    httpx = require("httpx")
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            server = serve(*args, **options)
            client = httpx.Client(
                base_url=f"http://127.0.0.1:{server.port}", trust_env=False, timeout=60
            )
            api = Api(stack.enter_context(client))
            api.server = server
            return api

        yield start
