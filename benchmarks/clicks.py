"""A click log with many ids: AUC in each mode, speed beside a canned Estimator, and a larger log.

python -m benchmarks.clicks canned|serial|estrata FOLDER trains one, and prints its steady speed.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.parquet
import tensorflow as tf

import estrata
from benchmarks.common import REPEATS, WITH_ONEDNN, measure, print_table
from benchmarks.estimators import as_in_a_job, fresh_model_dir
from tests.support import ESTRATA, result_of, run, shared, write_job
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.model import tables

# Of 30 million rows and 5 million ids.
SCALE = float(os.environ.get("BENCH_CLICKS_SCALE", "1"))
MODES = {"one process": [], "ps": ["--workers", 1, "--ps", 2], "all-reduce": ["--workers", 1]}
_BATCH = 512
_STEPS = {"estrata": 2000, "canned": 400}


class Clocks(tf.estimator.SessionRunHook):
    """Prints rows for each second, and for each CPU second, over all but the first quarter."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float, float]] = []

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(tf.compat.v1.train.get_global_step())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._marks.append((int(run_values.results), time.perf_counter(), time.process_time()))

    def end(self, session: tf.compat.v1.Session) -> None:
        # The last run is left out, since a checkpoint follows it.
        steps, *seconds = np.subtract(self._marks[-2], self._marks[len(self._marks) // 4])
        print(json.dumps([steps * _BATCH / each for each in seconds]), flush=True)


def canned(folder: Path, threads: int = 0) -> None:
    """Hashed ids, FTRL and Adagrad, with every batch made beforehand."""
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    batches = pyarrow.parquet.ParquetFile(folder / "train.parquet").iter_batches(_BATCH)
    rows = pyarrow.Table.from_batches([next(batches) for _ in range(_STEPS["canned"])])
    columns, sizes = tf.feature_column, {"user": 1_000_000, "item": 300_000, "tags": 5000}
    wide = [columns.categorical_column_with_hash_bucket(*each) for each in sizes.items()]
    deep = [columns.embedding_column(column, 8) for column in wide]
    deep += [columns.numeric_column(name) for name in ("price", "hour")]

    def input_fn() -> tf.data.Dataset:
        tags = rows["tags"].combine_chunks()
        features = {name: rows[name].to_numpy() for name in ("user", "item", "price", "hour")}
        features["tags"] = tf.RaggedTensor.from_row_splits(
            tags.flatten().to_pylist(), np.asarray(tags.offsets, np.int64)
        )
        dataset = tf.data.Dataset.from_tensor_slices((features, rows["clicked"].to_numpy() * 1.0))
        dataset = dataset.batch(_BATCH).map(lambda x, y: (x | {"tags": x["tags"].to_sparse()}, y))
        # The shuffle's buffer fills before the first step.
        return dataset.shuffle(_STEPS["canned"])

    session = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-threads)
    tf.estimator.DNNLinearCombinedClassifier(
        linear_feature_columns=wide,
        dnn_feature_columns=deep,
        dnn_hidden_units=[128, 64],
        config=tf.estimator.RunConfig(save_summary_steps=None, session_config=session),
    ).train(input_fn, [Clocks()])


def built_in(folder: Path) -> None:
    steps = _STEPS["estrata"]
    settings = {"batch_size": _BATCH, "max_steps": steps, "checkpoint_steps": steps}
    job = load_job(str(folder / "job.yaml"), [f"train.{k}={v}" for k, v in settings.items()])
    estimator, train_spec, eval_spec = as_in_a_job(job, str(fresh_model_dir(folder)))
    estrata.train_and_evaluate(
        estimator, train_spec._replace(hooks=[Clocks()]), eval_spec._replace(exporters=())
    )


def write_log(folder: Path, *options: object) -> None:
    run(sys.executable, shared("make_clicks.py"), folder, *options, timeout=3600)
    files = {"train": "train.parquet", "eval": "eval.parquet"}
    write_job(folder, label="clicked", data=files, eval={"final": "full"})


def whole_job(folder: Path, name: str, options: list[Any]) -> dict[str, float]:
    """Memory is the resident size of all the job's processes together."""
    command = [*ESTRATA, "run", folder / "job.yaml", "--job-dir", folder / name, *options]
    began, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and time.perf_counter() - began < 7200:
            with contextlib.suppress(psutil.Error):
                processes = [job, *job.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in processes))
            time.sleep(0.5)
        with contextlib.suppress(psutil.Error):
            job.kill()
    auc = result_of(folder / name)["metrics"]["auc"]["value"]
    return {"AUC": auc, "seconds": time.perf_counter() - began, "peak GB": peak / 1e9}


def servers_shares(job_dir: Path) -> list[float]:
    """Each server writes a file of the checkpoint, with what it holds."""
    files = sorted(job_dir.glob(f"{Path(tf.train.latest_checkpoint(str(job_dir))).name}.data-*"))
    sizes = np.array([file.stat().st_size for file in files])
    return list(sizes / sizes.sum())


def speeds(contenders: dict[str, tuple[str, Path]]) -> dict[str, np.ndarray]:
    take = functools.partial(measure, sys.executable, "-m", "benchmarks.clicks")
    flags = {"estrata": WITH_ONEDNN}
    rounds = [
        [take(kind, folder, **flags.get(kind, {})) for kind, folder in contenders.values()]
        for _ in range(REPEATS)
    ]
    return dict(zip(contenders, np.median(rounds, 0), strict=True))


def main(folder: Path) -> None:
    usual, large = folder / "usual", folder / "large"
    write_log(usual)
    sizes = {"--rows": 30e6, "--users": 5.4e6, "--items": 1e6}
    write_log(large, *(f"{name}={round(size * SCALE)}" for name, size in sizes.items()))
    jobs = {
        name: whole_job(usual, name if options else "run", options)
        for name, options in MODES.items()
    }
    jobs["larger log, two ps"] = whole_job(large, "run", ["--ps", 2])
    print_table(
        ["Default settings", *jobs["ps"]],
        ([name, *(f"{value:.4g}" for value in job.values())] for name, job in jobs.items()),
    )
    found = speeds(
        {
            "estrata": ("estrata", usual),
            "estrata, larger log": ("estrata", large),
            "canned": ("canned", usual),
            "canned, one thread": ("serial", usual),
        }
    )
    print_table(
        [f"Batch {_BATCH}", "rows/s", "rows a CPU second", "estrata's ratio", "by CPU"],
        (
            [name, *(f"{x:,.0f}" for x in own), *(f"{x:.2f}" for x in found["estrata"] / own)]
            for name, own in found.items()
        ),
    )
    rows = Prepared(str(large / "run")).require_manifest().rows.train
    ids = dict(tf.train.list_variables(str(large / "run")))[tables.WEIGHTS][0]
    shares = " and ".join(f"{share:.1%}" for share in servers_shares(large / "run"))
    print(f"The larger log has {rows:,} rows and {ids:,} ids. Its servers hold {shares}.")


if __name__ == "__main__":
    serial = functools.partial(canned, threads=1)
    {"canned": canned, "serial": serial, "estrata": built_in}[sys.argv[1]](Path(sys.argv[2]))
