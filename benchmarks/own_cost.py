"""CPU time of a whole job with the sample, drawing included, and of stock with the full set.

python -m benchmarks.own_cost stock|estrata FOLDER BATCH_SIZE runs one job.
"""

import functools
import json
import resource
import sys
from collections.abc import Callable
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
BATCH_SIZES = (128, 1000)  # Of the evaluation.


def job(contender: str, folder: Path, batch: int) -> dict[str, Any]:
    read = functools.partial(CASE.read, batch=batch)
    config = tf.estimator.RunConfig(
        str(folder / f"{contender}-{batch}"),
        tf_random_seed=0,
        save_checkpoints_steps=STEPS // EVALUATIONS,
    )
    estimator = CASE.estimator(config)
    train = tf.estimator.TrainSpec(CASE.training_input(folder / "train.tfrecord"), STEPS)
    if contender == "stock":
        files = sorted(map(str, folder.glob("eval/*")))
        spec = tf.estimator.EvalSpec(lambda: read(files), steps=None, throttle_secs=0)
        found, _ = tf.estimator.train_and_evaluate(estimator, train, spec)
    else:
        sample = estrata.Sample(folder / "sample")
        spec = tf.estimator.EvalSpec(sample.input_fn(read), throttle_secs=0)
        found, _ = estrata.train_and_evaluate(estimator, train, spec)
    events = Path(estimator.eval_dir()).glob("events.*")
    steps = {e.step for path in events for e in tf.compat.v1.train.summary_iterator(str(path))}
    return {name: float(value) for name, value in found.items()} | {"evaluations": len(steps - {0})}


def cpu_seconds(start: Callable[[], Any]) -> tuple[float, Any]:
    """Those of the processes that this starts, and of their children; and what it returns."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    found = start()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, found


def run_job(contender: str, folder: Path, batch: int) -> float:
    command = [sys.executable, "-m", "benchmarks.own_cost", contender, folder, batch]
    seconds, found = cpu_seconds(lambda: measure(*command, timeout=3600))
    assert found["evaluations"] == EVALUATIONS, found
    return seconds


def main(folder: Path) -> None:
    write_records(folder / "train.tfrecord", CASE.data(ROWS_OF_EACH, 0))
    (folder / "eval").mkdir()
    for number in range(FILES):
        write_records(folder / f"eval/{number}.tfrecord", CASE.data(ROWS_OF_EACH, 1 + number))
    command = ["sample", folder / "eval", "-o", folder / "sample", "--label", "y"]
    drawing, _ = cpu_seconds(lambda: support.estrata(*command, timeout=1800))
    rows = []
    for batch in BATCH_SIZES:
        stock, ours = (run_job(contender, folder, batch) for contender in ("stock", "estrata"))
        seconds = [f"{each:.0f}" for each in (stock, drawing, ours)]
        rows.append([batch, *seconds, f"{(drawing + ours) / stock:.2f}"])
    headings = ["Stock, s", "Drawing, s", "Job with the sample, s", "Share of stock's"]
    print_table(["Evaluation batch", *headings], rows)


if __name__ == "__main__":
    print(json.dumps(job(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))))
