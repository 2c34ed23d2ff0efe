"""A saved position or ending belongs to one input and one call."""

import json
import logging
import os
import shutil
import sqlite3
import tempfile

import numpy as np
import pandas as pd
import psutil
import pytest
import tensorflow as tf

from estrata import storage, train_and_evaluate
from estrata.errors import ClusterError
from estrata.lifecycle.cluster import read_cluster
from estrata.lifecycle.coordination import calls, identities
from estrata.lifecycle.training import configs
from estrata.lifecycle.training.identity import identify
from tests.clusters import PS_ROLES, Roles
from tests.estrata.lifecycle.test_lifecycle import counter, launch_python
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


def test_a_call_of_release_0_1_0_names_no_input_so_it_is_made_again(tmp_path):
    total(tmp_path, digits(), 3, [tf.estimator.StopAtStepHook(last_step=2)])
    (tmp_path / ".estrata/input.json").unlink()
    path = tmp_path / ".estrata/ending.json"
    ending = json.loads(path.read_text())
    del ending["call"], ending["inputs"]
    path.write_text(json.dumps(ending))
    new_process()
    assert [total(tmp_path, digits(), steps) for steps in (3, 4)] == [111, 1111]


def from_memory(rows):
    signature = tf.TensorSpec([], tf.float32)
    return lambda: Dataset.from_generator(lambda: iter(rows), output_signature=signature).batch(1)


def from_database(path):
    def rows():
        found = tf.data.experimental.SqlDataset("sqlite", path, "select x from t", tf.float64)
        return found.map(lambda x: tf.cast(x, tf.float32)).batch(1)

    return rows


def test_a_daily_job_trains_on_all_that_a_database_holds_each_day(tmp_path):
    def day(change, max_steps=None):
        new_process()
        with sqlite3.connect(tmp_path / "db") as database:
            database.executescript(change)
        return total(tmp_path / "model", from_database(str(tmp_path / "db")), max_steps)

    assert day("create table t (x real); insert into t values (1), (10)") == 11
    assert day("update t set x = 2 * x") == 33
    assert day("update t set x = 2 * x", max_steps=5) == 37
    assert day("update t set x = 2 * x", max_steps=6) == 45  # From the first row.


def test_a_killed_run_on_a_generator_reads_on(tmp_path):
    def run(listeners):
        new_process()
        config = tf.estimator.RunConfig(str(tmp_path), save_checkpoints_steps=6)
        estimator = tf.estimator.Estimator(counter(tmp_path).model_fn, config=config)
        spec = tf.estimator.TrainSpec(from_memory([2.0**n for n in range(8)]), None, [], listeners)
        return train_and_evaluate(estimator, spec, tf.estimator.EvalSpec(digits()))[0]["loss"]

    with pytest.raises(KeyboardInterrupt):
        run([Preempted()])
    assert run([]) == 255


@pytest.mark.parametrize(("max_steps", "steps"), [(None, [4, 8]), (4, [4, 4])])
def test_no_recorded_evaluation_is_returned_for_rows_that_may_have_changed(
    tmp_path, monkeypatch, max_steps, steps
):
    def model_fn(features, mode):
        with tf.control_dependencies([features]):
            train_op = v1.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_mean(features), train_op=train_op)

    def rows():
        read = tf.numpy_function(lambda: np.float32([os.getenv("ROW")]), [], tf.float32)
        return Dataset.from_tensors(tf.reshape(read, [1]))

    def day(value):
        new_process()
        monkeypatch.setenv("ROW", value)
        specs = tf.estimator.TrainSpec(digits(), max_steps), tf.estimator.EvalSpec(rows)
        return train_and_evaluate(tf.estimator.Estimator(model_fn, str(tmp_path)), *specs)[0]

    found = [day("1"), day("2")]
    assert [metrics["loss"] for metrics in found] == [1, 2]
    assert [metrics["global_step"] for metrics in found] == steps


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


def shards(n, folder):
    """The last of many changes in its middle, and keeps its size."""
    paths = [folder / f"part-{i:03}" for i in range(100)]
    for path in paths:
        path.write_bytes(b"1\n")
    paths[-1].write_bytes(bytes(400_000) + bytes([n]) + bytes(900_000))
    return [str(path) for path in paths]


def interleaved(names):
    return Dataset.list_files(names).interleave(tf.data.TFRecordDataset, num_parallel_calls=2)


def lines_of(name):
    return tf.data.TextLineDataset(name)


def listed(n, folder):
    (folder / "list").write_text(with_last_byte(folder / "a", n))
    return lines_of(str(folder / "list")).flat_map(tf.data.TFRecordDataset)


def as_csv(n, folder):
    (folder / "a.csv").write_text(f"x,y\n{n},1\n")
    return tf.data.experimental.make_csv_dataset(str(folder / "*.csv"), 2)


def with_vocabulary(n, folder):
    (folder / "words").write_text(f"w{n}\n")
    words = tf.lookup.TextFileInitializer(str(folder / "words"), tf.string, -2, tf.int64, -1)
    return Dataset.from_tensors("w1").map(tf.lookup.StaticHashTable(words, 0).lookup)


