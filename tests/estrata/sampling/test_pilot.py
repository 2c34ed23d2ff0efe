"""The pilot's losses, against those of the model that made the rows."""

import numpy as np
import pyarrow as pa
import pytest

from estrata.columns.features import fit_features
from estrata.columns.kinds import Category, Number
from estrata.sampling.pilot import Pilot
from estrata.sampling.targets import ClassTarget, NumericTarget

ROWS, FITTED = 12_000, 10_000
RANDOM = np.random.default_rng(0)
X, ZONES = RANDOM.normal(size=(3, ROWS)), RANDOM.integers(0, 150, ROWS)
FEATURES = {"a": X[0], "b": X[1], "c": X[2], "zone": np.char.add("z", ZONES.astype(str))}


def losses(labels, classes=(), features=FEATURES, fitted=FITTED):
    columns = [(Category if name == "zone" else Number)(name=name) for name in features]
    target = ClassTarget(("y",), classes) if classes else NumericTarget(("y",))
    rows = pa.table({**features, "y": labels})
    statistics = target.fit(target.labels(rows[:fitted]))
    fit_features(columns, rows[:fitted], statistics)
    pilot = Pilot(columns, target, statistics, rows[:fitted], 0)
    return pilot.relative_loss(rows[FITTED:])


def test_it_learns_a_slope_a_product_and_many_zones():
    noise = RANDOM.standard_t(4, ROWS)
    found = losses(30 * X[0] + X[1] * X[2] + RANDOM.normal(0, 5, 150)[ZONES] + noise)
    assert np.corrcoef(found, noise[FITTED:] ** 2)[0, 1] > 0.85


@pytest.mark.parametrize("count", [2, 10, 100])
def test_it_learns_few_classes_or_many(count):
    logits = X.T @ RANDOM.normal(0, 1.5, (3, count)) - 1.5 * np.log(RANDOM.permutation(count) + 1)
    codes = (logits + RANDOM.gumbel(size=logits.shape)).argmax(1)
    true = np.log(np.exp(logits).sum(1)) - logits[np.arange(ROWS), codes]
    classes = tuple(f"c{code:03d}" for code in range(count))
    assert np.corrcoef(losses(np.take(classes, codes), classes), true[FITTED:])[0, 1] > 0.85


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("fitted", [1, 9, 500])
def test_gaps_constants_and_wild_values_leave_every_row_a_loss(fitted):
    features = {
        "empty": np.full(ROWS, np.nan),
        "same": np.ones(ROWS),
        "wild": np.where(ZONES == 3, 1e300, X[0]),
    }
    labels = np.append(X[1, :-1], 1e200)
    found = losses(labels, features=features, fitted=fitted)
    assert np.isfinite(found[:-1]).all() and found.argmax() == len(found) - 1
