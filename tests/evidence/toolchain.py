"""Builds the C sources in the ways that the checks need."""

import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, unavailable

HERE = Path(__file__).parent
CSRC = ROOT / "csrc"
PLAIN_C = sorted(CSRC.glob("lib/**/*.c"))
STRICT = ["-Wall", "-Wextra", "-Werror"]


def program(name):
    return shutil.which(name) or unavailable(f"needs the program {name}")


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done


def build(compiler, source, output, *flags):
    common = ["-std=c11", "-O2", "-g", "-pthread", *STRICT, f"-I{CSRC}/include"]
    run(program(compiler), *common, *flags, source, *PLAIN_C, "-o", output)
    return output


def require_sanitizer(compiler, flag, folder):
    """A compiler may be there without the run-time library of a sanitizer."""
    source = folder / "probe.c"
    entry = "LLVMFuzzerTestOneInput" if "fuzzer" in flag else "main"
    source.write_text(f"int {entry}(void) {{ return 0; }}")
    command = [program(compiler), flag, source, "-o", folder / "probe"]
    if subprocess.run(command, capture_output=True).returncode:
        unavailable(f"needs the run-time library for {compiler} {flag}")
