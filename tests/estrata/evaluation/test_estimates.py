import dataclasses
import functools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

from estrata.columns.kinds import Number
from estrata.evaluation import metrics
from estrata.evaluation.classification import Binary, Classification
from estrata.evaluation.comparison import verdict
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.jackknife import Buckets
from estrata.evaluation.regression import Regression
from estrata.evaluation.task import Outcomes
from estrata.sampling.loss_strata import LossStrata
from estrata.sampling.targets import NumericTarget
from tests.draws import behaviour
from tests.simulated import SOURCES, coverage
from trainer.data.sampler import sampling_target
from trainer.data.schema import Schema


def outcomes(seed, rows, classes=0, outputs=1):
    random = np.random.default_rng(seed)
    if not classes:
        truth = random.normal(1e6, 3, (rows, outputs))
        return Outcomes(truth, truth + random.standard_t(5, truth.shape), Regression("y"))
    truth = np.resize(np.arange(classes), rows)
    tied_logits = (random.normal(size=(rows, classes)) + np.eye(classes)[truth]).round(1)
    odds = np.exp(tied_logits)
    chances = (odds / odds.sum(1, keepdims=True)).round(12)
    task = Classification("y", classes=tuple("abcd"[:classes]))
    if classes == 2:
        task = Binary(
            "y", classes=task.classes, positive="ab"[seed % 2], threshold=(1 + seed % 9) / 10
        )
    return task.scored(truth[:, None] * 1.0, chances)


def calibration(y, p, sample_weight):
    return np.mean(np.average(p, 0, sample_weight) / np.average(y, 0, sample_weight))


def expected(found, weights=None):
    y, p = found.truth, found.predicted
    if isinstance(found.task, Regression):
        functions = {
            "rmse": sk.root_mean_squared_error,
            "mae": sk.mean_absolute_error,
            "r2": sk.r2_score,
            "calibration": calibration,
        }
        return {name: function(y, p, sample_weight=weights) for name, function in functions.items()}
    values = {
        "accuracy": sk.accuracy_score(y, p.argmax(1), sample_weight=weights),
        "log_loss": sk.log_loss(y, p, sample_weight=weights),
    }
    if p.shape[1] > 2:
        macro = sk.f1_score(y, p.argmax(1), average="macro", sample_weight=weights)
        return values | {"macro_f1": macro}
    code = found.task.classes.index(found.task.positive)
    y, chance = y[:, 0] == code, p[:, code]
    given = chance >= np.float32(found.task.threshold)
    shares = sk.confusion_matrix(y, given, sample_weight=weights, normalize="all")
    return values | {
        "accuracy": sk.accuracy_score(y, given, sample_weight=weights),
        "auc": sk.roc_auc_score(y, chance, sample_weight=weights),
        "pr_auc": sk.average_precision_score(y, chance, sample_weight=weights),
        "precision": sk.precision_score(y, given, sample_weight=weights, zero_division=0),
        "recall": sk.recall_score(y, given, sample_weight=weights),
        "f1": sk.f1_score(y, given, sample_weight=weights),
        "false_positive_rate": shares[0, 1] / shares[0].sum(),
        "selection_rate": shares[:, 1].sum(),
        "calibration": calibration(y, chance, weights),
    }


TASKS = st.sampled_from([(0, 1), (0, 3), (2, 1), (4, 1)])


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(10, 300), TASKS)
def test_weighted_metrics_equal_scikit_learns_and_influence_is_their_slope(seed, rows, task):
    found = outcomes(seed, rows, *task)
    weights = np.random.default_rng(seed).uniform(1, 50, rows)
    ours = metrics.linearise_all(found, weights)
    theirs = expected(found, weights)
    assert {name: metric.value for name, metric in ours.items()} == pytest.approx(theirs, rel=1e-8)
    nudged = expected(found, weights + 1e-3 * (np.arange(rows) == 3))
    for name, metric in ours.items():
        assert metric.influence[3] == pytest.approx(
            (nudged[name] - theirs[name]) / 1e-3, rel=1e-2, abs=1e-8
        )


