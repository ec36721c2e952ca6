from tests.cli.conftest import cli, plain_surroundings  # noqa: F401
