"""Metrics by group, against scikit-learn and a loop over every order of tied rows."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics as sk

from estrata.data.reserved import CLUSTER, UNIT, WEIGHT
from estrata.evaluation import ranking, totals
from estrata.evaluation.classification import Binary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.regression import Regression
from estrata.evaluation.summary import estimate_figures
from estrata.sampling.group_ids import NO_GROUP, group_ids
from estrata.sums import sum_by_key
from tests.simulated import GROUP_METRICS, group_coverage


def tie_averaged(group):
    """Recall in the top ten, and the reciprocal rank, over every placing of tied rows."""
    found, reciprocal, above = 0, None, 0
    for _, tied in group.groupby(-group.p):
        relevant = int((tied.y > 0).sum())
        placings = np.array(list(itertools.combinations(range(len(tied)), relevant))) + above + 1
        found += (placings <= 10).sum(1).mean()
        if relevant and reciprocal is None:
            reciprocal = (1 / placings.min(1)).mean()
        above += len(tied)
    return found / (group.y > 0).sum(), reciprocal


def expected(frame, is_binary=True):
    found = {name: [] for name in GROUP_METRICS}
    for _, group in frame[frame.w > 0].groupby("user"):
        if is_binary and group.y.nunique() == 2:
            found["group_auc"].append((sk.roc_auc_score(group.y, group.p), group.w.sum()))
        if group.y.any():
            ndcg = sk.ndcg_score([group.y], [group.p], k=10) if len(group) > 1 else 1
            for name, value in zip(GROUP_METRICS[1:], (ndcg, *tie_averaged(group)), strict=True):
                found[name].append((value, group.w.mean()))
    pairs = {name: np.array(each) for name, each in found.items() if each}
    return {name: np.average(each[:, 0], weights=each[:, 1]) for name, each in pairs.items()}


def users(grades=2):
    random = np.random.default_rng(grades)
    user = random.permutation(np.repeat(np.arange(40.0), random.integers(1, 30, 40)))
    user[random.random(len(user)) < 0.05] = np.nan
    p = random.integers(1, 9, len(user)) / 10
    y = (random.random(len(user)) < p / 2) * random.integers(1, grades, len(user))
    w = random.integers(0, 6, len(user)).astype(float)
    return pd.DataFrame({"user": user, "p": p, "y": y, "w": w, "side": random.choice(2, len(user))})


def by_both_routes(config, frame):
    rows = pa.Table.from_pandas(frame)
    parts = [rows.filter(np.asarray(frame.user.fillna(0) % 3 == part)) for part in range(3)]
    merged = sum_by_key(totals.from_rows(config, p, {"p": p["p"].to_numpy()}) for p in parts)
    return estimate_figures(config, rows, {"p": frame.p.values}), totals.summarise(config, merged)


def values(figures):
    return {
        name: each["value"] for name, each in figures["metrics"].items() if name in GROUP_METRICS
    }


@pytest.mark.parametrize(("task", "grades"), [(Binary("y"), 2), (Regression("y"), 5)])
def test_group_metrics_equal_an_independent_calculation(task, grades):
    frame = users(grades)
    whole, side = expected(frame, grades == 2), expected(frame[frame.side == 1], grades == 2)
    assert len(whole) == (4 if grades == 2 else 3)
    for figures in by_both_routes(EvalConfig([task], ["side"], "w", "user"), frame):
        assert values(figures) == pytest.approx(whole)
        assert values(figures["slices"]["side"]["1"]) == pytest.approx(side)


def test_one_huge_group_of_tied_rows():
    random = np.random.default_rng(0)
    scores, grades = random.integers(0, 3, 200_000) / 3, np.zeros(200_000)
    grades[np.flatnonzero(scores > 0.5)[0]] = grades[scores == 0] = 1
    found = ranking.rank(np.ones(len(scores), np.uint64), scores, grades).metrics
    assert found["auc"] == pytest.approx(sk.roc_auc_score(grades, scores))
    assert found["ndcg"] == pytest.approx(sk.ndcg_score([grades], [scores], k=10))
    assert found["mrr"] == pytest.approx((1 / np.arange(1, (scores > 0.5).sum() + 1)).mean())


def test_negative_labels_are_not_grades_in_any_slice():
    frame = users(5)
    frame.loc[frame.index[frame.side == 0][0], "y"] = -1
    for figures in by_both_routes(EvalConfig([Regression("y")], ["side"], group="user"), frame):
        assert not values(figures) and not values(figures["slices"]["side"]["1"])


def test_groups_with_no_relevant_row_give_no_metric():
    for figures in by_both_routes(EvalConfig([Binary("y")], group="user"), users().assign(y=0)):
        assert not values(figures) and "log_loss" in figures["metrics"]


def test_only_a_sample_of_whole_groups_has_group_metrics():
    frame = users().dropna().assign(w=lambda f: 1 + f.user % 3)
    sample, config = frame.assign(**{WEIGHT: frame.w}), EvalConfig([Binary("y")], group="user")

    def estimated(sample):
        return values(estimate_figures(config, pa.Table.from_pandas(sample), {"p": frame.p.values}))

    assert not estimated(sample)
    whole_groups = sample.assign(**{CLUSTER: frame.user.astype(np.uint64)})
    assert estimated(whole_groups) == pytest.approx(expected(frame))


def test_a_group_is_the_same_whatever_its_type():
    big = 2**62
    columns = [[7, big, None], [7.0, float(big), np.nan], ["7", str(big), ""]]
    columns += [[b"7", b"%d" % big, None], pa.array(["7", str(big), None]).dictionary_encode()]
    ids = [group_ids(pa.table({"user": each}), "user").tolist() for each in columns]
    assert all(each == ids[0] for each in ids)
    assert len(set(ids[0])) == 3 and ids[0][2] == NO_GROUP


def test_rows_with_no_group_are_independent():
    rows = pa.table({"user": [None, None, "a", "a"]})
    assert len(set(EvalConfig([Binary("y")], group="user").units(rows))) == 3


def test_units_hold_whole_groups_and_keep_the_periods_that_groups_lie_in():
    periods = np.arange(4000, dtype=np.uint64) // 100
    rows = pa.table({"query": np.arange(4000) // 5, "user": np.arange(4000) % 200, UNIT: periods})
    assert (EvalConfig([Binary("y")], group="query").units(rows) == periods).all()
    by_user = EvalConfig([Binary("y")], group="user").units(rows).reshape(20, 200)
    assert (by_user == by_user[0]).all() and len(set(by_user[0])) > 30


def test_intervals_of_group_metrics_cover_the_truth():
    shares = group_coverage(sets=200, groups=150, true_groups=40_000)
    assert len(shares) == 8
    assert all(0.91 <= share <= 0.985 for share in shares.values()), shares
