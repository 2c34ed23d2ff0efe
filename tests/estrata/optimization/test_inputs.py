"""An input that is run a batch at a time gives the same batches, or the same error."""

import random
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.estrata.optimization import random_inputs
from tests.estrata.optimization.random_inputs import FEATURES, both_ways
from tests.support import run

PARSED, GATHERED = ["parsed a batch at a time"], ["gathered a batch at a time"]


def compare_seeds(seeds, folder):
    """Returns how many of the inputs were rewritten, and how many of those met a bad record."""
    rewritten = failed = 0
    for seed in seeds:
        written, faster, notes = random_inputs.compare(seed, folder)
        assert faster == written, f"seed {seed}"
        rewritten += bool(notes)
        failed += bool(notes) and written[-1][0] == "InvalidArgumentError"
    return rewritten, failed


@pytest.mark.every_tensorflow
def test_random_inputs_give_the_same_batches(tmp_path):
    rewritten, _ = compare_seeds(range(12), tmp_path)
    assert rewritten >= 4


@pytest.mark.slow
def test_many_random_inputs_give_the_same_batches_or_the_same_error(tmp_path):
    rewritten, failed = compare_seeds(range(12, 100), tmp_path)
    assert rewritten >= 40
    assert failed >= 8


@pytest.fixture
def records(tmp_path):
    r, path = random.Random(0), str(tmp_path / "records")
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(100):
            writer.write(random_inputs.example(r, False))
    return lambda: tf.data.TFRecordDataset(path)


def lines():
    r = random.Random(0)
    return tf.data.Dataset.from_tensor_slices([random_inputs.line(r, False) for _ in range(100)])


def parse_fixed_and_variable(record):
    return tf.io.parse_single_example(record, {x: FEATURES[x] for x in ("v", "word", "ids")})


def parse_pixels(record):
    raw = tf.io.parse_single_example(record, {"raw": FEATURES["raw"]})["raw"]
    return tf.cast(tf.reshape(tf.io.decode_raw(raw, tf.uint8), [2, 4]), tf.float32) / 255


def parse_csv(line):
    return tf.io.decode_csv(line, [[0.0], [0], [""], [""]])


def split_numbers(line):
    return tf.strings.to_number(tf.strings.split(tf.strings.split(line, ",")[-1]))


COMMON = {
    "examples": lambda rows: rows().map(parse_fixed_and_variable).shuffle(50).repeat().batch(32),
    "pixels": lambda rows: rows().shuffle(50).map(parse_pixels, 2).prefetch(3).batch(32, True),
    "csv": lambda rows: lines().skip(1).map(parse_csv).repeat(2).batch(32),
    "split": lambda rows: lines().map(split_numbers).padded_batch(32),
}


@pytest.mark.parametrize("is_one_shot", [False, True])
@pytest.mark.parametrize("name", COMMON)
def test_what_people_write_is_rewritten(records, name, is_one_shot):
    written, faster, notes = both_ways(lambda: COMMON[name](records), is_one_shot)
    assert (faster, notes) == (written, PARSED)
    assert len(written) > 3


def test_arrays_in_memory_are_gathered():
    rows = np.arange(300).reshape(100, 3)
    slices = tf.data.Dataset.from_tensor_slices
    written, faster, notes = both_ways(lambda: slices(rows).shuffle(100).repeat().batch(32))
    assert (faster, notes) == (written, GATHERED)


@pytest.mark.parametrize(
    "change",
    [tf.exp, lambda x: x + tf.random.uniform([]), lambda x: tf.numpy_function(abs, [x], x.dtype)],
    ids=["rounds differently in a vector", "is random", "runs Python"],
)
def test_what_cannot_be_shown_equal_is_left_alone(records, change):
    written, faster, notes = both_ways(
        lambda: records().map(lambda x: change(parse_pixels(x))).batch(32)
    )
    assert (faster, notes) == (written, [])


# It appends each batch's rows to a variable, and so its checkpoint says what it was trained on.
KILLED = """
import logging, os, signal, sys
import tensorflow as tf

folder, kill_at = sys.argv[1], int(sys.argv[2])
tf1 = tf.compat.v1
tf.get_logger().setLevel(logging.INFO)

def rows():
    lines = tf.data.TextLineDataset(os.path.dirname(folder) + "/rows.csv")
    parsed = lines.map(lambda line: tf.io.decode_csv(line, [[0], [""]])[0])
    return parsed.shuffle(200, seed=1).repeat().batch(32)

class Killer(tf.estimator.SessionRunHook):
    def after_run(self, context, values):
        if context.session.run(tf1.train.get_global_step()) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

def model_fn(features, mode):
    seen = tf1.get_variable("seen", initializer=tf.zeros([40, 32], tf.int32), trainable=False)
    step = tf1.train.get_global_step()
    with tf.control_dependencies([seen[step].assign(features)]):
        return tf.estimator.EstimatorSpec(mode, loss=tf.zeros([]), train_op=step.assign_add(1))

config = tf.estimator.RunConfig(folder, save_checkpoints_steps=10)
tf.estimator.Estimator(model_fn, config=config).train(rows, [Killer()], max_steps=40)
"""


@pytest.mark.slow
def test_a_killed_run_resumes_at_its_row(tmp_path, monkeypatch):
    def train(name, kill_at=-1):
        command = [sys.executable, "-m", "estrata", "-c", KILLED, tmp_path / name, kill_at]
        return run(*command, check=kill_at < 0)

    (tmp_path / "rows.csv").write_text("".join(f"{row},text\n" for row in range(500)))
    assert train("killed", 27).returncode == -signal.SIGKILL
    assert tf.train.load_variable(str(tmp_path / "killed"), "global_step") == 20
    resumed = train("killed")
    assert PARSED[0] in resumed.stdout + resumed.stderr
    monkeypatch.setenv("ESTRATA_OPTIMIZE", "0")
    train("whole")
    killed, whole = (tf.train.load_variable(str(tmp_path / x), "seen") for x in ("killed", "whole"))
    np.testing.assert_array_equal(killed, whole)
    assert set(whole.flat) == set(range(500))
