"""CPU time of a whole job with the sample, drawing included, and of stock with the full set.

python -m benchmarks.own_cost stock|estrata FOLDER runs one job.
"""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

import estrata
from benchmarks.common import measure, print_table
from benchmarks.own_models import CASES, write_records
from tests import support

CASE = CASES["DNNClassifier, 1% class"]
FILES, ROWS_OF_EACH = 10, 500_000
STEPS, EVALUATIONS = 2000, 10


def job(contender: str, folder: Path) -> dict[str, Any]:
    config = tf.estimator.RunConfig(
        str(folder / contender), tf_random_seed=0, save_checkpoints_steps=STEPS // EVALUATIONS
    )
    estimator = CASE.estimator(config)
    train = tf.estimator.TrainSpec(CASE.training_input(folder / "train.tfrecord"), STEPS)
    if contender == "stock":
        files = sorted(map(str, folder.glob("eval/*")))
        spec = tf.estimator.EvalSpec(lambda: CASE.read(files), steps=None, throttle_secs=0)
        found, _ = tf.estimator.train_and_evaluate(estimator, train, spec)
    else:
        sample = estrata.Sample(folder / "sample")
        spec = tf.estimator.EvalSpec(sample.input_fn(CASE.read), throttle_secs=0)
        found, _ = estrata.train_and_evaluate(estimator, train, spec)
    events = Path(estimator.eval_dir()).glob("events.*")
    steps = {e.step for path in events for e in tf.compat.v1.train.summary_iterator(str(path))}
    return {name: float(value) for name, value in found.items()} | {"evaluations": len(steps - {0})}


def _children_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def main(folder: Path) -> None:
    write_records(folder / "train.tfrecord", CASE.data(ROWS_OF_EACH, 0))
    (folder / "eval").mkdir()
    for number in range(FILES):
        write_records(folder / f"eval/{number}.tfrecord", CASE.data(ROWS_OF_EACH, 1 + number))
    began = _children_seconds()
    support.estrata(
        "sample", folder / "eval", "-o", folder / "sample", "--label", "y", timeout=1800
    )
    drawing = _children_seconds() - began
    rows, totals = [], {}
    for contender, before in {"estrata": drawing, "stock": 0}.items():
        began = _children_seconds()
        found = measure(
            sys.executable, "-m", "benchmarks.own_cost", contender, folder, timeout=3600
        )
        totals[contender] = before + _children_seconds() - began
        shown = [
            f"{found[name]:.4f}"
            + (f" ± {found[f'{name}/high'] - found[name]:.4f}" if before else "")
            for name in ("average_loss", "auc")
        ]
        seconds = [f"{before:.0f}", f"{totals[contender] - before:.0f}", f"{totals[contender]:.0f}"]
        rows.append([contender, found["evaluations"], *seconds, *shown])
    print_table(
        ["Job", "Evaluations", "Drawing, s", "The job, s", "In all, s", "Loss", "AUC"], rows
    )
    print(
        f"With the sample, the job takes {totals['estrata'] / totals['stock']:.2f} of the CPU time."
    )


if __name__ == "__main__":
    print(json.dumps(job(sys.argv[1], Path(sys.argv[2]))))
