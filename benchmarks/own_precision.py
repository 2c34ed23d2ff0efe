"""`estrata sample` under unchanged Estimators: bias, coverage and variance over many draws.

A pipeline and an evaluation for every draw would take hours. So one graph of the trained model
scores them all, and the first draw of each pilot is checked against the real command and call.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

import estrata
from benchmarks.common import print_table
from benchmarks.own_models import BY_MODEL, CASES, Case, Columns, write_records
from estrata.data.arrow_files import read_arrow
from estrata.data.reserved import ROW_ID
from estrata.lifecycle.evaluator.accumulators import Accumulators, BatchTensors, Totals
from estrata.lifecycle.evaluator.weighting import estimate
from estrata.model_analysis.analysis import AnalysisOptions
from estrata.model_analysis.losses import model_losses
from estrata.sampling.layout import divide
from estrata.sampling.strata import SampleFile, Stratum, drawn_strata
from estrata.sampling.survey import SampleOptions, Survey
from tests import draws, support

ROWS, SIZE, STEPS = 160_000, 5000, 2000
DRAWS = int(os.environ.get("BENCH_DRAWS", "300"))
ONLY = os.environ.get("BENCH_ONLY", "")  # A part of the names of the models to run.
DATA_SEED = int(os.environ.get("BENCH_DATA_SEED", "10"))
ONE_THREAD = tf.compat.v1.ConfigProto(
    inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1
)


class Scorer:
    """The model's own metric ops, on any of the records."""

    def __init__(self, case: Case, estimator: tf.estimator.Estimator, path: Path) -> None:
        self._records = np.array(list(tf.compat.v1.io.tf_record_iterator(str(path))), object)
        with tf.Graph().as_default():
            tf.compat.v1.train.create_global_step()
            self._fed = tf.compat.v1.placeholder(tf.string, [None])
            features, labels = case.parse(self._fed)
            spec = estimator.model_fn(dict(features), labels, "eval", estimator.config)
            values, updates = {"loss": spec.loss}, []
            for name, metric in spec.eval_metric_ops.items():
                pair = metric if isinstance(metric, tuple) else (metric.result(), metric.updates)
                values[name] = pair[0]
                updates.append(pair[1])
            self._sums = Accumulators(
                values, tf.group(updates), BatchTensors(features, labels, spec.loss)
            )
            self._session = tf.compat.v1.train.ChiefSessionCreator(
                spec.scaffold, config=ONE_THREAD, checkpoint_dir=estimator.model_dir
            ).create_session()
        self._sums.start(self._session)

    def totals(self, files: list[np.ndarray]) -> Totals:
        running = [self._sums.totals(self._session)]
        for rows in files:
            self._session.run(self._sums.update, {self._fed: self._records[rows]})
            running.append(self._sums.totals(self._session))
        return {n: np.diff([each[n] for each in running], axis=0) for n in running[0]}

    def values(self, totals: Totals) -> dict[str, Any]:
        return self._sums.values(self._session, totals)

    def unweighted(self, rows: np.ndarray) -> dict[str, Any]:
        return self.values({name: each[0] for name, each in self.totals([rows]).items()})


def estimates(
    scorer: Scorer, data: Path, export: str | None, seed: int, count: int
) -> Iterator[dict[str, Any]]:
    """The first is of the draw that the command makes with this seed."""
    opened = model_losses(export, [str(data)], AnalysisOptions(["y"])) if export else None
    with opened or contextlib.nullcontext() as losses:
        request = SampleOptions(SIZE, label="y", seed=seed, model=losses)
        parts, scheme = Survey.plan([str(data)], request, str(data.parent / "fit")).run([])
    rows = pa.Table.from_batches(map(read_arrow, parts))
    ids, strata = rows[ROW_ID].to_numpy(), scheme.assign(rows)
    for draw in range(count):
        drawn, weights = draws.draw(ids, strata, scheme, request.draw_seed + (draw << 32))
        listed = drawn_strata(scheme, strata[drawn], weights)
        divided = divide(listed)
        totals = scorer.totals([drawn[file] for files in divided for file in files])
        listed = [
            Stratum(each.rows, each.size, [SampleFile("", len(file)) for file in files])
            for each, files in zip(listed, divided, strict=True)
        ]
        yield estimate(listed, totals, scorer.values)


