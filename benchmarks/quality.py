"""Loss on every evaluation row with default settings, beside LightGBM's, over three seeds."""

import os
from pathlib import Path

import numpy as np

from benchmarks.common import HERE, measure, print_table, seconds
from benchmarks.environments import peer_python
from tests.draws import population
from tests.support import estrata, public_job
from tests.trainer.data.test_prepare import shard_records
from trainer.data.stored import derive_quantities, encode
from trainer.evaluation.metrics import headline


def one_seed(job: Path, seed: int) -> tuple[list[float], dict[str, float]]:
    job_dir = job.parent / f"run-{seed}"
    ours = seconds(lambda: estrata("run", job, "--job-dir", job_dir, "--set", f"seed={seed}"))
    manifest, rows, outcomes = population(job_dir)
    schema, statistics = manifest.table, manifest.statistics
    train = shard_records(job_dir)
    evaluation = encode(schema, statistics, rows).records
    x, eval_x = (
        np.column_stack([*derive_quantities(schema, r["numbers"].T).values(), r["codes"]])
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
        name: metric.value for name, metric in headline(outcomes, np.ones(rows.num_rows)).items()
    }
    return [losses.mean(), their_loss, ours, theirs], metrics


def main(folder: Path) -> None:
    names = [
        "flights",
        *["adult", "penguins", "taxis", "chicago", "soil"]
        * bool(os.environ.get("ESTRATA_TEST_DATA")),
    ]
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
