"""One self-contained HTML page about an evaluation."""

import math
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from estrata.evaluation import comparison, plots
from estrata.evaluation.classification import Classification
from estrata.evaluation.drift import one_per_column
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.evaluate import Evaluation
from estrata.evaluation.task import Outcomes, Task
from estrata.formatting import number
from estrata.sampling.strata import Stratum

_UNBOUNDED = 1e299
_MAX_TABLE_ROWS = 500


def _rounded(value: float, low: float, high: float) -> str:
    """Formats a value with only the digits that an interval of this width supports."""
    width = high - low
    if not (width > 1e-6 and max(width, abs(value)) < 1e12):
        return number(value)
    decimals = max(1 - math.floor(math.log10(width)), 0)
    return f"{round(value, decimals) + 0.0:,.{decimals}f}"


def _between(low: float, high: float) -> str:
    if high >= _UNBOUNDED:
        return "too few rows to say"
    return f"{_rounded(low, low, high)} to {_rounded(high, low, high)}"


def render(package: str, template: str, **values: Any) -> bytes:
    """Fills in a package's Jinja template, which may extend this package's `page.html`."""
    loaders = [jinja2.PackageLoader(name, "") for name in (package, __package__)]
    pages = jinja2.Environment(loader=jinja2.ChoiceLoader(loaders), autoescape=True)
    pages.filters |= {"number": number, "count": "{:,}".format, "percent": "{:.1%}".format}
    pages.globals |= {"rounded": _rounded, "between": _between}
    return pages.get_template(template).render(values).encode()


def _sample_groups(
    strata: Sequence[Stratum], design: SampleDesign
) -> list[tuple[str, int, int, int]]:
    """Groups strata by name. Returns each name with its counts of strata, rows and drawn rows."""
    groups: dict[str, list[int]] = {}
    for stratum in strata:
        groups.setdefault(stratum.name, []).append(stratum.number)
    members = {group: np.isin(design.strata, numbers) for group, numbers in groups.items()}
    return [
        (group, len(groups[group]), round(design.weights[rows].sum()), int(rows.sum()))
        for group, rows in members.items()
    ]


def _metric_names(evaluation: Evaluation, task: Task) -> list[str]:
    label = evaluation.config.prefix(task).removesuffix("/")
    return [name for name in evaluation.result["metrics"] if name.rpartition("/")[0] == label]


def _task_section(evaluation: Evaluation, outcomes: Outcomes) -> dict[str, Any]:
    design, task = evaluation.design, outcomes.task
    prefix, drawn = evaluation.config.prefix(task), plots.Plots()
    # Scaled so that a plot's counts are still rows, whatever the unit of the row weights.
    weights = design.full_weights * (design.weights.sum() / design.full_weights.sum())
    units = np.arange(len(weights)) if design.units is None else design.units
    if (counted := (weights > 0) & outcomes.is_labelled).any():
        drawn = plots.task_plots(outcomes.take(counted), weights[counted], units[counted])
    if isinstance(task, Classification):  # A regression's plots name their label already.
        drawn[:] = [plot._replace(title=prefix + plot.title) for plot in drawn]
    return {
        "title": str(task),
        "prefix": prefix,
        "rule": task.decision_rule(),
        "baseline": task.baseline_name,
        "metrics": _metric_names(evaluation, task),
        "plots": drawn,
    }


def _slice_section(evaluation: Evaluation, column: str) -> dict[str, Any]:
    """Plots each task's main metric, calibration and change in loss. Picks the table's slices."""
    result, config, drawn = evaluation.result, evaluation.config, plots.Plots()
    slices = result["slices"][column]

    def plot(title: str, key: str, name: str, line: float) -> None:
        judged = {value: each for value, each in slices.items() if not each["too_small"]}
        estimates = {v: each[key][name] for v, each in judged.items() if name in each.get(key, ())}
        plots.slice_intervals(drawn, f"{title} by {column}", name, estimates, line)

    for task in config.tasks:
        names, prefix = _metric_names(evaluation, task), config.prefix(task)
        # Unlike average precision, AUC does not follow a slice's share of positives.
        for name in [prefix + "auc"] if prefix + "auc" in names else names[:1]:
            plot(name, "metrics", name, result["metrics"][name]["value"])
        plot(prefix + "calibration", "metrics", prefix + "calibration", 1)
        plot(f"Change in {prefix}{task.loss_metric}", "changes", prefix + task.loss_metric, 0)
    largest = set(sorted(slices, key=lambda value: -slices[value]["rows"])[:_MAX_TABLE_ROWS])
    return {"plots": drawn, "shown": {v: each for v, each in slices.items() if v in largest}}


def _sample_plots(strata: Sequence[Stratum], design: SampleDesign) -> plots.Plots:
    drawn, by_stratum = plots.Plots(), {each.number: each.relative_loss for each in strata}
    if strata and None not in by_stratum.values():
        losses = np.array([by_stratum[stratum] for stratum in design.strata])
        plots.sample_composition(drawn, losses, design.weights)
    return drawn


def render_report(
    evaluation: Evaluation,
    curves: plots.LearningCurves | None = None,
    strata: Sequence[Stratum] = (),
    generator: str | None = None,
) -> bytes:
    """Renders the report of an evaluation, as UTF-8 HTML that needs no other file.

    Args:
        evaluation: What `evaluate` returned. The page also shows `global_step`, `export_dir`,
            `split.description`, `rows.train` and `rows.unlabelled`, if you add them to its result.
        curves: The losses during training.
        strata: The strata that the sample was drawn from.
        generator: The command that writes the page, by which it knows its own files.

    Example:
        pathlib.Path("report.html").write_bytes(render_report(evaluate(model, rows, config)))
    """
    result, drifts = evaluation.result, evaluation.drifts
    curve_plots, importance_plots = plots.Plots(), plots.Plots()
    if curves:
        plots.learning_curves(curve_plots, curves)
    if "importance" in result:
        plots.importance(importance_plots, result["importance"])
    changes = {name: comparison.Change(**each) for name, each in result.get("changes", {}).items()}
    return render(
        __package__,
        "report.html",
        generator=generator,
        result=result,
        tasks=[_task_section(evaluation, outcomes) for outcomes in evaluation.outcomes],
        slices={column: _slice_section(evaluation, column) for column in result["slices"]},
        changes=changes,
        changed_slices=comparison.changed_slices(result) if changes else [],
        verdict=comparison.verdict,
        max_rows=_MAX_TABLE_ROWS,
        curve_plots=curve_plots,
        importance_plots=importance_plots,
        sample_plots=_sample_plots(strata, evaluation.design),
        sample_groups=_sample_groups(strata, evaluation.design),
        drifts=None if drifts is None else one_per_column(drifts),
    )
