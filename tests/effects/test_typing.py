import subprocess
import sys

from tests.support import ROOT, require

PROGRAM = """
import httpx, httpx2
from typing_extensions import assert_type
from pyobserver.effects import Recording, async_http_client, http_client

assert_type(http_client(Recording(), timeout=1), httpx2.Client)
assert_type(http_client(Recording(), library="httpx"), httpx.Client)
assert_type(async_http_client(Recording(), library="httpx2"), httpx2.AsyncClient)
assert_type(async_http_client(Recording(), library="httpx"), httpx.AsyncClient)
"""


def test_a_type_checker_knows_which_client_it_gets(tmp_path):
    for package in "mypy", "httpx", "httpx2":
        require(package)
    options = ["--follow-imports=silent", "--cache-dir", tmp_path, "-c", PROGRAM]
    command = [sys.executable, "-m", "mypy", "--config-file=", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
