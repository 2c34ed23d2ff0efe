"""An interval ends where its metric's range does, and nowhere sooner."""

import numpy as np
import pytest

from estrata.lifecycle.evaluator import weighting
from estrata.sampling.strata import SampleFile, Stratum

FILES, FILE_ROWS, ROWS = 20, 5, 10_000
STRATA = [Stratum(ROWS, FILES * FILE_ROWS, [SampleFile("", FILE_ROWS)] * FILES)]


def interval(values):
    totals = {
        "sum": values.reshape(FILES, -1).sum(1, keepdims=True),
        "rows": np.full((FILES, 1), FILE_ROWS),
    }
    found = weighting.estimate(STRATA, totals, lambda t: {"m": (t["sum"] / t["rows"]).item()})
    return found["m/low"], found["m"], found["m/high"]


@pytest.mark.parametrize("scale", [1, 100])
def test_a_share_stays_in_its_range_and_still_covers(scale):
    random = np.random.default_rng(0)
    found = np.array([interval(scale * (random.random(100) < 0.97)) for _ in range(200)])
    low, _, high = found.T
    assert high.max() == scale and np.mean(high == scale) > 0.3
    assert np.mean((low <= 0.97 * scale) & (high >= 0.97 * scale)) >= 0.92
    assert interval(scale * (np.arange(100) == 3))[0] == 0


@pytest.mark.parametrize("mean", [0.02, 0.98, -0.98])
def test_a_mean_that_can_cross_those_limits_is_not_cut(mean):
    noise = np.random.default_rng(0).normal(size=100) / 3
    low, value, high = interval(mean + noise - noise.mean())
    assert low < round(mean) < high
    assert value - low == pytest.approx(high - value, rel=1e-4)
