"""Paired comparison, of rows in memory and of merged totals."""

import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.evaluation import totals
from estrata.evaluation.classification import Binary
from estrata.evaluation.comparison import changed_slices
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.evaluate import evaluate
from estrata.evaluation.regression import Regression
from estrata.sums import sum_by_key

CONFIG = EvalConfig([Binary("late", "p"), Regression("fare", "fare")], ["city"], weight="w")


def trips(count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    columns = {"x": x, "noise": rng.normal(size=count), "fare": x + rng.normal(size=count)}
    columns["late"] = (rng.random(count) < 1 / (1 + np.exp(-2 * x))).astype(int)
    columns |= {"city": rng.choice(list("abc"), count), "w": rng.uniform(0.5, 2, count)}
    return pa.table(columns | {ROW_ID: np.arange(count)})


def old(rows, error=0.0):
    x = np.asarray(rows["x"]) + error
    return {"p": 1 / (1 + np.exp(-2 * x)), "fare": x}


def new(rows):
    return old(rows, np.asarray(rows["noise"]) * np.where(np.asarray(rows["city"]) == "b", 1, 0.02))


def in_memory(rows):
    return evaluate(new, rows, CONFIG, against=old).result


def from_totals(rows):
    batches = rows.to_batches(700)
    parts = (totals.from_rows(CONFIG, each, new(each), old(each)) for each in batches)
    return totals.summarise(CONFIG, sum_by_key(parts))


@pytest.mark.parametrize("route", [in_memory, from_totals])
def test_changes_and_flips_equal_scikit_learns(route):
    rows = trips(3000)
    result = json.loads(json.dumps(route(rows), allow_nan=False))
    in_b = rows.filter(np.asarray(rows["city"]) == "b")
    for part, changes in ((rows, result), (in_b, result["slices"]["city"]["b"])):
        for name, score, output in (
            ("late/auc", metrics.roc_auc_score, "p"),
            ("late/log_loss", metrics.log_loss, "p"),
            ("fare/rmse", metrics.root_mean_squared_error, "fare"),
        ):
            truth, weights = np.asarray(part[name[:4]]), np.asarray(part["w"])
            before, after = (
                score(truth, m(part)[output], sample_weight=weights) for m in (old, new)
            )
            change = changes["changes"][name]
            assert (change["old"], change["value"]) == pytest.approx((before, after - before), 1e-3)
    flipped = np.average((old(rows)["p"] > 0.5) != (new(rows)["p"] > 0.5), weights=rows["w"])
    (label, flips), *others = result["flips"].items()
    assert (label, others, flips["value"]) == ("late", [], pytest.approx(flipped))
    assert flips["new_data_low"] < flipped < flips["new_data_high"]
    assert {each.slice for each in changed_slices(result)} == {"city = b"}


def test_the_two_routes_give_like_intervals():
    rows = trips(6000)
    ours, theirs = (route(rows)["slices"]["city"]["b"] for route in (in_memory, from_totals))
    assert list(ours["changes"]) == list(theirs["changes"]) == list(ours["metrics"])
    for name in ("late/auc", "late/log_loss", "fare/rmse"):
        one, other = (each["changes"][name]["new_data_high"] for each in (ours, theirs))
        value = ours["changes"][name]["value"]
        assert one - value == pytest.approx(other - value, rel=0.3)


def test_a_samples_interval_covers_the_change_in_a_slice_of_all_the_rows():
    rows, rng = trips(6000), np.random.default_rng(1)
    config = EvalConfig([Regression("fare", "fare")], ["city"])

    def change(rows):
        result = evaluate(new, rows, config, against=old).result
        return result["slices"]["city"]["b"]["changes"]["mae"]

    exact, order = change(rows)["value"], np.argsort(np.asarray(rows["noise"])).reshape(100, 60)
    covered = 0
    for _ in range(40):
        sample = rows.take(rng.permuted(order, axis=1)[:, :4].ravel())
        sample = sample.append_column(STRATUM, pa.array(np.repeat(np.arange(100), 4)))
        drawn = change(sample.append_column(WEIGHT, pa.array(np.full(400, 15.0))))
        covered += drawn["low"] <= exact <= drawn["high"]
    assert covered >= 36
