"""What it costs to load the package."""

import os
import subprocess
import sys

import pytest


def import_ms(statement):
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    # With bytecode cached, as it is once installed.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code]
    return lambda: float(subprocess.check_output(command, env=environment)) * 1000


@pytest.mark.parametrize(
    ("statement", "targets"),
    [
        ("import pyobserver", {"`import asyncio`": 1}),
        ("from pyobserver import EventHub, ObserverHost", {}),
    ],
)
def test_import(race, statement, targets):
    peers = {"`import asyncio`": import_ms("import asyncio")}
    race(f"`{statement}`", import_ms(statement), peers, unit="ms", targets=targets)
