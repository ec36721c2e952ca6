from tests.web.conftest import host, hub  # noqa: F401
