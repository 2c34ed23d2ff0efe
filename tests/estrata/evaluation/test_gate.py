"""Which models the gate refuses, and why."""

import math

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from estrata.errors import JobError
from estrata.evaluation import gate, totals
from estrata.evaluation.classification import Binary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.evaluate import evaluate
from estrata.evaluation.regression import Regression

CONFIG = EvalConfig([Binary("late", "p"), Regression("fare", "fare")], ["city"])


def trips(count, cities=20, seed=0, intercept=0.0):
    rng = np.random.default_rng(seed)
    x, city = rng.normal(size=count), rng.integers(cities, size=count)
    late = (rng.random(count) < expit(1.5 * x + intercept)).astype(int)
    columns = {"late": late, "fare": x + rng.normal(size=count), "city": city.astype(str)}
    return pa.table(columns), x, city, rng


def outputs(x, fare=None, intercept=0.0):
    return {"p": expit(1.5 * x + intercept), "fare": x if fare is None else fare}


def judged(rows, new, old, config=CONFIG):
    result = totals.summarise(config, totals.from_rows(config, rows, new, old))
    return gate.regressions(config, result), result


def test_a_clear_but_tiny_loss_passes():
    rows, x, _, rng = trips(100_000, cities=2)
    reasons, result = judged(rows, outputs(x + rng.normal(0, 0.1, len(x))), outputs(x))
    assert result["changes"]["fare/rmse"]["new_data_low"] > 0 and not reasons


def test_two_nearly_exact_fits_are_equal():
    rows, x, _, _ = trips(2000)
    rows = rows.append_column("x", pa.array(x))
    config = EvalConfig([Regression("x", baseline=(0,))], ["city"])
    assert not judged(rows, {"x": 1.0003 * x}, {"x": 1.0001 * x}, config)[0]
    assert judged(rows, {"x": 1.03 * x}, {"x": 1.0001 * x}, config)[0]


def test_many_small_slices_refuse_no_equal_model():
    rows, x, _, rng = trips(12_000, cities=200)
    new, old = (outputs(x + rng.normal(0, 0.3, len(x))) for _ in range(2))
    reasons, result = judged(rows, new, old)
    changes = [each["changes"].get("fare/rmse") for each in result["slices"]["city"].values()]
    assert any(change["new_data_low"] > 0 for change in changes if change) and not reasons


def test_one_label_broken_in_one_slice_is_named_though_the_model_is_better_overall():
    rows, x, city, rng = trips(8000)
    old = outputs(x + rng.normal(0, 0.6, len(x)))
    new = outputs(x, fare=np.where(city == 7, -x, x))
    in_memory = evaluate(lambda _: new, rows, CONFIG, against=lambda _: old).result
    (reason,), result = judged(rows, new, old)
    assert result["changes"]["fare/rmse"]["value"] < 0
    assert reason.startswith("fare/rmse is 2.") and f"city = 7 ({sum(city == 7)} rows)" in reason
    assert gate.regressions(CONFIG, in_memory) == [reason]


def test_a_ranking_that_collapses_is_refused_though_the_loss_barely_moves():
    rows, x, _, _ = trips(50_000, cities=1, intercept=-6)
    timid = {"p": expit(0.02 * x - 4.9), "fare": x}
    reasons, result = judged(rows, timid | {"p": expit(0 * x - 4.9)}, timid)
    loss = result["changes"]["late/log_loss"]
    assert loss["value"] < 0.01 * loss["old"] and reasons[0].startswith("late/auc is 0.5")


def test_a_weak_regression_that_loses_all_it_explained_is_refused():
    rows, x, _, rng = trips(50_000, cities=1)
    weak = 0.075 * (x + rng.normal(0, 3.5, len(x)))
    (reason,), _ = judged(rows, outputs(x, fare=0 * x), outputs(x, fare=weak))
    assert reason.startswith("fare/r2")


def test_the_smaller_of_two_outputs_counts():
    rows, x, _, _ = trips(2000)
    rows = rows.append_column("metres", pa.array(1000 * np.asarray(rows["fare"])))
    new, old = ({"y": np.stack([fare, 1000 * x], 1)} for fare in (-x, x))
    reasons, _ = judged(rows, new, old, EvalConfig([Regression(("fare", "metres"))]))
    assert any(reason.startswith("fare/rmse") for reason in reasons)


def test_a_model_that_predicts_nan_is_refused():
    rows, x, _, _ = trips(500)
    reasons, _ = judged(rows, outputs(x, fare=np.where(x > 2, np.nan, x)), outputs(x))
    assert reasons == ["fare/rmse cannot be measured for both"]


@pytest.mark.parametrize(
    ("text", "miss"),
    [
        ("auc>=0.8", None),
        (" late/auc > .9 ", "late/auc is 0.85, but must be > 0.9"),
        ("rmse<=3e0", "tip/rmse is 4, but must be <= 3"),
        ("fare/rmse<3", None),
        ("fare/auc>=0.5", "fare/auc is required, but was not measured"),
    ],
)
def test_requirements(text, miss):
    values = {"late/auc": 0.85, "fare/rmse": 2, "tip/rmse": 4}
    result = {"metrics": {name: {"value": value} for name, value in values.items()}}
    misses = gate.missed([gate.Requirement.parse(text)], result, ["late", "fare", "tip"])
    assert [each[: len(miss or "")] for each in misses] == ([miss] if miss else [])


def test_a_requirement_may_name_the_only_label():
    result = {"metrics": {"auc": {"value": 0.85}}}
    assert not gate.missed([gate.Requirement.parse("late/auc>=0.8")], result, ["late"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "takes a metric and a bound") for text in ("auc", "auc=1", "auc=>1", "auc>nan")),
        ("aucc>=0.8", "Did you mean 'auc'"),
        ("lat/auc>=0.8", "Did you mean 'late'"),
    ],
)
def test_a_bad_requirement_is_explained(text, cause):
    with pytest.raises(JobError, match=cause):
        gate.Requirement.parse(text).check_name(["late"])


CANNED = {"loss": 10, "average_loss": 0.16, "auc": 0.8, "label/mean": 0.05}


@pytest.mark.parametrize(
    ("old", "new", "worse"),
    [
        ({"loss": 1}, {"loss": 1.05}, []),
        ({"loss": 1}, {"loss": 1.2}, ["loss"]),
        ({"loss": -1}, {"loss": -0.95}, []),
        ({"loss": 1}, {"loss": math.nan}, ["loss"]),
        (CANNED, {"loss": 40}, []),  # A larger batch.
        (CANNED, {"average_loss": 0.2, "label/mean": 0.07}, []),  # A week with more positives.
        (CANNED, {"average_loss": 0.2}, ["average_loss"]),
        (CANNED, {"auc": 0.5}, ["auc"]),
        ({"average_loss/a": 90, "average_loss/b": 1}, {"average_loss/b": 2}, ["average_loss/b"]),
    ],
)
def test_recorded_metrics(old, new, worse):
    changes = gate.recorded_changes(old, old | new)
    assert changes and [change.name for change in changes if change.is_worse] == worse
