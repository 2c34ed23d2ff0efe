"""One self-contained HTML page about an evaluation."""

import math
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from estrata.evaluation import plots
from estrata.evaluation.drift import one_per_column
from estrata.evaluation.estimates import SampleDesign
from estrata.evaluation.evaluate import Evaluation
from estrata.formatting import number
from estrata.sampling.strata import Stratum

_UNBOUNDED = 1e299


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
    pages.filters |= {"number": number, "count": "{:,}".format}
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


def _draw_plots(
    evaluation: Evaluation, curves: plots.LearningCurves | None, strata: Sequence[Stratum]
) -> plots.Plots:
    drawn, result, design = plots.Plots(), evaluation.result, evaluation.design
    if curves and (curves.training or curves.validation or curves.evaluation):
        plots.learning_curves(drawn, curves)
    if "importance" in result:
        plots.importance(drawn, result["importance"])
    # Scaled so that a plot's counts are still rows, whatever the unit of the row weights.
    weights = design.full_weights * (design.weights.sum() / design.full_weights.sum())
    counted = weights > 0
    for outcomes in evaluation.outcomes:
        prefix = evaluation.config.prefix(outcomes.task)
        task_plots = plots.task_plots(outcomes.take(counted), weights[counted])
        drawn += [plot._replace(title=prefix + plot.title) for plot in task_plots]
        metric = next(name for name in result["metrics"] if name.startswith(prefix))
        overall = result["metrics"][metric]["value"]
        for column, slices in result["slices"].items():
            plots.slice_intervals(drawn, column, metric, slices, overall)
    by_stratum = {stratum.number: stratum.relative_loss for stratum in strata}
    if strata and None not in by_stratum.values():
        losses = np.array([by_stratum[stratum] for stratum in design.strata])
        plots.sample_composition(drawn, losses, design.weights)
    return drawn


def render_report(
    evaluation: Evaluation,
    curves: plots.LearningCurves | None = None,
    strata: Sequence[Stratum] = (),
) -> bytes:
    """Renders the report of an evaluation, as UTF-8 HTML that needs no other file.

    Args:
        evaluation: What `evaluate` returned. The page also shows `global_step`, `export_dir`,
            `split.description`, `rows.train` and `rows.unlabelled`, if you add them to its result.
        curves: The losses during training.
        strata: The strata that the sample was drawn from.

    Example:
        pathlib.Path("report.html").write_bytes(render_report(evaluate(model, rows, config)))
    """
    drifts = evaluation.drifts
    return render(
        __package__,
        "report.html",
        result=evaluation.result,
        plots=_draw_plots(evaluation, curves, strata),
        sample_groups=_sample_groups(strata, evaluation.design),
        drifts=None if drifts is None else one_per_column(drifts),
    )
