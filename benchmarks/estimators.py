"""Trains one Estimator on the flights, in this process's role, and prints its steady rows/s.

python -m benchmarks.estimators canned|estrata FOLDER MODEL_DIR BATCH_SIZE STEPS
"""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import estrata
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.model.estimator import TrainingSetup, build_training
from trainer.model.plan import make_plan
from trainer.model.threads import keep_small_products_on_one_thread
from trainer.settings import Job


class Clock(tf.estimator.SessionRunHook):
    """Times the middle of the run by the global step, so that start-up counts for neither."""

    def __init__(self, batch_size: int, steps: int) -> None:
        self._batch_size, self._steps = batch_size, steps
        self._marks: list[tuple[float, int]] = []

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(tf.compat.v1.train.get_global_step())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._marks.append((time.perf_counter(), int(run_values.results)))

    def end(self, session: tf.compat.v1.Session) -> None:
        steady = [mark for mark in self._marks if mark[1] >= self._steps / 4]
        times, steps = np.array(steady if len(steady) > 1 else self._marks).T
        print(json.dumps(np.polyfit(times - times[0], steps, 1)[0] * self._batch_size), flush=True)


def canned(folder: Path, model_dir: str, batch_size: int, steps: int) -> None:
    job = load_job(str(folder / "flights.yaml"))
    manifest = Prepared(str(folder / "run")).require_manifest()
    columns, statistics = tf.feature_column, manifest.statistics
    amounts = [column for column in manifest.table.features if column.is_amount]
    numbers = zip(amounts, statistics.quantities, strict=True)
    features = [
        columns.numeric_column(
            c.name, normalizer_fn=lambda x, q=q: (tf.cast(x, tf.float32) - q.mean) / q.scale
        )
        for c, q in numbers
    ]
    for name, values in statistics.vocabularies.items():
        features.append(
            columns.embedding_column(
                columns.categorical_column_with_vocabulary_list(name, values), 8
            )
        )
    config = tf.estimator.RunConfig(model_dir, experimental_max_worker_delay_secs=0)
    estimator = tf.estimator.DNNRegressor(
        job.model.hidden_units, features, optimizer="Adam", config=config
    )

    def input_fn() -> tf.data.Dataset:
        return tf.data.experimental.make_csv_dataset(
            str(folder / "flights.csv"), batch_size, label_name="arr_delay"
        )

    while (
        config.task_type == "worker" and not config.is_chief and not estimator.latest_checkpoint()
    ):
        time.sleep(0.1)  # Spares the stock worker the 30 s that it would sleep if it came first.
    train_spec = tf.estimator.TrainSpec(
        input_fn, steps, [Clock(batch_size, steps)] * config.is_chief
    )
    if config.cluster_spec:
        tf.estimator.train_and_evaluate(estimator, train_spec, tf.estimator.EvalSpec(input_fn))
    else:
        estimator.train(input_fn, train_spec.hooks, max_steps=steps)


def as_in_a_job(job: Job, model_dir: str) -> TrainingSetup:
    manifest = Prepared(model_dir).require_manifest()
    keep_small_products_on_one_thread(job, make_plan(job, manifest), manifest.table)
    return build_training(job, model_dir)


def built_in(folder: Path, model_dir: str, batch_size: int, steps: int) -> None:
    job = load_job(
        str(folder / "flights.yaml"),
        [
            f"train.batch_size={batch_size}",
            f"train.max_steps={steps}",
            f"train.checkpoint_steps={steps}",
        ],
    )
    estimator, train_spec, eval_spec = as_in_a_job(job, model_dir)
    clocks = [Clock(batch_size, steps)] * estrata.is_chief()
    estrata.train_and_evaluate(
        estimator,
        train_spec._replace(hooks=(*train_spec.hooks, *clocks)),
        eval_spec._replace(exporters=()),
    )


def fresh_model_dir(folder: Path) -> Path:
    shutil.rmtree(folder / "model", ignore_errors=True)
    (folder / "model").mkdir()
    (folder / "model/prepared").symlink_to(folder / "run/prepared")
    return folder / "model"


if __name__ == "__main__":
    kind, folder, model_dir, batch_size, steps = sys.argv[1:]
    {"canned": canned, "estrata": built_in}[kind](
        Path(folder), model_dir, int(batch_size), int(steps)
    )
