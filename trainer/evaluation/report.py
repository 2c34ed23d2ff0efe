"""`report.html`: one self-contained page about a finished run."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from estrata import storage
from estrata.coordination.ledger import Ledger
from trainer.data.manifest import Manifest
from trainer.evaluation import plots
from trainer.evaluation.estimates import Sample
from trainer.tasks.task import Outcomes
from trainer.wording import number


def render(template: str, **values: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("trainer", "evaluation"), autoescape=True
    )
    pages.filters |= {"number": number, "count": "{:,}".format}
    return pages.get_template(template).render(values).encode()


def training_losses(job_dir: str) -> dict[int, float]:
    import tensorflow as tf

    losses: dict[int, float] = {}
    for name in storage.list_folder(job_dir):
        if name.startswith("events.out.tfevents.") and storage.is_plain_file(
            os.path.join(job_dir, name)
        ):
            with contextlib.suppress(tf.errors.DataLossError):  # A killed chief's last record.
                for event in tf.compat.v1.train.summary_iterator(os.path.join(job_dir, name)):
                    losses.update(
                        (event.step, v.simple_value) for v in event.summary.value if v.tag == "loss"
                    )
    return dict(sorted(losses.items()))


def _make_up(manifest: Manifest, sample: Sample) -> list[tuple[str, int, int, int]]:
    groups: dict[str, list[int]] = {}
    for stratum in manifest.strata:
        groups.setdefault(stratum.group, []).append(stratum.number)
    members = {group: np.isin(sample.strata, numbers) for group, numbers in groups.items()}
    return [
        (group, len(groups[group]), round(sample.weights[rows].sum()), int(rows.sum()))
        for group, rows in members.items()
    ]


def _figures(
    job_dir: str, manifest: Manifest, result: Mapping[str, Any], sample: Sample, outcomes: Outcomes
) -> plots.Plots:
    weights = sample.weights
    figures = plots.Plots()
    ledger = Ledger(job_dir)
    evaluations = {step: ledger.evaluation(step) for step in ledger.evaluated_steps()}
    plots.learning_curves(
        figures,
        training_losses(job_dir),
        {step: metrics["loss"] for step, metrics in evaluations.items() if metrics},
        manifest.table.head.loss_title,
    )
    for name in manifest.table.head.plots:
        plots.OF_OUTCOMES[name](figures, outcomes, weights)
    metric, overall = next(iter(result["metrics"].items()))
    for column, groups in result["slices"].items():
        plots.slice_intervals(figures, column, metric, groups, overall["value"])
    hardness = {stratum.number: stratum.relative_loss for stratum in manifest.strata}
    if None not in hardness.values():
        plots.make_up(figures, np.array([hardness[stratum] for stratum in sample.strata]), weights)
    return figures


def render_report(
    job_dir: str, manifest: Manifest, result: Mapping[str, Any], sample: Sample, outcomes: Outcomes
) -> bytes:
    figures = _figures(job_dir, manifest, result, sample, outcomes)
    return render("report.html", result=result, plots=figures, make_up=_make_up(manifest, sample))
