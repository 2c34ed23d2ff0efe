"""Trains a user's Estimator in this process's role; the chief prints its steady speed.

python -m benchmarks.two_trainers estrata|mirrored mlp|embedding MODEL_DIR STEPS
"""

import json
import sys
import time
from typing import Any

import numpy as np
import tensorflow as tf

import estrata

GLOBAL_BATCH, ROWS, NUMBERS = 256, 65_536, 32
TABLE = (1_000_000, 16)
v1 = tf.compat.v1


class Clock(tf.estimator.SessionRunHook):
    """Times the last three quarters of the run, and adds nothing to a step's fetches."""

    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._marks.append((time.perf_counter(), time.process_time()))

    def end(self, session: v1.Session) -> None:
        steady = np.array(self._marks[len(self._marks) // 4 :])
        wall, cpu = (steady[-1] - steady[0]) / (len(steady) - 1)
        print(json.dumps({"steps_per_second": 1 / wall, "cpu_ms": 1000 * cpu}), flush=True)


def input_fn(input_context: tf.distribute.InputContext | None = None) -> tf.data.Dataset:
    context = input_context or tf.distribute.InputContext()
    random = np.random.default_rng(context.input_pipeline_id)
    rows = ROWS // context.num_input_pipelines
    numbers = random.normal(size=(rows, NUMBERS)).astype(np.float32)
    features = {"numbers": numbers, "id": random.integers(TABLE[0], size=rows)}
    dataset = tf.data.Dataset.from_tensor_slices((features, np.sin(numbers[:, :1])))
    return dataset.batch(GLOBAL_BATCH // context.num_input_pipelines).cache().repeat()


def model_fn(features: Any, labels: Any, mode: str, params: Any) -> tf.estimator.EstimatorSpec:
    hidden = features["numbers"]
    if params["model"] == "embedding":
        table = v1.get_variable("table", TABLE)
        hidden = tf.concat([hidden, tf.gather(table, features["id"])], 1)
    for units in (128, 64):
        hidden = tf.keras.layers.Dense(units, "relu")(hidden)
    loss = tf.reduce_mean(tf.square(tf.keras.layers.Dense(1)(hidden) - labels))
    train_op = v1.train.AdagradOptimizer(0.05).minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def main(kind: str, model: str, model_dir: str, steps: int) -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy() if kind == "mirrored" else None
    config = tf.estimator.RunConfig(model_dir, train_distribute=strategy)
    estimator = tf.estimator.Estimator(model_fn, config=config, params={"model": model})
    train_and_evaluate = tf.estimator.train_and_evaluate if strategy else estrata.train_and_evaluate
    train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, steps, [Clock()]),
        tf.estimator.EvalSpec(input_fn, steps=1),
    )


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]))
