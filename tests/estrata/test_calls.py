"""A saved position or ending belongs to one input and one call."""

import json
import logging
import os
import shutil
import tempfile

import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf

from estrata import train_and_evaluate
from estrata.cluster import read_cluster
from estrata.coordination import calls
from estrata.errors import ClusterError
from estrata.training import configs
from estrata.training.identity import identify
from tests.estrata.test_lifecycle import counter, launch_python
from tests.support import ROOT, snapshot

v1, Dataset = tf.compat.v1, tf.data.Dataset


def new_process():
    calls._returned.clear()


def digits(scale=1.0):
    """Each row is another decimal digit of the total, which so shows how often each was read."""
    rows = [scale * 10**power for power in range(4)]
    return lambda: Dataset.from_tensor_slices(rows).batch(1)


def total(folder, input_fn, max_steps=None, hooks=()):
    train_spec = tf.estimator.TrainSpec(input_fn, max_steps, hooks)
    metrics, _ = train_and_evaluate(counter(folder), train_spec, tf.estimator.EvalSpec(digits()))
    return metrics["loss"]


class Preempted(tf.estimator.CheckpointSaverListener):
    def after_save(self, session, step):
        if step == 6:
            raise KeyboardInterrupt


def test_a_loop_trains_on_each_call_and_its_rerun_repeats_only_the_results(tmp_path, caplog):
    assert [total(tmp_path, digits()) for _ in range(2)] == [1111, 2222]
    new_process()
    with caplog.at_level(logging.WARNING, "tensorflow"):
        assert [total(tmp_path, digits()) for _ in range(3)] == [1111, 2222, 3333]
    assert caplog.text.count("Not training: an earlier run made this call") == 2


def test_a_loop_that_was_cut_short_goes_on_from_where_it_was(tmp_path):
    config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=2)
    model_fn = counter(tmp_path).model_fn

    def loop(listeners):
        estimator = tf.estimator.Estimator(
            lambda features, mode: model_fn(features, None, mode, None), config=config
        )
        specs = [tf.estimator.TrainSpec(digits(day), None, [], listeners) for day in (1.0, 2.0)]
        evaluation = tf.estimator.EvalSpec(digits())
        return [train_and_evaluate(estimator, spec, evaluation)[0]["loss"] for spec in specs]

    with pytest.raises(KeyboardInterrupt):
        loop([Preempted()])
    new_process()
    assert loop([]) == [1111, 3333]


def test_new_data_under_the_same_name_is_trained_on_and_a_copy_is_not(tmp_path):
    def day(path, rows):
        new_process()
        path.parent.mkdir(exist_ok=True)
        path.write_text(rows)
        lines = tf.data.TextLineDataset
        return total(
            tmp_path / "model", lambda: lines(str(path)).map(tf.strings.to_number).batch(1)
        )

    assert day(tmp_path / "rows", "1\n2\n") == 3
    assert day(tmp_path / "copy/rows", "1\n2\n") == 3
    assert day(tmp_path / "rows", "1\n4\n") == 8
    assert day(tmp_path / "rows", "1\n2\n") == 11


def test_more_steps_read_on_in_the_same_input_and_start_a_new_one_at_its_first_row(tmp_path):
    assert total(tmp_path, digits(), 1) == 1
    new_process()
    assert total(tmp_path, digits(), 2) == 11
    new_process()
    assert total(tmp_path, digits(2.0), 4) == 33


def test_an_unseeded_shuffle_is_new_in_each_pass_and_the_same_on_resuming(tmp_path):
    read = []

    class Watch(tf.estimator.SessionRunHook):
        def before_run(self, _):
            return tf.estimator.SessionRunArgs("IteratorGetNext:0")

        def after_run(self, _, values):
            read.extend(values.results.tolist())

    def shuffled():
        return Dataset.range(12, output_type=tf.float32).shuffle(12).batch(3)

    for steps in (None, 6, 8):
        total(tmp_path, shuffled, steps, [Watch()])
    assert read[:12] != read[12:]
    assert sorted(read[:12]) == sorted(read[12:]) == list(range(12))


def test_a_generator_that_outlives_a_call_loses_no_row(tmp_path):
    rows = (10.0**power for power in range(7))
    signature = tf.TensorSpec([], tf.float32)

    def input_fn():
        options = tf.data.Options()
        options.autotune.enabled = False  # It would read ahead.
        dataset = Dataset.from_generator(lambda: rows, output_signature=signature)
        return dataset.batch(1).with_options(options)

    assert [total(tmp_path, input_fn, steps) for steps in (2, 4)] == [11, 1111]


