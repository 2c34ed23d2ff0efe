"""A warm start on a tenth more clicks, against training afresh on all of them."""

import os
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.common import print_table
from tests.support import estrata, result_of, run, shared, write_job
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.model.plan import make_plan

ROWS = int(os.environ.get("BENCH_CLICKS", "3000000"))


def trained(folder: Path, name: str, train: str, **model: str) -> list[Any]:
    files = {"train": str(folder / train), "eval": str(folder / "eval.parquet")}
    everything = {"sample_size": ROWS, "strata": "label"}
    job = write_job(folder / name, label="clicked", data=files, model=model, eval=everything)
    estrata("run", job, "--job-dir", job_dir := folder / name / "run", timeout=3600)
    plan = make_plan(load_job(str(job)), Prepared(str(job_dir)).require_manifest())
    auc = result_of(job_dir)["metrics"]["auc"]["value"]
    return [f"{auc:.4f}", f"{plan.steps:,}", f"{plan.batch_size:,}"]


def main(folder: Path) -> None:
    if not os.environ.get("ESTRATA_TEST_DATA"):
        print("ESTRATA_TEST_DATA does not name the folder of public data.")
        return
    sizes = ["--rows", ROWS * 11 // 10, "--users", ROWS // 10, "--items", ROWS // 30]
    run(sys.executable, shared("make_clicks.py"), folder, *sizes)
    pq.write_table(pq.read_table(folder / "train.parquet")[:ROWS], folder / "first.parquet")
    earlier = str(folder / "first/run")
    rows = [
        [f"The first {ROWS:,} rows", *trained(folder, "first", "first.parquet")],
        ["A tenth more, afresh", *trained(folder, "afresh", "train.parquet")],
        ["A tenth more, warm", *trained(folder, "warm", "train.parquet", warm_start=earlier)],
    ]
    print_table(["Run", "AUC", "Steps", "Batch"], rows)