@settings(max_examples=40)
@given(st.integers(0, 999), st.integers(10, 300), TASKS, st.integers(1, 9), st.booleans())
def test_totals_merged_from_any_parts_equal_scikit_learn(seed, rows, task, parts, is_weighted):
    found, random = outcomes(seed, rows, *task), np.random.default_rng(seed)
    weights = random.uniform(1, 50, rows) if is_weighted else np.ones(rows)
    groups = Buckets(np.arange(rows) // 2 % 5, 6)
    pieces = [np.arange(part, rows, parts) for part in range(parts)]
    merged, without_first = {}, {}
    for name, metric in metrics.metrics_of(found.task).items():
        totals = [metric.totals(found.take(p), weights[p], groups.take(p)) for p in pieces]
        whole = functools.reduce(operator.add, totals)
        merged[name], without_first[name] = metric.value(whole), metric.values_without(whole)[0]
    assert merged == pytest.approx(expected(found, weights), abs=1e-7)
    others = groups.indices > 0
    assert without_first == pytest.approx(expected(found.take(others), weights[others]), abs=1e-7)


def test_the_variance_is_the_textbooks():
    values = np.array([1.0, 2, 6, 10, 30])
    strata = np.array([0, 0, 0, 1, 1])
    sample = SampleDesign(strata, np.array([10.0, 10, 10, 2, 2]))
    by_hand = (30 / 34) ** 2 * (1 - 3 / 30) * 7 / 3 + (4 / 34) ** 2 * (1 - 2 / 4) * 200 / 2
    errors = Outcomes(values[:, None], np.zeros((5, 1)), Regression("y"))
    assert sample.variance(metrics.linearise_all(errors, sample.weights)["mae"].influence)[
        0
    ] == pytest.approx(by_hand)


def test_all_rows_give_no_interval_but_a_flawless_sample_does():
    found = Binary("y", classes=("a", "b")).scored(
        np.resize([0.0, 1.0], (100, 1)), np.resize([[0.9, 0.1], [0.1, 0.9]], (100, 2))
    )
    assert SampleDesign(np.zeros(100), np.ones(100)).estimate_all(found)[
        "accuracy"
    ] == pytest.approx((1, 1, 1, 100 / 103.84, 1))
    assert (
        0.95
        < SampleDesign(np.zeros(100), np.full(100, 50.0)).estimate_all(found)["accuracy"].low
        < 0.98
    )


def test_slice_and_paired_intervals_cover():
    first = outcomes(0, 20_000)
    second = first._replace(
        predicted=first.predicted + np.random.default_rng(1).normal(0, 0.2, (20_000, 1))
    )
    slices = np.where(np.arange(20_000) % 5, "most", "some").astype(object)
    slices[:100] = "few"
    change = expected(second)["mae"] - expected(first)["mae"]
    of_slice = expected(first.take(slices == "some"))["mae"]
    sample, hits = SampleDesign(np.zeros(1000), np.full(1000, 20.0)), []
    for seed in range(400):
        rows = np.random.default_rng(seed).choice(20_000, 1000, replace=False)
        paired = sample.difference(first.take(rows), second.take(rows))["mae"]
        own = slices[rows] == "some"
        some = sample.estimate_all(first.take(rows).take(own), rows=own)["mae"]
        hits.append([paired.low <= change <= paired.high, some.low <= of_slice <= some.high])
    assert np.mean(hits, 0) == pytest.approx(0.95, abs=0.03)
    alone = sample.estimate_all(first.take(rows))["mae"]
    assert paired.high - paired.low < (alone.high - alone.low) / 3


def test_a_useless_pilot_costs_little_and_biases_nothing():
    found = outcomes(0, 20_000)
    design = LossStrata.plan(NumericTarget(("y",)), 2000, {})
    strata = design.levels(np.random.default_rng(5).normal(size=20_000) ** 2)
    for name, seen in behaviour(found, np.arange(20_000), strata, design, 500).items():
        assert seen.gain > 0.65, name
        assert abs(seen.bias) < 0.15, name
        assert seen.coverage >= 0.92, name


def test_intervals_cover_when_a_few_large_errors_hide_among_easy_rows():
    random = np.random.default_rng(0)
    pilot_errors = random.standard_t(2.5, 2000)
    errors = pilot_errors + 6 * (np.arange(2000) % 250 == 0)
    design = LossStrata.plan(NumericTarget(("y",)), 300, {})
    strata = design.levels(pilot_errors**2 / np.mean(pilot_errors**2))
    found = Outcomes(random.normal(0, 9, (2000, 1)), np.zeros((2000, 1)), Regression("y"))
    found = found._replace(predicted=found.truth + errors[:, None])
    assert behaviour(found, np.arange(2000), strata, design, 400)["rmse"].coverage >= 0.92


@pytest.mark.parametrize("rows, size", [(70, 14), (5000, 200)])
def test_log_loss_is_covered_when_the_sample_holds_none_of_a_few_wrong_answers(rows, size):
    column = Number(name="x")
    schema = Schema(task="classification", features=(column,), labels=(column,), classes=("a", "b"))
    truth = np.arange(rows) % 2
    chance = np.where(np.arange(rows) < 2, 0.05, 0.9999)
    predicted = np.where(np.eye(2, dtype=bool)[truth], chance[:, None], 1 - chance[:, None])
    found = schema.eval_task.scored(truth[:, None] * 1.0, predicted)
    strata, design = np.zeros(rows, int), LossStrata.plan(sampling_target(schema), size, {})
    assert behaviour(found, np.arange(rows), strata, design, 300)["log_loss"].coverage >= 0.92


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heavy tails", "groups", "weights", "1% class"])
def test_intervals_for_new_data_cover_the_truth_on_both_paths(name):
    found = coverage(SOURCES[name], 500, truth_rows=1_000_000)
    assert min(found.values()) >= 0.89, found
    assert 0.93 <= np.mean(list(found.values())) <= 0.98, found


def test_a_verdict_needs_more_than_the_luck_of_a_few_groups():
    random, units = np.random.default_rng(3), np.arange(2000) // 200
    first = Outcomes(np.zeros((2000, 1)), random.uniform(1, 2, (2000, 1)), Regression("y"))
    luck = np.resize([0.3, -0.2], 10)[units, None]
    second = first._replace(predicted=first.predicted + luck)
    alone = SampleDesign(np.zeros(2000), np.ones(2000))
    grouped = dataclasses.replace(alone, units=units)
    change = grouped.difference(first, second)["mae"]
    assert (change.low > 0, verdict("mae", change)) == (True, "no clear difference")
    assert verdict("mae", alone.difference(first, second)["mae"]) == "worse"
    one_unit = dataclasses.replace(alone, units=np.zeros(2000)).estimate_all(first)["mae"]
    assert 1e9 < one_unit.new_data_high < np.inf


def test_drawn_groups_are_the_units_of_the_variance():
    totals, sizes = np.array([3.0, -1.0, 8.0, 2.0]), np.array([2, 1, 5, 3])
    groups = np.repeat([70, 10, 30, 20], sizes)
    design = SampleDesign(np.zeros(11), np.full(11, 25.0), clusters=groups)
    variance, freedom = design.variance(np.repeat(totals / sizes, sizes))
    assert variance == pytest.approx(100**2 * (1 - 4 / 100) * totals.var(ddof=1) / 4)
    assert freedom == pytest.approx(3)