def test_the_ending_and_positions_of_release_0_1_0_stand(tmp_path):
    total(tmp_path, digits(), 3, [tf.estimator.StopAtStepHook(last_step=2)])
    (tmp_path / ".estrata/input.json").unlink()
    path = tmp_path / ".estrata/ending.json"
    ending = json.loads(path.read_text())
    del ending["call"], ending["inputs"]
    path.write_text(json.dumps(ending))
    new_process()
    assert [total(tmp_path, digits(), steps) for steps in (3, 4)] == [11, 1111]


def generated(rows):
    return Dataset.from_generator(lambda: iter(rows), tf.float32)


def from_file(path):
    def lines():
        with open(path) as file:
            yield from file

    return Dataset.from_generator(lines, tf.string)


def with_last_byte(path, value):
    path.write_bytes(bytes(300_000) + bytes([value]))
    return str(path)


def fed(rows):
    class Feed(tf.estimator.SessionRunHook):
        def before_run(self, _):
            return tf.estimator.SessionRunArgs([], {place: rows})

    place = v1.placeholder(tf.float32)
    return place


INPUTS = {
    "constants": lambda n, _: Dataset.from_tensor_slices(np.full(9, n)).shuffle(9),
    "function": lambda n, _: Dataset.range(9).map(lambda x: x * n),
    "batch_size": lambda n, _: Dataset.range(9).batch(n),
    "file": lambda n, folder: tf.data.TFRecordDataset(with_last_byte(folder / "a", n)),
    "pattern": lambda n, folder: Dataset.list_files(with_last_byte(folder / "a1", n)[:-1] + "?"),
    "generator": lambda n, _: generated([n, 0]),
    "frame": lambda n, _: generated(pd.DataFrame({"x": [n, 0], "y": ["a", "b"]})),
    "generator_of_file": lambda n, folder: from_file(with_last_byte(folder / "a", n)),
    "py_function": lambda n, _: tf.py_function(lambda: n, [], tf.int32),
    "queue": lambda n, _: v1.estimator.inputs.numpy_input_fn(np.full(9, n), shuffle=True)(),
    "placeholder": lambda n, _: fed([n]),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_inputs_have_one_identity_only_if_they_have_the_same_rows(tmp_path, kind):
    def identity(n):
        def input_fn():
            return INPUTS[kind](n, tmp_path)

        return identify(input_fn, input_fn)

    assert identity(1) == identity(1) != identity(2)


def test_a_cluster_with_no_model_dir_is_refused_and_a_shared_temporary_one_is_not():
    cluster = read_cluster(
        {
            "TF_CONFIG": json.dumps(
                {
                    "cluster": {"chief": ["localhost:1"], "worker": ["localhost:2"]},
                    "task": {"type": "worker", "index": 0},
                }
            )
        }
    )
    config = tf.estimator.Estimator(lambda features: None).config
    with pytest.raises(ClusterError, match="Give the Estimator a model_dir"):
        configs.require_shared_folder(config, cluster)
    shutil.rmtree(config.model_dir)
    with tempfile.TemporaryDirectory() as made_by_launcher:
        os.utime(made_by_launcher, (0, psutil.Process().create_time()))
        configs.require_shared_folder(tf.estimator.RunConfig(made_by_launcher), cluster)


def steps_on_a_cluster(mode, folder, habit):
    script = ROOT / "tests/scripts/stock_habits.py"
    done = launch_python(mode, folder, script, folder / "model", habit)
    return json.loads(done.stdout.partition("steps ")[2].splitlines()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "epoch"), [("ps", 14), ("all_reduce", 10)])
def test_a_loop_with_its_own_saver_trains_on_a_cluster_and_its_rerun_does_not(
    tmp_path, mode, epoch
):
    assert steps_on_a_cluster(mode, tmp_path, "loop") == [epoch, 2 * epoch]
    assert not list(tmp_path.glob("model/model.ckpt*"))
    before = snapshot(tmp_path / "model")
    assert steps_on_a_cluster(mode, tmp_path, "loop") == [epoch, 2 * epoch]
    assert snapshot(tmp_path / "model") == before


@pytest.mark.slow
def test_sync_replicas_end_at_max_steps_and_when_one_share_runs_out_first(tmp_path):
    first, second = steps_on_a_cluster("ps", tmp_path, "sync_replicas")
    assert 30 <= first <= 31
    # 14 batches, two to a step. The optimizer drops a gradient that comes late.
    assert 5 <= second - first <= 7
    weight = tf.train.load_variable(str(tmp_path / "model"), "w")
    assert weight == pytest.approx(3 * (1 - 0.8**second), abs=1e-3)
