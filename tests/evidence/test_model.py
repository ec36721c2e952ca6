import re
import subprocess

import pytest

from tests.evidence.toolchain import HERE, program, run


def verify(folder, model, *mutation):
    run(program("spin"), *mutation, "-a", HERE / f"{model}.pml", cwd=folder)
    run(program("cc"), "-O1", "-w", "-DSAFETY", "pan.c", "-o", "pan", cwd=folder)
    return subprocess.run(["./pan"], cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize("model", ["ring", "journal"])
def test_no_interleaving_tears_miscounts_or_oversleeps(tmp_path, model):
    report = verify(tmp_path, model)
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report


@pytest.mark.parametrize(
    ("model", "mutation", "violated"),
    [
        ("ring", "NO_RECHECK", "whole"),
        ("ring", "LATE_TAIL", "whole"),
        ("ring", "NO_LAST_LOOK", "asleep"),
        ("ring", "NO_GENERATION", "asleep"),
        ("journal", "TAIL_AFTER_FILE", "has_failed"),
        ("journal", "EARLY_SAVED", "has_failed"),
        ("journal", "NO_WAY_BACK", "has_failed"),
        ("journal", "EARLY_REMOVAL", "stored"),
    ],
)
def test_the_model_catches_a_broken_step(tmp_path, model, mutation, violated):
    assert re.search(f"assertion violated .*{violated}", verify(tmp_path, model, f"-D{mutation}"))
