"""How many evaluation rows a 90% band covers, on public tables."""

import json
import os
from pathlib import Path

import estrata
from benchmarks.common import REPEATS, print_table
from tests.support import prepare, shared, write_job
from trainer.job import load_job
from trainer.model.estimator import build_training

TABLES = ("hotel_rates", "wages", "deliveries")


def one_seed(job_file: Path, seed: int) -> dict[str, float]:
    job_dir, overrides = job_file.parent / f"run-{seed}", [f"seed={seed}"]
    prepare(job_file, job_dir, overrides)
    experiment = build_training(load_job(str(job_file), overrides), str(job_dir))
    return dict(estrata.train_and_evaluate(*experiment)[0] or {})


def main(folder: Path) -> None:
    if not os.environ.get("ESTRATA_TEST_DATA"):
        print("ESTRATA_TEST_DATA does not name the folder of public data.")
        return
    index, rows = json.loads(shared("data/suite/index.json").read_text()), []
    for name in TABLES:
        files = {s: str(shared(f"data/suite/{name}-{s}.parquet")) for s in ("train", "eval")}
        label, model = index[name]["label"], {"quantiles": [0.05, 0.95]}
        everything = {"sample_size": 100_000}
        job = write_job(folder / name, label=label, data=files, model=model, eval=everything)
        seeds = [one_seed(job, seed) for seed in range(REPEATS)]
        formats = {"coverage": ".1%", "band_width": ",.1f", "rmse": ",.2f"}
        cells = ["; ".join(f"{s[m]:{form}}" for s in seeds) for m, form in formats.items()]
        rows.append([name, *cells])
    print_table(["Table", "Coverage, by seed", "Width", "RMSE"], rows)
