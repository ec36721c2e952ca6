import os
import platform
import shutil
import subprocess
import sys

import pytest

from tests.evidence.toolchain import CSRC, HERE, build, program, require_sanitizer, run
from tests.support import ROOT

# The sanitizers of older compilers crash under the wider address randomisation of new kernels.
FIXED_ADDRESSES = ["setarch", platform.machine(), "-R"]


def run_sanitized(*command, **options):
    allowed = shutil.which("setarch") and not subprocess.call([*FIXED_ADDRESSES, "true"])
    return run(*(FIXED_ADDRESSES if allowed else []), *command, **options)


@pytest.mark.parametrize("path", [[], ["-DPYOBSERVER_POSIX"]], ids=["native", "posix"])
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_ring_is_clean_under_the_sanitizers(tmp_path, sanitizers, path):
    flag = f"-fsanitize={sanitizers}"
    require_sanitizer("clang", flag, tmp_path)
    flags = flag, "-fno-sanitize-recover=all", *path
    test = build("clang", HERE / "ring_test.c", tmp_path / "test", *flags)
    # LeakSanitizer needs ptrace, which containers often forbid.
    done = run_sanitized(test, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.stdout == "ok\n"


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_journal_is_clean_under_the_sanitizers(tmp_path, sanitizers):
    flag = f"-fsanitize={sanitizers}"
    require_sanitizer("clang", flag, tmp_path)
    flags = flag, "-fno-sanitize-recover=all", "-O1"
    test = build("clang", HERE / "journal_test.c", tmp_path / "test", *flags)
    done = run_sanitized(test, cwd=tmp_path, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"})
    assert done.stdout == "ok\n"


def test_the_ring_builds_and_runs_for_aarch64(tmp_path):
    """An emulator shows that much, and nothing about the memory ordering of real hardware."""
    test = build("aarch64-linux-gnu-gcc", HERE / "ring_test.c", tmp_path / "test", "-static")
    assert run(program("qemu-aarch64"), test).stdout == "ok\n"


@pytest.mark.timeout(0)
@pytest.mark.parametrize(("source", "length"), [("fuzz_reader.c", 96), ("fuzz_journal.c", 256)])
def test_a_reader_survives_the_fuzzer(tmp_path, source, length):
    flag = "-fsanitize=fuzzer,address,undefined"
    require_sanitizer("clang", flag, tmp_path)
    flags = flag, "-fno-sanitize-recover=all"
    fuzzer = build("clang", HERE / source, tmp_path / "fuzz", *flags)
    seconds = os.environ.get("FUZZ_SECONDS", "5")
    options = f"-max_total_time={seconds}", "-timeout=10", f"-max_len={length}", "-seed=1"
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    summary = run_sanitized(fuzzer, *options, cwd=tmp_path, env=environment).stderr.splitlines()[-1]
    print(summary)
    assert summary.startswith("Done")


def test_the_c_sources_are_formatted():
    sources = [*CSRC.rglob("*.[ch]"), *ROOT.glob("tests/*/*.c")]
    sources += [*ROOT.glob("bench/*.c"), *ROOT.glob("examples/*.c")]
    assert run(program("clang-format"), "--dry-run", "--Werror", *sources).stderr == ""


def test_a_short_soak_finds_no_fault():
    done = run(sys.executable, HERE / "soak.py", "--kills", 20, "--events", 5_000_000)
    assert done.stdout.startswith("20 kills")
    assert "0 torn, 0 repeated, 0 out of order, 0 miscounted, 0 files left" in done.stdout


def test_a_short_soak_of_the_journal_finds_no_fault():
    done = run(sys.executable, "-m", "tests.evidence.journal_soak", "--kills", 40, cwd=ROOT)
    assert "0 lost, 0 torn, 0 repeated, 0 out of order, 0 deaths miscounted" in done.stdout
    assert done.stderr == ""
