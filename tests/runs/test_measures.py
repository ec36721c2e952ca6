"""Percentiles in bounded memory."""

import numpy as np
import pytest

from pyobserver.runs.measures import Distribution


@pytest.mark.parametrize("exact", [7, 1000])
def test_each_summary_has_the_percentiles_of_all_values_so_far(exact):
    random, measured, values = np.random.default_rng(1), Distribution(exact), []
    for _ in range(100):
        # Such small whole numbers are not changed by rounding.
        news, also = (random.integers(0, 40, random.integers(1, 4)).astype(float) for _ in "ab")
        measured.add_many(news)
        whole = [*(values := [*values, *news]), *also]
        expected = [len(whole), *np.percentile(whole, [50, 99, 100])]
        assert list(measured.summary(also).values()) == pytest.approx(expected)
