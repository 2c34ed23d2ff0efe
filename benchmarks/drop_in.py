"""The steps/s of a user's small MLP in one process, under estrata and stock train_and_evaluate."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import estrata
from benchmarks.common import REPEATS, print_table

WARM_UP, STEPS, BATCH = 100, 1000, 64


class Clock(tf.estimator.SessionRunHook):
    """Times the steps after the warm-up, by the wall and by the CPU time of all threads."""

    def __init__(self) -> None:
        self._steps = 0
        self._marks: list[tuple[float, float]] = []

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._steps += 1
        if self._steps in (WARM_UP, WARM_UP + STEPS):
            self._marks.append((time.perf_counter(), time.process_time()))

    def rates(self) -> np.ndarray:
        return STEPS / np.subtract(self._marks[1], self._marks[0])


def rows() -> tf.data.Dataset:
    x = np.random.default_rng(0).normal(size=(4096, 16)).astype(np.float32)
    return tf.data.Dataset.from_tensor_slices((x, np.sin(x[:, :1]))).batch(BATCH)


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str) -> tf.estimator.EstimatorSpec:
    for width in (64, 32):
        features = tf.keras.layers.Dense(width, "relu")(features)
    loss = tf.reduce_mean(tf.square(tf.keras.layers.Dense(1)(features) - labels))
    step = tf.compat.v1.train.get_global_step()
    train_op = tf.compat.v1.train.AdamOptimizer().minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def rates(train_and_evaluate: Callable[..., Any], folder: Path) -> np.ndarray:
    clock = Clock()
    train_and_evaluate(
        tf.estimator.Estimator(model_fn, tempfile.mkdtemp(dir=folder)),
        tf.estimator.TrainSpec(lambda: rows().repeat(), WARM_UP + STEPS, [clock]),
        tf.estimator.EvalSpec(rows, steps=1),
    )
    return clock.rates()


def main(folder: Path) -> None:
    tf.get_logger().setLevel("ERROR")
    sides = {"stock": tf.estimator.train_and_evaluate, "estrata": estrata.train_and_evaluate}
    rounds = [{name: rates(run, folder) for name, run in sides.items()} for _ in range(2 * REPEATS)]
    table = []
    for name in sides:
        speeds = np.median([found[name] for found in rounds], axis=0)
        ratios = np.median([found[name] / found["stock"] for found in rounds], axis=0)
        table.append([name, *(f"{x:,.0f}" for x in speeds), *(f"{x:.2f}" for x in ratios)])
    headings = ["steps/s", "steps a CPU second", "over stock", "over stock, by CPU time"]
    print_table(["A user's MLP, alone", *headings], table)
