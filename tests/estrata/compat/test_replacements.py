"""What estrata writes in place of TensorFlow's deleted code. These pass on stock 2.15 too."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.clusters import PS_ROLES, RING_ROLES, Roles
from tests.support import ROOT, python_with_tensorflow, run, wait_for

pytestmark = pytest.mark.every_tensorflow
v1 = tf.compat.v1
CLUSTER = {"chief": ["a:1"], "worker": ["b:1", "c:1"], "ps": ["d:1"]}


@pytest.mark.parametrize("dtype", [object, "string", "str"])
def test_pandas_input_fn_takes_every_type_of_text(dtype):
    frame = pd.DataFrame({"word": ["a", "é", "c"], "x": [1.5, 2.5, 3.5]}, index=[*"pqr"])
    frame = frame.astype({"word": dtype})
    labels = pd.Series(["no", "yes", "no"], frame.index, dtype)
    input_fn = v1.estimator.inputs.pandas_input_fn(frame, labels, batch_size=3, shuffle=False)
    with tf.Graph().as_default():
        batch = input_fn()
        with v1.train.MonitoredSession() as session:
            features, target = session.run(batch)
    assert features["word"].tolist() == [b"a", "é".encode(), b"c"]
    assert features["x"].tolist() == [1.5, 2.5, 3.5]
    assert target.tolist() == [b"no", b"yes", b"no"]


def summing(features, mode):
    total = v1.get_variable("total", [], tf.int64, v1.zeros_initializer(), trainable=False)
    with tf.control_dependencies([total.assign_add(features)]):
        train_op = v1.train.get_global_step().assign_add(1)
    return tf.estimator.EstimatorSpec(mode, loss=tf.zeros([]), train_op=train_op)


def test_the_input_hook_saves_on_schedule_and_resumes(tmp_path):
    config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=3)
    estimator = tf.estimator.Estimator(summing, config=config)
    for _ in range(2):
        hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
        estimator.train(lambda: tf.data.Dataset.range(100), [hook], steps=4)
    assert estimator.get_variable_value("total") == sum(range(8))
    saved = {int(path.stem.rpartition("-")[2]) for path in tmp_path.glob("input.ckpt-*.index")}
    assert saved == {0, 3, 4, 5, 8}
    assert tf.train.latest_checkpoint(tmp_path).endswith("model.ckpt-8")


def test_the_input_hook_refuses_state_that_it_cannot_save_unless_told(tmp_path):
    def input_fn():
        return tf.data.Dataset.range(9).map(lambda i: i + tf.random.uniform([], 0, 9, tf.int64))

    estimator = tf.estimator.Estimator(summing, str(tmp_path))
    hook = tf.data.experimental.CheckpointInputPipelineHook
    with pytest.raises(tf.errors.FailedPreconditionError):
        estimator.train(input_fn, [hook(estimator)])
    estimator.train(input_fn, [hook(estimator, "ignore")])
    assert estimator.get_variable_value("global_step") == 9
    with pytest.raises(ValueError, match="never"):
        hook(estimator, "never")


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("train_distribute", (1, 0, "worker", "")), ("eval_distribute", (3, 1, "worker", "c:1"))],
)
def test_a_config_with_a_strategy_and_a_cluster(monkeypatch, strategy, expected):
    """With `train_distribute` it looks like a lone one, until the coordinator gives it a role."""
    mirrored = tf.distribute.MirroredStrategy(["/cpu:0"])
    task = {"type": "worker", "index": 1}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": CLUSTER, "task": task}))
    config = tf.estimator.RunConfig(**{strategy: mirrored})
    found = config.num_worker_replicas, config.num_ps_replicas, config.task_type
    assert (*found, config.master.removeprefix("grpc://")) == expected
    assert config.cluster_spec.as_dict() == CLUSTER
    assert getattr(config, strategy) is mirrored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("roles", "strategy"),
    [
        (RING_ROLES, "tf.distribute.MultiWorkerMirroredStrategy()"),
        (PS_ROLES, "tf.compat.v1.distribute.experimental.ParameterServerStrategy()"),
    ],
    ids=["all_reduce", "ps"],
)
def test_the_stock_call_trains_on_a_cluster_with_a_strategy(tmp_path, roles, strategy):
    options = {"stock": True, "strategy": strategy, "input": "ordered"}
    pace = {"chief": 2} if roles == PS_ROLES else {}  # So that the worker comes in time.
    with Roles(tmp_path, roles, step_secs=pace, max_steps=30, **options) as job:
        job.start(*(role for role in roles if role != "worker-0"))
        if roles == PS_ROLES:  # Stock's worker sleeps for 30 s if it finds no variables yet.
            job.await_note("step", "chief")
        job.start("worker-0")
        assert job.exit_code("chief") == 0, job.log("chief")[-4000:]
        wait_for(lambda: job.notes("step", "worker-0"), "the worker's steps", 10)
    assert job.variable("global_step") >= 30


@pytest.mark.slow
def test_a_folder_that_stock_2_15_wrote_resumes_to_stocks_weights(tmp_path):
    script, old = ROOT / "tests/scripts/stock_canned.py", python_with_tensorflow("2.15")
    expected = json.loads(run(old, script, tmp_path, "begin").stdout)
    found = json.loads(run(sys.executable, "-m", "estrata", script, tmp_path, "resume").stdout)
    assert found["step"] == expected["step"] == 20
    np.testing.assert_allclose(found["logits"], expected["logits"], rtol=1e-5, atol=1e-6)
    loaded = json.loads(run(old, script, tmp_path, "load").stdout)
    np.testing.assert_allclose(loaded["logits"], found["logits"], rtol=1e-5, atol=1e-6)
