from tests.integrations.web.conftest import host, hub  # noqa: F401
