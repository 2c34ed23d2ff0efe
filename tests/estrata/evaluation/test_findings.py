"""Findings about calibration, slices and another model, and the calibration curve's intervals."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from estrata.evaluation.classification import Binary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.evaluate import evaluate
from estrata.evaluation.plots import calibration_points
from estrata.evaluation.regression import Regression

TASKS = [Binary("y", "p", baseline=(0.75, 0.25)), Regression("fare", "fare", baseline=(30.0,))]


def truth(rows):
    """The best predictions. Cities differ in their share of positives and in their fares' scale."""
    x, city = rows["x"].to_numpy(), rows["city"].to_numpy()
    return {"p": expit(2 * x + city / 4 - 3), "fare": (city + 1) * (5 + np.tanh(x) * 3)}


def table(seed=0, rows=6000):
    random = np.random.default_rng(seed)
    columns = {"x": random.normal(size=rows), "city": random.integers(0, 12, rows)}
    best = truth(pa.table(columns))
    columns["y"] = (random.random(rows) < best["p"]).astype(int)
    columns["fare"] = np.abs(best["fare"] + (columns["city"] + 1) * random.normal(size=rows))
    return pa.table(columns | {"strength": np.digitize(columns["x"], [-1, 0, 1])})


def found(model, rows, slices=("city",), **options):
    result = evaluate(model, rows, EvalConfig(TASKS, slices), **options).result
    messages = {}
    for finding in result["findings"]:
        messages[finding["kind"]] = messages.get(finding["kind"], "") + finding["message"]
    return messages


@pytest.mark.parametrize("seed", range(3))
def test_the_best_model_has_no_finding_though_its_slices_differ(seed):
    assert found(truth, table(seed), ["city", "strength"]) == {}


def test_a_broken_slice_is_named_for_each_label_and_against_the_other_model():
    def broken(rows):
        x = rows["x"].to_numpy()
        return truth(
            rows.set_column(0, "x", pa.array(np.where(rows["city"].to_numpy() == 7, -x, x)))
        )

    messages = found(broken, table(), against=truth)
    assert list(messages) == ["worse_than_other_model", "slice_worse_than_baseline", "weak_slice"]
    assert messages["weak_slice"].count("city = ") == messages["weak_slice"].count("city = 7") == 2
    assert "y/log_loss is worse than that of always predicting the majority for city = 7." in str(
        messages
    )
    assert found(truth, table(), against=broken) == {}


def test_only_a_material_error_in_the_total_is_a_finding():
    def scaled(factor):
        return lambda rows: truth(rows) | {"fare": truth(rows)["fare"] * factor}

    assert found(scaled(1.04), table(), ()) == {}
    assert (
        "'fare' are too low: they add up to 0.8"
        in found(scaled(0.85), table(), ())["miscalibrated"]
    )


def test_the_calibration_curves_intervals_cover_when_a_users_rows_are_alike():
    random, covered = np.random.default_rng(0), []
    for _ in range(40):
        p = random.random(800)
        y, users = (random.random(800) < p).astype(float), np.repeat(np.arange(800), 4)
        x, _, low, high = calibration_points(p[users], y[users], np.ones(3200), users)
        covered += list((low <= x) & (x <= high))
    assert 0.92 < np.mean(covered) < 0.99
