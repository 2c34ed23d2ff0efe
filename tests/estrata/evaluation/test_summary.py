"""Crossed slices, missing labels, calibration and checked probabilities, on both routes."""

# ruff: noqa: RUF001

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics as sk

from estrata.errors import DataError, ModelError
from estrata.evaluation import totals
from estrata.evaluation.classification import Binary, Classification
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.regression import Regression
from estrata.evaluation.summary import estimate_figures
from estrata.sums import sum_by_key


def in_memory(config, frame):
    return estimate_figures(config, pa.Table.from_pandas(frame), {"p": frame.p.values})


def from_totals(config, frame):
    batches = pa.Table.from_pandas(frame).to_batches(500)
    parts = (totals.from_rows(config, each, {"p": np.asarray(each["p"])}) for each in batches)
    return totals.summarise(config, sum_by_key(parts))


both_routes = pytest.mark.parametrize("figures", [in_memory, from_totals])


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    p = random.random(1200)
    click = random.random(1200) < p
    return pd.DataFrame(
        {
            "p": p,
            "click": click.astype(int),
            "buy": np.where(click, random.random(1200) < p, np.nan),
            "paid": np.where(click, random.exponential(p), np.nan),
            "hour": random.choice([2, 10, np.nan], 1200),
            "km": random.random(1200) * 20,
            "user": random.integers(0, 100, 1200),
        }
    )


@both_routes
def test_crossed_slices_are_binned_and_ordered_by_each_column(figures, frame):
    config = EvalConfig([Binary("click")], ["hour", ("hour", "km")], bin_edges={"km": [5]})
    assert config.columns == ("click", "hour", "km")
    found, hours = figures(config, frame)["slices"], ["2", "10", "(missing)"]
    assert list(found["hour"]) == hours
    assert list(found["hour × km"]) == [f"{h} × {km} 5" for h in hours for km in ("up to", "over")]
    own, crossed = frame.query("hour == 10 and km > 5"), found["hour × km"]["10 × over 5"]
    assert crossed["rows"] == len(own)
    assert crossed["metrics"]["log_loss"]["value"] == pytest.approx(sk.log_loss(own.click, own.p))


@both_routes
def test_different_combinations_never_share_a_name(figures):
    texts = ["a", "a × a", '"a × a"', '"a', 'a"', ""]
    frame = pd.merge(pd.DataFrame({"u": texts}), pd.DataFrame({"v": texts}), how="cross")
    found = figures(EvalConfig([Regression("y")], [("u", "v")]), frame.assign(y=1.0, p=2.0))
    assert len(found["slices"]["u × v"]) == len(frame)


@both_routes
def test_too_many_slices_are_refused(figures, frame):
    frame = frame.assign(a=frame.index % 40, b=frame.index // 40)
    with pytest.raises(DataError, match="Slicing by 'a × b' gives more than 1,000 slices"):
        figures(EvalConfig([Regression("km")], [("a", "b")]), frame)


@both_routes
def test_each_task_is_measured_on_the_rows_that_have_its_label(figures, frame):
    tasks = [Binary("click"), Binary("buy", baseline=(0.4, 0.6)), Regression("paid")]
    found = figures(EvalConfig(tasks, ["hour"], group="user"), frame)
    clicked = frame[frame.click == 1]
    assert found["labelled"] == {"click": 1200, "buy": len(clicked), "paid": len(clicked)}
    assert found["slices"]["hour"]["2"]["rows"] == (frame.hour == 2).sum()
    assert found["classes"]["buy/0"]["rows"] == (frame.buy == 0).sum()
    for own, ours in (clicked, found), (clicked[clicked.hour == 2], found["slices"]["hour"]["2"]):
        expected = {
            "buy/auc": sk.roc_auc_score(own.buy, own.p),
            "buy/calibration": own.p.sum() / own.buy.sum(),
            "paid/mae": sk.mean_absolute_error(own.paid, own.p),
        }
        values = {name: ours["metrics"][name]["value"] for name in expected}
        assert values == pytest.approx(expected, abs=1e-4)


def test_a_paired_difference_leaves_out_rows_with_no_label(frame):
    config = EvalConfig([Binary("click"), Binary("buy")], group="user")

    def difference(frame):
        rows = pa.Table.from_pandas(frame)
        old, new = (config.outcomes(rows, {"p": p.values})[1] for p in (frame.km / 20, frame.p))
        return config.design(rows).difference(old, new)

    whole, clicked = difference(frame), difference(frame[frame.click == 1])
    for name in "log_loss", "auc", "group_auc", "mrr":
        assert whole[name] == pytest.approx(clicked[name], rel=0.01)


@both_routes
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda buy: buy * 2, "'buy' is 2.0 in a row"), (lambda buy: buy * np.nan, "in every row")],
)
def test_a_label_that_is_unknown_or_always_missing_is_an_error(figures, frame, change, message):
    with pytest.raises(DataError, match=message):
        figures(EvalConfig([Binary("click"), Binary("buy")]), frame.assign(buy=change(frame.buy)))


@both_routes
def test_calibration_needs_a_total_that_is_positive_beyond_chance(figures, frame):
    def calibration(labels, sign=1):
        scored = frame.assign(y=labels, p=sign * frame.p)
        return figures(EvalConfig([Regression("y")]), scored)["metrics"].get("calibration")

    centred = frame.km - frame.km.mean()
    assert calibration(-frame.km) is calibration(centred + 0.01) is None
    for sign in 1, -1:
        found = calibration(centred + 4, sign)
        assert found["value"] == pytest.approx(sign * frame.p.mean() / 4)
        assert found["new_data_low"] < found["value"] < found["new_data_high"]


@both_routes
def test_one_outlier_gives_an_interval_that_can_be_read(figures):
    errors = np.append(np.random.default_rng(0).normal(0, 3, 65), 220)
    rmse = figures(EvalConfig([Regression("y")]), pd.DataFrame({"y": errors, "p": 0.0}))
    rmse = rmse["metrics"]["rmse"]
    assert 3 < rmse["new_data_high"] / rmse["value"] < 20


@pytest.mark.parametrize(
    ("task", "scores", "problem"),
    [
        (Binary("y"), [0.5, -1.5], "it has the value -1.5"),
        (Binary("y"), [[0.5, 0.5], [0.9, 0.4]], "a row of it sums to 1.3"),
        (Classification("y", classes=("0", "1", "2")), [[1, 0, 0], [3, -1, -1]], "value 3"),
    ],
)
def test_logits_are_not_taken_for_probabilities(task, scores, problem):
    with pytest.raises(ModelError, match=f"'dense_2' looks like logits.*{problem}"):
        task.outcomes(pa.table({"y": [0, 1]}), {"dense_2": np.array(scores)})