PROVABLE = {
    "shards": lambda n, folder: tf.data.TFRecordDataset(shards(n, folder)),
    "interleaved": lambda n, folder: interleaved(shards(n, folder)),
    "hidden": lambda n, folder: with_last_byte(folder / ".a", n) and interleaved(f"{folder}/*"),
    "images": lambda n, folder: Dataset.from_tensor_slices((shards(n, folder), ["cat"] * 100)).map(
        lambda path, label: (tf.io.read_file(path), label)
    ),
    "csv": as_csv,
    "vocabulary": with_vocabulary,
    "filter": lambda n, _: Dataset.from_tensors("1").filter(
        lambda text: tf.strings.regex_full_match(text, str(n))
    ),
    "constants": lambda n, _: Dataset.from_tensor_slices(np.full(9, n)).shuffle(9),
    "function": lambda n, _: Dataset.range(9).map(lambda x: x * n),
    "batch_size": lambda n, _: Dataset.range(9).batch(n),
    "file": lambda n, folder: tf.data.TFRecordDataset(with_last_byte(folder / "a", n)),
    "pattern": lambda n, folder: Dataset.list_files(with_last_byte(folder / "a1", n)[:-1] + "?"),
}
UNPROVABLE = {
    "generator": lambda n, _: generated([n, 0]),
    "frame": lambda n, _: generated(pd.DataFrame({"x": [n, 0], "y": ["a", "b"]})),
    "generator_of_file": lambda n, folder: from_file(with_last_byte(folder / "a", n)),
    "py_function": lambda n, _: tf.py_function(lambda: n, [], tf.int32),
    "queue": lambda n, _: v1.estimator.inputs.numpy_input_fn(np.full(9, n), shuffle=True)(),
    "placeholder": lambda n, _: fed([n]),
}


HIDDEN = {
    "built_name": lambda n, folder: lines_of(tf.strings.join([str(folder), "/a"])),
    "listed_name": listed,
    "other_store": lambda n, _: lines_of("s3://bucket/rows"),
    "pipe": lambda n, folder: os.mkfifo(folder / str(n)) or lines_of(str(folder / str(n))),
}


def identity_of(make, *arguments):
    def input_fn():
        return make(*arguments)

    return identify(input_fn, input_fn)


@pytest.mark.parametrize("kind", PROVABLE)
def test_inputs_have_one_identity_only_if_they_have_the_same_rows(tmp_path, kind):
    first, again, other = (identity_of(PROVABLE[kind], n, tmp_path) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("kind", UNPROVABLE)
def test_an_input_in_python_only_looks_the_same(tmp_path, kind):
    found = [identity_of(UNPROVABLE[kind], n, tmp_path) for n in (1, 1, 2)]
    first, again, other = map(identities.digest_part, found)
    assert first == again != other
    assert found[0] != found[1]


@pytest.mark.parametrize("kind", HIDDEN)
def test_an_input_whose_files_cannot_be_checked_is_never_the_same(tmp_path, kind):
    assert identities.is_unverifiable(identity_of(HIDDEN[kind], 1, tmp_path))


def test_an_edit_anywhere_in_data_too_large_to_read_is_seen(tmp_path):
    path = tmp_path / "large"
    with open(path, "wb") as file:
        file.truncate(1 << 34)
    before, dates = identity_of(lines_of, str(path)), path.stat()
    assert identity_of(lines_of, str(path)) == before
    with open(path, "r+b") as file:
        file.seek(123_456_789)
        file.write(b"1")
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert identity_of(lines_of, str(path)) != before


def test_every_shard_in_a_bucket_counts_at_the_cost_of_a_listing(bucket):
    paths = [f"{bucket.url}/data/{i:02}" for i in range(70)]
    for path in paths:
        storage.write_bytes(path, b"1")
    requests = len(bucket.requests)
    before = identity_of(lines_of, paths)
    assert len(bucket.requests) - requests <= 2
    assert identity_of(lines_of, paths) == before
    storage.write_bytes(paths[-1], b"2")
    assert identity_of(lines_of, paths) != before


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
def test_a_cluster_on_a_generator_finishes_a_killed_call_and_trains_in_the_next_run(tmp_path):
    options = {"input": "generated", "max_steps": None, "epochs": 1, "rows": 64, "export_secs": 60}
    with Roles(tmp_path, PS_ROLES, **options) as job:
        job.start().await_note("exporting")
        job.kill("chief")
        assert job.exit_code("ps-0") == 0
        job.options["export_secs"] = 0
        job.start("chief").finish()
        assert job.variable("seen").tolist() == [1] * 64
        job.start()
        assert [job.exit_code(role) for role in PS_ROLES] == [0, 0, 0]
    assert job.variable("seen").tolist() == [2] * 64


@pytest.mark.slow
def test_sync_replicas_end_at_max_steps_and_when_one_share_runs_out_first(tmp_path):
    first, second = steps_on_a_cluster("ps", tmp_path, "sync_replicas")
    assert 30 <= first <= 31
    # 14 batches, two to a step. The optimizer drops a gradient that comes late.
    assert 5 <= second - first <= 7
    weight = tf.train.load_variable(str(tmp_path / "model"), "w")
    assert weight == pytest.approx(3 * (1 - 0.8**second), abs=1e-3)
