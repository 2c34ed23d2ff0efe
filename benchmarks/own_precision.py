"""`estrata sample` under unchanged Estimators: bias, coverage and variance over many draws.

A pipeline and an evaluation for every draw would take hours. So each record is scored once, the
draws are made in NumPy, and the first is checked against the real command and call.
"""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

import estrata
from benchmarks import own_metrics
from benchmarks.common import print_table
from benchmarks.own_models import BY_MODEL, CASES, Case, Columns, write_records
from estrata.data.arrow_files import read_arrow
from estrata.data.reserved import ROW_ID
from estrata.lifecycle.evaluator.weighting import estimate
from estrata.model_analysis.analysis import AnalysisOptions
from estrata.model_analysis.losses import model_losses
from estrata.sampling.layout import divide
from estrata.sampling.strata import SampleFile, Stratum, drawn_strata
from estrata.sampling.survey import SampleOptions, Survey
from tests import draws
from trainer.commands.sample import sample

ROWS, SIZE, STEPS = 160_000, 5000, 2000
DRAWS = 1000
ONLY = os.environ.get("BENCH_ONLY", "")  # A part of the names of the models to run.
DATA_SEED = int(os.environ.get("BENCH_DATA_SEED", "10"))
ONE_THREAD = tf.compat.v1.ConfigProto(
    inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1
)


def score(
    case: Case, estimator: tf.estimator.Estimator, data: Path, labels: np.ndarray
) -> own_metrics.Scores:
    output, metrics = {
        "DNNClassifier": ("logits", own_metrics.binary),
        "DNNRegressor": ("predictions", own_metrics.regression),
        None: ("logits", own_metrics.classes),
    }[case.canned]
    batches = estimator.predict(lambda: case.read([str(data)]), yield_single_examples=False)
    return metrics(labels, np.concatenate([batch[output] for batch in batches]).astype(float))


def estimates(scorer: own_metrics.Scores, data: Path, export: str | None) -> Iterator[dict]:
    """The first is of the draw that the command makes."""
    opened = model_losses(export, [str(data)], AnalysisOptions(["y"])) if export else None
    with opened or contextlib.nullcontext() as losses:
        request = SampleOptions(SIZE, label="y", model=losses)
        parts, scheme = Survey.plan([str(data)], request, str(data.parent / "fit")).run([])
    rows = pa.Table.from_batches(map(read_arrow, parts))
    ids, strata = rows[ROW_ID].to_numpy(), scheme.assign(rows)
    for draw in range(DRAWS):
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


def study(name: str, case: Case, folder: Path, checks: list[tuple]) -> Iterator[list[str]]:
    folder.mkdir()
    training, export = case.data(ROWS, DATA_SEED), None
    write_records(data := folder / "eval.tfrecord", columns := case.data(ROWS, DATA_SEED + 1))
    if name in BY_MODEL:  # The model that stratifies has another seed, and other training rows.
        training, earlier = ({k: v[half::2].copy() for k, v in training.items()} for half in (0, 1))
        export = last_weeks_export(case, earlier, folder / "last-week")
    estimator, train = untrained(case, training, folder / "model", seed=0)
    with contextlib.redirect_stdout(io.StringIO()):
        sample([str(data)], str(folder / "sample"), SIZE, label=["y"], model=export)
    spec = tf.estimator.EvalSpec(estrata.Sample(folder / "sample").input_fn(case.read))
    real, _ = estrata.train_and_evaluate(estimator, train, spec)
    truth = estimator.evaluate(lambda: case.read([str(data)]), name="full")
    scorer = score(case, estimator, data, columns["y"])
    ours = list(estimates(scorer, data, export))
    checks += [(f"{name}: {metric}", value, real[metric]) for metric, value in ours[0].items()]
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
            f"{np.mean(high - low) / 2 / spread:.2f}" if value.std() > rounding else "",
        ]


def main(folder: Path) -> None:
    checks: list[tuple] = []
    rows = (
        row
        for number, (name, case) in enumerate((BY_MODEL | CASES).items())
        if ONLY in name
        for row in study(name, case, folder / str(number), checks)
    )
    headings = ["Full", "Variance gain", "Bias / SD", "Coverage", "Margin / SD"]
    print_table(["Model", "Metric", *headings], rows)
    differing = [each for each in checks if not np.isclose(*each[1:], rtol=1e-4, atol=1e-6)]
    assert not differing, f"The simulation differs from the real evaluation: {differing}"
