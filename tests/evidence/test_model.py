import subprocess

import pytest

from tests.evidence.toolchain import HERE, program, run


def verify(folder, *mutation):
    run(program("spin"), *mutation, "-a", HERE / "ring.pml", cwd=folder)
    run(program("cc"), "-O1", "-w", "-DSAFETY", "pan.c", "-o", "pan", cwd=folder)
    return subprocess.run(["./pan"], cwd=folder, capture_output=True, text=True).stdout


def test_no_interleaving_tears_miscounts_or_oversleeps(tmp_path):
    report = verify(tmp_path)
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report


@pytest.mark.parametrize(
    ("mutation", "violated"),
    [
        ("NO_RECHECK", "whole"),
        ("LATE_TAIL", "whole"),
        ("NO_LAST_LOOK", "asleep"),
        ("NO_GENERATION", "asleep"),
    ],
)
def test_the_model_catches_a_broken_step(tmp_path, mutation, violated):
    first_line = verify(tmp_path, f"-D{mutation}").splitlines()[0]
    assert "assertion violated" in first_line
    assert violated in first_line
