"""Loss on every evaluation row with default settings, beside its peers', over several seeds."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import HERE, REPEATS, measure, print_table, seconds
from benchmarks.environments import peer_python, released
from estrata.columns.features import derive_numerics
from estrata.evaluation.metrics import linearise_all
from tests.draws import population
from tests.support import estrata, public_job, run, write_job
from tests.trainer.data.test_prepare import shard_records
from trainer.data.stored import encode


def one_seed(job: Path, seed: int) -> tuple[list[float], dict[str, float]]:
    job_dir = job.parent / f"run-{seed}"
    ours = seconds(lambda: estrata("run", job, "--job-dir", job_dir, "--set", f"seed={seed}"))
    manifest, rows, outcomes = population(job_dir)
    schema, statistics = manifest.table, manifest.statistics
    train = shard_records(job_dir)
    evaluation = encode(schema, statistics, rows).records
    x, eval_x = (
        np.column_stack([*derive_numerics(schema.features, r["numbers"].T).values(), r["codes"]])
        for r in (train, evaluation)
    )
    shared = {
        "quantities": len(statistics.quantities),
        "scale": statistics.label_scale,
        "is_classification": bool(schema.classes),
    }
    np.savez(
        job_dir / "peer.npz",
        x=x,
        y=train["labels"],
        eval_x=eval_x,
        eval_y=evaluation["labels"],
        **shared,
    )
    their_loss, theirs = measure(
        peer_python("lightgbm"), HERE / "peers/lightgbm_defaults.py", job_dir / "peer.npz"
    )
    losses = schema.head.score_losses(outcomes, statistics)
    metrics = {
        name: metric.value
        for name, metric in linearise_all(outcomes, np.ones(rows.num_rows)).items()
    }
    return [losses.mean(), their_loss, ours, theirs], metrics


def suite_seed(job: Path, loss: str, seed: int) -> list[float]:
    """The loss, that of the training rows' mean or shares, and the whole command's seconds."""
    job_dir = job.parent / f"run-{seed}"
    taken = seconds(lambda: estrata("run", job, "--job-dir", job_dir, f"--set=seed={seed}"))
    manifest, rows, outcomes = population(job_dir)
    constant = outcomes.task.scored(
        outcomes.truth, np.tile(manifest.statistics.label_mean, (rows.num_rows, 1))
    )
    ours, baseline = (linearise_all(o, np.ones(rows.num_rows))[loss] for o in (outcomes, constant))
    return [ours.value, baseline.value, taken]


def suite(folder: Path, data: Path) -> None:
    """`index.json` has each table's label, and the losses of LightGBM's and CatBoost's defaults."""
    rows: list[list[Any]] = []
    ratios = []
    for name, table in json.loads((data / "index.json").read_text()).items():
        files = {role: str(data / f"{name}-{role}.parquet") for role in ("train", "eval")}
        job = write_job(folder / name, label=table["label"], data=files, task=table["task"])
        seeds = [suite_seed(job, table["loss"], seed) for seed in range(REPEATS)]
        losses, constants, taken = np.transpose(seeds)
        before = seconds(
            functools.partial(run, *released(), "run", job, "--job-dir", job.parent / "0.1.0")
        )
        loss, peers = losses.mean(), [table["catboost"], table["lightgbm"]]
        if table["catboost"]:
            ratios.append(loss / table["catboost"])
        rows.append(
            [
                name,
                *(f"{value:.5g}" if value else "" for value in (loss, *peers)),
                f"{ratios[-1]:.3f}" if table["catboost"] else "",
                f"{loss / min(filter(None, peers)):.3f}",
                f"{max(losses / constants):.3f}",
                f"{np.median(taken):.1f}",
                f"{np.median(taken) / before:.1f}",
            ]
        )
    headings = ["Table", "Loss", "CatBoost", "LightGBM", "Over CatBoost"]
    headings += ["Over the better peer", "Worst seed over a constant", "Seconds", "Over 0.1.0"]
    print_table(headings, rows)
    print(
        f"Seeds: {REPEATS}. Lower than CatBoost on {np.less(ratios, 1).sum()} of {len(ratios)} "
        f"tables; the geometric mean of the ratios is {np.exp(np.log(ratios).mean()):.3f}.\n"
    )


def main(folder: Path) -> None:
    if data := os.environ.get("ESTRATA_TEST_DATA"):
        suite(folder / "suite", Path(data, "data/suite").resolve())
    names = ["flights", "adult", "penguins", "taxis", "chicago", "soil"] if data else ["flights"]
    rows = []
    for name in names:
        figures, metrics = zip(
            *(one_seed(public_job(name, folder / name), seed) for seed in range(3)), strict=True
        )
        loss, their_loss, ours, theirs = np.mean(figures, 0)
        shown = ", ".join(
            f"{metric} {value:.4g}"
            for metric, value in metrics[0].items()
            if metric in ("rmse", "auc", "accuracy")
        )
        rows.append(
            [
                name,
                shown,
                f"{loss:.4f}",
                f"{their_loss:.4f}",
                f"{loss / their_loss:.3f}",
                f"{ours:.1f}",
                f"{theirs:.1f}",
            ]
        )
    print_table(
        ["Data", "Seed 0", "Loss", "LightGBM", "Ratio", "Whole run, s", "LightGBM fit, s"], rows
    )
