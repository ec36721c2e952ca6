"""The core's tests again, on the extension built with AddressSanitizer and for plain POSIX."""

import os
import shutil
import sys

import pytest

from tests.evidence.toolchain import STRICT, require_sanitizer, run
from tests.support import ROOT, require

pytestmark = pytest.mark.timeout(900)

CORE_TESTS = ["tests/events", "tests/host", "tests/hub", "tests/ledger"]
LONG = "not 10_000 and not 50_million"


@pytest.fixture
def copy(tmp_path):
    require("setuptools")
    for name in "core", "csrc", "docs", "examples", "pyobserver", "tests":
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "*.pyc")
        )
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def build_and_test(copy, flags, tests, selection, **environment):
    compiling = {"CC": "gcc", "CFLAGS": " ".join([*STRICT, *flags]), "LDFLAGS": " ".join(flags)}
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=copy, env=os.environ | compiling)
    # The copy has no ../shared beside it, and those tests have had their run.
    environment = os.environ | environment | {"PYTHONPATH": str(copy), "PYOBSERVER_REQUIRE_ALL": ""}
    which = "import pyobserver._core as core; print(core.__file__)"
    assert run(sys.executable, "-c", which, cwd=copy, env=environment).stdout.startswith(str(copy))
    run(
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "--capture=sys",
        *tests,
        "-k",
        selection,
        cwd=copy,
        env=environment,
    )


def test_the_posix_path_passes_the_hubs_tests(copy):
    build_and_test(copy, ["-DPYOBSERVER_POSIX"], ["tests/hub"], LONG)


def test_the_extension_is_clean_under_address_sanitizer(copy):
    require_sanitizer("gcc", "-fsanitize=address,undefined", copy)
    libraries = (
        run("gcc", f"-print-file-name={n}").stdout.strip() for n in ("libasan.so", "libstdc++.so")
    )
    # The sanitizer does not guard its locks against a fork, and a starting thread holds one. The
    # child's first thread would hang on it, so each fork lets the parent's threads settle.
    (copy / "sitecustomize.py").write_text(
        "import os, time\nos.register_at_fork(before=lambda: time.sleep(0.1))\n"
    )
    build_and_test(
        copy,
        ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g"],
        CORE_TESTS,
        # The sanitizer's own memory and time would fail the tests that measure those, and it
        # takes greenlet's copying of stacks for an overflow.
        f"{LONG} and not mapping_error and not no_cpu and not memory and not greenlet",
        LD_PRELOAD=":".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
        PYTHONMALLOC="malloc",
    )
