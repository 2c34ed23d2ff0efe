"""Shares of an evaluation add up to one process's metrics, or are refused with the reason."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from estrata.lifecycle.evaluator import shares
from estrata.lifecycle.evaluator.passes import EvaluationPass
from tests.clusters import Roles
from tests.estrata.lifecycle.evaluator import models
from tests.estrata.lifecycle.evaluator.models import ROWS, batches, whole


def by_context(input_context, **options):
    count, index = input_context.num_input_pipelines, input_context.input_pipeline_id
    return batches(tf.data.Dataset.range(ROWS).shard(count, index), **options)


def ignoring_context(input_context=None):
    return whole()


def shuffled():
    return batches(tf.data.Dataset.range(ROWS).shuffle(ROWS))


def shuffled_in_python():
    return batches(tf.data.Dataset.from_tensor_slices(np.random.permutation(ROWS)))


def tensors():
    return tf.compat.v1.data.make_one_shot_iterator(whole()).get_next()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shares")
    models.estimator(folder).train(whole)
    return folder


def merge(folder, spec, **params):
    estimator = models.estimator(folder, **params)
    path = estimator.latest_checkpoint()
    each = [shares.SharePass(spec, lambda: None, n, 3).record(estimator, path) for n in range(3)]
    merge_pass = shares.merge_pass(spec, each)
    return merge_pass and merge_pass.run(estimator, path), estimator


@pytest.mark.parametrize(
    ("input_fn", "steps", "params"),
    [
        (whole, 100, {}),
        (whole, 5, {}),
        (shuffled, None, {}),
        (by_context, None, {}),
        (by_context, None, {"sum": True}),
    ],
)
def test_merged_shares_equal_one_process(folder, input_fn, steps, params):
    spec = tf.estimator.EvalSpec(input_fn, steps)
    merged, estimator = merge(folder, spec, **params)
    alone = EvaluationPass(spec, lambda: None).run(estimator, estimator.latest_checkpoint())
    assert merged == pytest.approx(alone, rel=1e-6)
    stock = estimator.evaluate(whole, steps if steps == 5 else None)
    if not params and steps != 5:  # Stock gives the short last batch the weight of a whole one.
        del stock["loss"]
    assert {name: merged[name] for name in stock} == pytest.approx(stock, rel=1e-5)


@pytest.mark.parametrize(
    ("input_fn", "params", "reason"),
    [
        (whole, {"largest": True}, "not sums over rows: largest"),
        (by_context, {"by_batch": True}, "depend on the batches: spread"),
        (functools.partial(by_context, drop_remainder=True), {}, "last, short batch"),
        (by_context, {"masked": True}, "loss is a weighted mean"),
        (ignoring_context, {}, "same rows for different input_contexts"),
        (shuffled_in_python, {}, "another order"),
        (tensors, {}, "returns no Dataset"),
    ],
)
def test_shares_that_would_not_add_up_are_refused(folder, caplog, input_fn, params, reason):
    merged, _ = merge(folder, tf.estimator.EvalSpec(input_fn, None), **params)
    assert merged is None
    assert reason in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("servers", "eval_input", "victim"),
    [
        (("ps-0",), "evaluation_by_context", None),
        ((), "evaluation", None),
        (("ps-0",), "evaluation", "evaluator"),
        ((), "evaluation_by_context", "worker-1"),
    ],
)
def test_four_roles_share_the_last_evaluation(tmp_path, servers, eval_input, victim):
    roles = ("evaluator", "chief", "worker-0", "worker-1", *servers)
    options = {"eval_rows": 6400, "eval_input": eval_input, "eval_batch_secs": 0.04}
    with Roles(tmp_path, roles, step_secs={"chief": 0.03}, **options) as job:
        job.start()
        if victim:
            job.await_note("evaluating", victim)
            job.kill(victim)
            del job.processes[victim]
        job.finish()
    rows = {role: sum(n["rows"] for n in job.notes("evaluating", role)) for role in roles[:4]}
    if not victim:
        assert set(rows.values()) == {1600}
    assert sum(job.rows_evaluated().values()) == 6400
    (returned,) = job.notes("returned", "chief")
    assert returned["metrics"]["loss"] == pytest.approx(job.true_loss(6400), abs=1e-6)

    (job.model_dir / f".estrata/evaluations/{returned['step']}.json").unlink()
    with Roles(tmp_path, **options | {"eval_batch_secs": 0}) as alone:
        alone.start().finish()
    again = alone.notes("returned", "chief")[-1]["metrics"]
    assert returned["metrics"] == pytest.approx(again, abs=1e-6)
