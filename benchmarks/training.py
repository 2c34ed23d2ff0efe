"""Training rows/s on the flights, beside the canned Estimator, Keras and PyTorch."""

import functools
import itertools
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import HERE, WITH_ONEDNN, interleaved, measure, print_table, seconds
from benchmarks.environments import peer_python, released
from benchmarks.estimators import fresh_model_dir
from examples.flights import write_demo
from tests.support import ESTRATA, estrata, run
from trainer.data.manifest import Prepared
from trainer.data.stored import EncodedRows, record_type
from trainer.job import load_job
from trainer.model.encoding import Columns, Encoder, as_arrays, as_tensors
from trainer.model.network import Network
from trainer.model.plan import make_plan


def set_up(folder: Path) -> list[int]:
    """Prepares the flights for every contender. Returns the widths of the network's layers."""
    job_file = write_demo(folder)
    job = load_job(str(job_file))
    estrata("prepare", job_file, "--job-dir", folder / "run")
    rows = pd.read_csv(folder / "flights.csv.zip", usecols=[*job.data.features, *job.data.label])
    rows.dropna().to_csv(folder / "flights.csv", index=False)

    prepared = Prepared(str(folder / "run"))
    manifest = prepared.require_manifest()
    plan = make_plan(job, manifest)
    encoder = Encoder(manifest.table, manifest.statistics)
    network = Network.create(encoder, plan, 1)
    *columns, labels = as_arrays(
        EncodedRows(np.fromfile(prepared.shard(0), record_type(manifest.table)))
    )
    inputs = encoder.inputs(Columns(*as_tensors(columns)))
    widths = [encoder.input_count * plan.embedding_size, *plan.hidden_units, 1]
    np.savez(
        folder / "encoded.npz",
        rows=inputs.rows.numpy().T.copy(),
        shares=inputs.coefficients.numpy().T.copy(),
        quantities=encoder.numeric_count,
        targets=manifest.table.head.targets(labels, manifest.statistics),
        widths=widths,
        gains=network.gains,
        averaging=network.averaging,
        id_rows=encoder.non_knot_rows,
    )
    return widths


def matrix_limit(widths: list[int]) -> float:
    """Rows/s if a step were only its three products a layer, at the speed of large matrices."""
    square = np.ones((2000, 2000), "f4")
    fastest = min(seconds(lambda: square @ square) for _ in range(5))
    multiplications_a_row = 3 * sum(m * n for m, n in itertools.pairwise(widths))
    return len(square) ** 3 / fastest / multiplications_a_row


def own_model(folder: Path, command: list[str]) -> float:
    """The rate that a whole job reports, with its evaluator at work beside it."""
    shutil.rmtree(job_dir := folder / "own", ignore_errors=True)
    settings = {
        "model.model_fn": f"{HERE.parent}/examples/own_model.py:model_fn",
        "model.params.width": 32,
        "model.params.weight": "false",  # 0.1.0 gives no such param.
        "train.max_steps": 40_000,
    }
    options = [f"--set={name}={value}" for name, value in settings.items()]
    run(*command, "run", folder / "flights.yaml", "--job-dir", job_dir, *options)
    return json.loads((job_dir / ".estrata/progress.json").read_text())["rows_per_second"]


def print_speeds(title: str, speeds: dict[str, float]) -> None:
    print_table(
        [title, "rows/s", "estrata's ratio"],
        (
            [name, f"{speed:,.0f}", f"{speeds['estrata'] / speed:.2f}"]
            for name, speed in speeds.items()
        ),
    )


def main(folder: Path) -> None:
    widths = set_up(folder)

    def estimator(kind: str, batch_size: int, steps: int, threads: int, **flags: str) -> float:
        command = [
            "-m",
            "benchmarks.estimators",
            kind,
            folder,
            fresh_model_dir(folder),
            batch_size,
            steps,
        ]
        return measure(sys.executable, *command, TF_NUM_INTRAOP_THREADS=str(threads), **flags)

    def peer(python: object, script: str, *sizes: int, **flags: str) -> float:
        return measure(python, HERE / "peers" / script, folder / "encoded.npz", *sizes, **flags)

    for batch_size, steps in ((256, 4000), (4096, 400)):
        runs = {
            "canned DNNRegressor": functools.partial(estimator, "canned", batch_size, steps // 8),
            "Keras": functools.partial(peer, sys.executable, "keras_mlp.py", batch_size, steps),
            "PyTorch": functools.partial(
                peer, peer_python("torch"), "torch_mlp.py", batch_size, steps
            ),
        }
        ours = functools.partial(estimator, "estrata", batch_size, 2 * steps, 0, **WITH_ONEDNN)
        contenders = {"estrata": ours}
        # Each peer gets whichever is faster: one thread or all, and then oneDNN or not.
        for name, each in runs.items():
            threads = max((1, len(os.sched_getaffinity(0))), key=each)
            ways = [functools.partial(each, threads, **dict.fromkeys(WITH_ONEDNN, n)) for n in "01"]
            contenders[name] = ways[0] if name == "PyTorch" else max(ways, key=lambda way: way())
        contenders["matrix-multiply limit"] = functools.partial(matrix_limit, widths)
        print_speeds(f"Batch {batch_size:,}, layers {widths}", interleaved(contenders))
    commands = {"estrata": ESTRATA, "0.1.0": released()}
    jobs = {name: functools.partial(own_model, folder, each) for name, each in commands.items()}
    print_speeds("A job with examples/own_model.py", interleaved(jobs))
