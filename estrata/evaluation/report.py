"""`report.html`: one self-contained page about a finished run."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from estrata.evaluation import plots
from estrata.evaluation.curves import VALIDATION_LOSS, kept_step, read_curves
from estrata.evaluation.drift import Change, one_for_each_column
from estrata.evaluation.estimates import Sample
from estrata.formatting import number
from estrata.lifecycle.coordination.ledger import Ledger
from trainer.data.manifest import Manifest
from trainer.tasks.task import Outcomes

_UNBOUNDED = 1e299


def _rounded(value: float, low: float, high: float) -> str:
    """To the digits that an interval of this width leaves meaningful."""
    width = high - low
    if not (width > 1e-6 and max(width, abs(value)) < 1e12):
        return number(value)
    places = max(1 - math.floor(math.log10(width)), 0)
    return f"{round(value, places) + 0.0:,.{places}f}"


def _between(low: float, high: float) -> str:
    if high >= _UNBOUNDED:
        return "too few rows to say"
    return f"{_rounded(low, low, high)} to {_rounded(high, low, high)}"


def render(template: str, **values: Any) -> bytes:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("estrata", "evaluation"), autoescape=True
    )
    pages.filters |= {"number": number, "count": "{:,}".format}
    pages.globals |= {"rounded": _rounded, "between": _between}
    return pages.get_template(template).render(values).encode()


def _make_up(manifest: Manifest, sample: Sample) -> list[tuple[str, int, int, int]]:
    groups: dict[str, list[int]] = {}
    for stratum in manifest.strata:
        groups.setdefault(stratum.name, []).append(stratum.number)
    members = {group: np.isin(sample.strata, numbers) for group, numbers in groups.items()}
    return [
        (group, len(groups[group]), round(sample.weights[rows].sum()), int(rows.sum()))
        for group, rows in members.items()
    ]


def _figures(
    job_dir: str, manifest: Manifest, result: Mapping[str, Any], sample: Sample, outcomes: Outcomes
) -> plots.Plots:
    figures, head = plots.Plots(), manifest.table.head
    ledger, curves = Ledger(job_dir), read_curves(job_dir)
    evaluations = {step: ledger.evaluation(step) for step in ledger.evaluated_steps()}
    plots.learning_curves(
        figures,
        curves["loss"],
        curves[VALIDATION_LOSS],
        {step: metrics["loss"] for step, metrics in evaluations.items() if metrics},
        kept_step(curves, result["global_step"]),
        head.curve_title,
    )
    plots.importance(figures, result["importance"])
    # Scaled so that a plot's counts are still rows, whatever the unit of data.weight.
    weights = sample.full_weights * (sample.weights.sum() / sample.full_weights.sum())
    counted = weights > 0
    task = outcomes.task
    if result.get("threshold") is not None:
        task = dataclasses.replace(task, threshold=result["threshold"])
    for name in head.plots:
        shown = outcomes.take(counted)._replace(task=task)
        plots.OF_OUTCOMES[name](figures, shown, weights[counted])
    metric, overall = next(iter(result["metrics"].items()))
    for column, groups in result["slices"].items():
        plots.slice_intervals(figures, column, metric, groups, overall["value"])
    hardness = {stratum.number: stratum.relative_loss for stratum in manifest.strata}
    if None not in hardness.values():
        plots.make_up(figures, np.array([hardness[s] for s in sample.strata]), sample.weights)
    return figures


def render_report(
    job_dir: str,
    manifest: Manifest,
    result: Mapping[str, Any],
    sample: Sample,
    outcomes: Outcomes,
    changes: Sequence[Change],
) -> bytes:
    return render(
        "report.html",
        result=result,
        plots=_figures(job_dir, manifest, result, sample, outcomes),
        make_up=_make_up(manifest, sample),
        changes=one_for_each_column(changes),
    )