def untrained(
    case: Case, columns: Columns, folder: Path, seed: int
) -> tuple[tf.estimator.Estimator, tf.estimator.TrainSpec]:
    write_records(path := folder.with_suffix(".tfrecord"), columns)
    config = tf.estimator.RunConfig(str(folder), tf_random_seed=seed, session_config=ONE_THREAD)
    return case.estimator(config), tf.estimator.TrainSpec(case.training_input(path), STEPS)


def last_weeks_export(case: Case, columns: Columns, folder: Path) -> str:
    estimator, train = untrained(case, columns, folder, seed=1)
    estimator.train(train.input_fn, max_steps=STEPS)
    serving = tf.estimator.export.build_parsing_serving_input_receiver_fn(case.inputs)
    return os.fsdecode(estimator.export_saved_model(str(folder / "export"), serving))


def study(name: str, case: Case, folder: Path) -> Iterator[list[str]]:
    folder.mkdir()
    training, export = case.data(ROWS, DATA_SEED), None
    write_records(data := folder / "eval.tfrecord", case.data(ROWS, DATA_SEED + 1))
    if name in BY_MODEL:  # The model that stratifies has another seed, and other training rows.
        training, earlier = ({k: v[half::2].copy() for k, v in training.items()} for half in (0, 1))
        export = last_weeks_export(case, earlier, folder / "last-week")
    estimator, train = untrained(case, training, folder / "model", seed=0)
    real, ours = [], []
    pilots = 3 if case.canned and not export else 1  # Four classes take four times the trees.
    for seed in range(pilots):
        drawn = folder / f"sample-{seed}"
        options = ["--size", SIZE, "--label", "y", "--seed", seed]
        options += ["--model", export] if export else []
        support.estrata("sample", data, "-o", drawn, *options, timeout=1800)
        spec = tf.estimator.EvalSpec(estrata.Sample(drawn).input_fn(case.read), name=str(seed))
        real.append(estrata.train_and_evaluate(estimator, train, spec)[0])
    truth = estimator.evaluate(lambda: case.read([str(data)]))
    scorer = Scorer(case, estimator, data)
    for seed, wanted in enumerate(real):
        found = list(estimates(scorer, data, export, seed, DRAWS // pilots))
        for metric, value in found[0].items():
            np.testing.assert_allclose(value, wanted[metric], rtol=1e-4, atol=1e-6, err_msg=metric)
        ours += found
    random = np.random.default_rng(0)
    plain = [scorer.unweighted(random.choice(ROWS, SIZE, replace=False)) for _ in range(1000)]
    for metric in sorted(plain[0]):
        value, low, high = (
            np.array([each[metric + end] for each in ours], float) for end in ("", "/low", "/high")
        )
        full, rounding = truth[metric], 1e-6 * abs(truth[metric])
        spread = max(value.std(), rounding, 1e-12)
        gain = np.var([each[metric] for each in plain]) / spread**2
        yield [
            name,
            f"`{metric}`",
            f"{full:.4g}",
            f"{gain:.1f}" if value.std() > rounding else "exact",
            f"{(value.mean() - full) / spread:+.2f}" if value.std() > rounding else "",
            f"{np.mean((low - rounding <= full) & (full <= high + rounding)):.1%}",
            f"{np.mean(high - low) / 2 / spread:.1f}" if value.std() > rounding else "",
        ]


def main(folder: Path) -> None:
    rows = (
        row
        for number, (name, case) in enumerate((CASES | BY_MODEL).items())
        if ONLY in name
        for row in study(name, case, folder / str(number))
    )
    headings = ["Full", "Variance gain", "Bias / SD", "Coverage", "Margin / SD"]
    print_table(["Model", "Metric", *headings], rows)
