"""Boosted trees, their graph, and the blend, against independent calculations."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import minimize

from estrata.columns.kinds import Category, Number
from estrata.sampling import boosting
from trainer.data.schema import Schema
from trainer.model import forest
from trainer.model.ensemble import blend

RANDOM = np.random.default_rng(0)
ROWS = 600
X, NOISE, IDS = RANDOM.integers(0, 12, ROWS), RANDOM.normal(size=ROWS), RANDOM.integers(2, 7, ROWS)
VALUES = np.array([np.where(X == 11, -np.inf, X), NOISE, IDS])
HELD_OUT = np.arange(ROWS) % 3 == np.arange(3)[:, None]
ONES = np.ones(ROWS, np.float32)


def truth_of(values):
    x, _, ids = values
    return np.column_stack([(x > 4) * (ids == 4) * 2.0, np.isinf(x) - 0.5]).astype(np.float32)


def squared(targets):
    return lambda outputs: (outputs - targets, np.ones_like(outputs))


def boosted(targets, weights=ONES, rounds=40):
    return boosting.boost(VALUES, 2, squared(targets), 2, weights, HELD_OUT, rounds, seed=0)


def walked(trees, row):
    total = 0
    for tree, questions in enumerate(trees.questions.T):
        bits = [trees.low[q] <= row[trees.columns[q]] <= trees.high[q] for q in questions]
        total += trees.leaves[tree * 64 + int("".join(str(int(bit)) for bit in bits), 2)]
    return total


@pytest.mark.parametrize("classes", ["", "ab", "abcd"])
def test_gradients_and_hessians_are_those_of_the_training_loss(classes):
    task, kind = ("classification", Category) if classes else ("regression", Number)
    labels, features = (kind(name="y"),), (Number(name="x"),)
    head = Schema(task=task, features=features, labels=labels, classes=tuple(classes)).head
    truth = (X[:, None] ** 2 % (len(classes) or 5)).astype(float)
    statistics = head.fit(truth, np.ones(ROWS))
    outputs = np.random.default_rng(0).normal(0, 2, (ROWS, head.outputs)).astype(np.float32)
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(outputs))
        losses = head.losses(watched, head.targets(truth, statistics), statistics)
    derivatives = head.derivatives(truth, statistics)
    first, second = derivatives(outputs)
    multiple = 1 if classes else 2
    np.testing.assert_allclose(multiple * first, tape.gradient(losses, watched), atol=1e-5)
    nudged = derivatives(outputs + np.eye(head.outputs)[0] * 1e-3)[0]
    np.testing.assert_allclose(second[:, 0], (nudged - first)[:, 0] / 1e-3, atol=1e-3)


def test_each_question_is_the_best_that_a_search_of_them_all_finds():
    table, rows = boosting._BinnedTable(VALUES, 2), np.arange(0, ROWS, 2)
    gradients, hessians = truth_of(VALUES).sum(1) + NOISE, 1 + np.abs(NOISE)
    chosen, leaves = boosting._grow(table, rows, np.arange(3), gradients, hessians)
    asked = VALUES[table.columns]
    answers = (table.low[:, None] <= asked) & (asked <= table.high[:, None])

    def gain(leaf):
        first, second = (np.bincount(leaf[rows], terms[rows]) for terms in (gradients, hessians))
        return (first**2 / (second + boosting._L2)).sum()

    leaf = np.zeros(ROWS, int)
    for question in chosen:
        best = max(gain(2 * leaf + own) for own in answers if 0 < own.sum() < ROWS)
        leaf = 2 * leaf + answers[question]
        assert gain(leaf) == pytest.approx(best, rel=1e-5)
    np.testing.assert_array_equal(leaves, leaf)


def test_the_graph_walks_the_trees_and_they_learn_steps_ids_and_gaps(monkeypatch):
    trees, unseen = boosted(truth_of(VALUES))
    assert np.abs(unseen - truth_of(VALUES)).mean() < 0.02
    new = VALUES[:, :70] + [[0.2], [0.1], [0]]
    new[2, 0] = 0  # An id that was never seen.
    monkeypatch.setattr(forest, "_CHUNK_CELLS", 1)
    served = forest.outputs(trees, tf.constant(new)).numpy()
    np.testing.assert_allclose(served, [walked(trees, row) for row in new.T], atol=1e-5)
    monkeypatch.setattr(boosting, "_CHUNK_CELLS", 1)
    np.testing.assert_allclose(boosting.predict(trees, new), served, atol=1e-5)
    assert np.abs(served - truth_of(VALUES[:, :70]))[1:].mean() < 0.02
    assert forest.outputs(trees, tf.constant(new[:, :0])).shape == (0, 2)


def test_rows_left_out_stop_trees_on_noise_and_a_weight_of_zero_teaches_nothing():
    noise = np.random.default_rng(1).normal(size=(ROWS, 2)).astype(np.float32)
    trees, unseen = boosted(noise)
    assert trees.questions.shape[1] <= 3 * len(HELD_OUT)
    assert abs(np.corrcoef(unseen.ravel(), noise.ravel())[0, 1]) < 0.1
    weights = (NOISE > 0).astype(np.float32)
    spoilt = np.where(weights[:, None], truth_of(VALUES), 100 * noise)
    np.testing.assert_array_equal(
        boosted(spoilt, weights, 5)[1], boosted(truth_of(VALUES), weights, 5)[1]
    )


def test_the_blend_is_that_of_a_general_optimiser():
    truth, first, second = np.random.default_rng(0).normal(size=(3, 2000, 1))
    networks, trees, weights = 1.5 * truth + first, 1.5 * truth + second / 2, np.abs(first[:, 0])

    def loss(mix):
        return weights @ (mix[1] * (networks + mix[0] * (trees - networks)) - truth)[:, 0] ** 2

    found = blend(networks, trees, squared(truth), weights)
    assert found == pytest.approx(minimize(loss, [0.5, 1]).x, abs=0.02)
    assert blend(first, None, squared(truth), weights)[1] < 0.06
