"""Run the tests of each extra on the lowest versions that pyproject.toml allows.

Usage: floors.py [PYTEST_FLAG ...]

The floors cannot all be installed together, since a framework asks for a newer SDK than we do.
So each trial has an environment of its own, in which only its extras are held at their floors.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import tomllib
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIRED = "dependencies"
REQUIREMENTS = {REQUIRED: PROJECT["dependencies"], **PROJECT["optional-dependencies"]}
# All else is as new as it was on this day, so that another project's release cannot fail a change.
AS_OF = "2026-12-30"


class Trial(NamedTuple):
    extras: str
    also_installed: str
    pytest_arguments: str


BRIDGES = "tests/integrations/bridges"
FRAMEWORKS = "tests/integrations/frameworks"
WEB = "tests/integrations/web"
TRIALS = [
    Trial(
        f"{REQUIRED} bedrock cost top serve otel nats",
        "fastapi httpx httpx2 openai trustme",
        "tests/events tests/runs tests/cli/test_top.py tests/streams/test_bedrock.py "
        f"{BRIDGES}/test_otel_observer.py {BRIDGES}/test_otel_bridge.py "
        f"{BRIDGES}/test_nats_access.py {BRIDGES}/test_nats_subscribe.py "
        f"{WEB} --ignore={WEB}/page "
        # This test reads the conventions from the SDK, and an old SDK has old ones.
        "-k 'not test_our_names_are_those_of_the_conventions'",
    ),
    Trial(
        "openai anthropic google-genai litellm langchain",
        "aiohttp genai-prices langchain langchain-anthropic langchain-openai mcp requests trustme",
        f"tests/streams {FRAMEWORKS}/test_client.py {FRAMEWORKS}/test_langchain.py",
    ),
    Trial(
        "langgraph openai-agents pydantic-ai mcp",
        "anthropic boto3 google-genai langchain langchain-anthropic langchain-openai litellm "
        "opentelemetry-sdk trustme",
        f"{FRAMEWORKS} --ignore={FRAMEWORKS}/test_client.py",
    ),
]


def floor(requirement: str) -> str:
    """Turn `name>=1.2` into `name==1.2`."""
    parsed = Requirement(requirement)
    lowest = [each.version for each in parsed.specifier if each.operator == ">="]
    if not lowest:
        sys.exit(f"{requirement} has no lowest version in pyproject.toml")
    return f"{parsed.name}=={lowest[0]}"


def run(*command: str) -> None:
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def attempt(trial: Trial, venv: str) -> None:
    extras = trial.extras.split()
    floors = sorted({floor(each) for extra in extras for each in REQUIREMENTS[extra]})
    print("\n--", *floors, flush=True)
    project = ".[{}]".format(",".join(extra for extra in extras if extra != REQUIRED))
    packages = ["--editable", project, "--group", "core-test", *trial.also_installed.split()]
    uv = [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "venv", "--python", sys.executable, venv)
    run(*uv, "pip", "install", "--python", venv, "--exclude-newer", AS_OF, *packages, *floors)
    run(f"{venv}/bin/python", "-m", "pytest", *shlex.split(trial.pytest_arguments), *sys.argv[1:])


if __name__ == "__main__":
    tried = {extra for trial in TRIALS for extra in trial.extras.split()}
    if untried := REQUIREMENTS.keys() - tried:
        sys.exit(f"no trial has the extras {sorted(untried)}: add them to TRIALS")
    for trial in TRIALS:
        with tempfile.TemporaryDirectory() as venv:
            attempt(trial, venv)
