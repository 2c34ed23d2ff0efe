"""One epoch of the whole job on 9.6 and on 96 million taxi-like rows: time, memory and CPU."""

import contextlib
import itertools
import json
import multiprocessing
import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import print_table, seconds
from benchmarks.environments import released
from estrata.data import runner
from estrata.data.arrow_files import read_parquet, write_parquet
from estrata.data.reserved import STRATUM
from estrata.sampling.loss_strata import LEFT_OUT
from estrata.sampling.transform import StratifiedSample
from tests.draws import stored_design
from tests.support import ESTRATA, result_of, run, write_job
from trainer.data.manifest import Prepared
from trainer.data.sampler import Sampler

FILE_ROWS, FILES = 9_600_000, 10
_DISK_BYTES = 35e9
_STOCK_ROWS = 500_000


def trips(rows: int, seed: list[int]) -> pa.Table:
    random = np.random.default_rng(seed)
    start = 1_672_531_200 + random.integers(0, 365 * 86_400, rows)
    origin, target = (np.minimum(random.zipf(1.3, rows), 260) for _ in range(2))
    distance = (random.lognormal(0.6, 0.8, rows) + np.abs(origin - target) / 50).round(2)
    rush = np.isin(start % 86_400 // 3600, (8, 9, 17, 18))
    fare = (
        3
        + distance * (2.5 + 0.6 * rush)
        + 20 * (target == 5)
        + random.standard_t(4, rows) * np.sqrt(distance)
    )
    zones = pa.array([f"z{i}" for i in range(261)])
    payments = pa.array(["card", "cash", "app"])
    return pa.table(
        {
            "pickup": pa.array(start, pa.timestamp("s")),
            "passengers": random.integers(1, 7, rows),
            "distance": distance,
            "origin": zones.take(origin),
            "target": zones.take(target),
            "payment": payments.take(random.integers(0, 3, rows)),
            "fare": fare.round(2),
        }
    )


def write_file(path: Path, number: int) -> None:
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    with pyarrow.csv.CSVWriter(path, trips(1, [0]).schema, write_options=options) as writer:
        for piece in range(8):
            writer.write_table(trips(FILE_ROWS // 8, [number, piece]))


def _role(process: psutil.Process) -> str | None:
    return json.loads(process.environ().get("TF_CONFIG", "{}")).get("task", {}).get("type")


def sampling_cpu(job_dir: Path) -> tuple[float, float]:
    """The pilot's and the drawing's CPU seconds, by doing their work again.

    In the job they share a process and its threads with the rest of preparation.
    """
    prepared = Prepared(str(job_dir))
    manifest = prepared.require_manifest()
    design = stored_design(manifest)
    files = [prepared.eval_file(index) for index in range(manifest.eval_files)]
    tables = filter(len, map(read_parquet, files))
    to_fit = pa.concat_tables(itertools.islice(tables, 8))
    began = time.process_time()
    sampler = Sampler(design, prepared, str(job_dir), 0, manifest.rows.eval, 1)
    pilot = sampler.fit_pilot(manifest.table, manifest.statistics, to_fit)
    assert pilot
    scoring, drawing = time.process_time() - began, 0.0
    parts = [str(job_dir / f"part/{index}.parquet") for index in range(len(files))]
    for path, part in zip(files, parts, strict=True):
        rows = read_parquet(path).combine_chunks()
        began = time.process_time()
        if rows.num_rows:
            design.assign(rows, manifest.statistics, pilot.relative_loss)
        scored = time.process_time()
        write_parquet(part, rows.filter(rows[STRATUM].to_numpy() != LEFT_OUT))
        scoring, drawing = scoring + scored - began, drawing + time.process_time() - scored
    began = time.process_time()

    def build(pipeline: Any) -> None:
        _ = (
            pipeline
            | runner.for_each(parts, lambda part: read_parquet(part).to_batches())
            | StratifiedSample.from_strata(design, 0)
        )

    runner.run(build, [], str(job_dir / "part"), len(parts))
    return scoring, drawing + time.process_time() - began


def watched_run(job: Path, job_dir: Path) -> dict[str, float]:
    """Memory is the resident size of all the job's processes together, shared pages and all."""
    began = time.perf_counter()
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    peak, latest, trained = 0.0, {}, {}
    with subprocess.Popen(
        [*ESTRATA, "run", job, "--job-dir", job_dir], stdout=subprocess.DEVNULL
    ) as launcher:
        while launcher.poll() is None and time.perf_counter() - began < 7200:
            has_ended = (job_dir / ".estrata/ending.json").exists()
            with contextlib.suppress(psutil.Error):
                processes = [root := psutil.Process(launcher.pid), *root.children()]
                peak = max(peak, sum(process.memory_info().rss for process in processes))
                latest |= {_role(each): sum(each.cpu_times()[:2]) for each in processes[1:]}
            if not has_ended:
                trained = dict(latest)
            time.sleep(0.05 if has_ended else 0.2)
        launcher.kill()
    ended = time.perf_counter()
    preparation = (job_dir / "prepared/manifest.json").stat().st_mtime - (
        job_dir / "settings.yaml"
    ).stat().st_mtime
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    # A process of its own, so that the pilot pays for its imports each time.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        pilot, drawing = fresh.submit(sampling_cpu, job_dir).result()
    evaluation = {
        "of which the pilot": pilot,
        "the drawing": drawing,
        "the evaluator, until training ends": trained["evaluator"],
        "both roles, from then on": sum(latest[r] - trained[r] for r in ("chief", "evaluator")),
    }
    result = result_of(job_dir)
    return {
        "seconds": ended - began,
        "of which preparing": preparation,
        "peak GB": peak / 1e9,
        "CPU seconds": cpu,
        **evaluation,
        "all evaluation, %": 100 * sum(evaluation.values()) / cpu,
        "million rows in the final figures": result["rows"]["final"] / 1e6,
        "RMSE": result["metrics"]["rmse"]["value"],
    }


def stock_cpu_per_row(path: Path, folder: Path) -> float:
    """Evaluation by a canned Estimator with the same hidden layers, reading the CSV."""
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    columns = tf.feature_column
    features = [columns.numeric_column(name) for name in ("passengers", "distance")]
    features += [
        columns.embedding_column(columns.categorical_column_with_hash_bucket(name, 1000), 8)
        for name in ("origin", "target", "payment")
    ]
    estimator = tf.estimator.DNNRegressor([128, 64], features, str(folder))
    costs = []
    for rows in (4096, _STOCK_ROWS):
        began = time.process_time()
        estimator.evaluate(
            lambda: tf.data.experimental.make_csv_dataset(
                str(path), 4096, label_name="fare", shuffle=False
            ),
            rows // 4096,
        )
        costs.append(time.process_time() - began)
    return (costs[1] - costs[0]) / (_STOCK_ROWS // 4096 - 1) / 4096


def main(folder: Path) -> None:
    if (free := shutil.disk_usage(folder).free) < _DISK_BYTES:
        sys.exit(
            f"This needs {_DISK_BYTES / 1e9:.0f} GB free in {folder.parent}, which has "
            f"{free / 1e9:.0f}."
        )
    for number in range(FILES):
        write_file(folder / f"trips-{number}.csv", number)
    runs = []
    for pattern in ("trips-0.csv", "trips-*.csv"):
        runs.append(
            watched_run(
                write_job(folder, data={"train": pattern, "split": "random"}, train={"epochs": 1}),
                folder / "run",
            )
        )
        shutil.rmtree(folder / "run")
    small, large = runs
    job = write_job(folder, data={"train": "trips-*.csv"}, train={"epochs": 1})
    before = seconds(
        lambda: run(*released(), "run", job, "--job-dir", folder / "run", timeout=7200)
    )
    print_table(
        ["One epoch", "9.6 million rows", "96 million rows", "ratio"],
        (
            [name, f"{small[name]:,.2f}", f"{large[name]:,.2f}", f"{large[name] / small[name]:.2f}"]
            for name in small
        ),
    )
    print(f"0.1.0 takes {before:.0f} s, of which that is {large['seconds'] / before:.2f}.")
    stock = stock_cpu_per_row(folder / "trips-0.csv", folder / "stock") * FILE_ROWS * FILES / 5
    print(
        f"One stock evaluation of the large job's 20% would take {stock:,.0f} CPU seconds, "
        f"{stock / large['CPU seconds']:.0%} of the job's, projected from {_STOCK_ROWS:,} rows."
    )
