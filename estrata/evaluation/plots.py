"""The report's plots, as SVG images."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from estrata.evaluation.classification import (
    Binary,
    Classification,
    is_correct,
    is_positive,
    positive_probabilities,
    predicted_classes,
    true_classes,
)
from estrata.evaluation.intervals import Noise, new_data_interval
from estrata.evaluation.jackknife import ONE_BUCKET, segment_sum
from estrata.evaluation.metrics import METRICS, linearise_all
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#94a3b8"
_MORE_COLORS = (BLUE, "#16a34a", "#9333ea", "#0891b2")
_MAX_SLICES = 25
_MAX_CLASSES = 15
_MAX_COLUMNS = 12
_MAX_OUTPUTS = 6
_NAMES_WIDTH = 0.33
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A category such as "$5-$10" is text.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}


class Plot(NamedTuple):
    title: str
    source: str  # A data: URL.


class Plots(list[Plot]):
    @contextlib.contextmanager
    def add(
        self, title: str, x: str, y: str, left: float = 0.15, height: float = 3.1
    ) -> Iterator[Axes]:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            # The browser draws the text, in its own fonts.
            warnings.filterwarnings("ignore", "Glyph")
            figure = Figure((4.8, height))
            figure.subplots_adjust(left, 0.5 / height, 0.97, 1 - 0.1 / height)
            axes = figure.add_subplot(xlabel=shorten(x, 50), ylabel=shorten(y, 40))
            yield axes
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        encoded = base64.b64encode(image.getvalue()).decode()
        self.append(Plot(title, f"data:image/svg+xml;base64,{encoded}"))


def shorten(text: str, max_length: int = 18) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


class LearningCurves(NamedTuple):
    """Losses by step. `kept_step` is the step of `validation` whose weights the model has.

    `named` has further curves, such as one for each of an Estimator's evaluations.
    """

    training: Mapping[int, float]
    validation: Mapping[int, float]
    evaluation: Mapping[int, float]
    kept_step: int | None = None
    loss_title: str = "loss"
    named: Mapping[str, Mapping[int, float]] = {}


def learning_curves(plots: Plots, curves: LearningCurves) -> None:
    lines = [
        ("training", curves.training, "-" if len(curves.training) > 1 else ".", GREY),
        ("validation", curves.validation, ".-", ORANGE),
        ("evaluation sample", curves.evaluation, ".-", BLUE),
    ]
    for (name, curve), color in zip(curves.named.items(), _MORE_COLORS, strict=False):
        lines.append((shorten(name), curve, ".-", color))
    finite = [[loss for loss in line[1].values() if np.isfinite(loss)] for line in lines]
    if not (values := [loss for losses in finite for loss in losses]):
        return
    with plots.add("Learning curves", "step", curves.loss_title) as axes:
        for label, curve, style, color in lines:
            if curve:
                axes.plot(list(curve), list(curve.values()), style, color=color, label=label)
        if (step := curves.kept_step) is not None:
            label = f"weights kept, from step {step:,}"
            axes.plot(step, curves.validation[step], "*", color="black", markersize=10, label=label)
        if min(values) >= 0:
            # Large early losses may be cut off, but every curve's last point stays visible.
            last = max(losses[-1] for losses in finite if losses)
            top = min(max(values), max(3 * float(np.median(values)), 1.5 * last))
            axes.set_ylim(0, top * 1.05 or 1)
        axes.locator_params("x", nbins=5)
        axes.legend()


def _intervals(
    axes: Axes, estimates: Mapping[str, tuple[float, float, float]], line: float
) -> None:
    """Draws each (value, low, high) from the top down, and a vertical reference `line`."""
    axes.axvline(line, color=GREY, linestyle="--")
    for index, (value, low, high) in enumerate(estimates.values()):
        axes.hlines(index, low, high, color=BLUE)
        axes.plot(value, index, "o", color=BLUE, markersize=4)
    axes.set_yticks(range(len(estimates)), [shorten(name, 22) for name in estimates])
    axes.set_ylim(len(estimates) - 0.5, -0.5)
    # Let a very wide interval run off the edge, or it would squeeze the others to dots.
    values, lows, highs = np.array([*estimates.values(), (line, line, line)]).T
    reach = max(np.ptp(values) / 2, 3 * np.median((highs - lows)[:-1]))
    if reach > 0:
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, values.min() - reach), min(right, values.max() + reach))
    axes.locator_params("x", nbins=6)


def importance(plots: Plots, estimates: Mapping[str, Any]) -> None:
    leading = list(estimates["columns"].items())[:_MAX_COLUMNS]
    unit = f"rise in {estimates['metric']} when shuffled (95% interval)"
    with plots.add("Columns that matter most", unit, "", _NAMES_WIDTH) as axes:
        _intervals(axes, {name: (e["value"], e["low"], e["high"]) for name, e in leading}, 0)


def _weighted_quantiles(values: Floats, weights: Floats, levels: Any) -> Floats:
    order = np.argsort(values)
    return np.interp(levels, np.cumsum(weights[order]) / weights.sum(), values[order])


def calibration_points(predicted: Floats, observed: Floats, weights: Floats, units: Any) -> Floats:
    """Returns each decile's predicted mean, observed mean and its 95% interval, as [4, deciles]."""
    deciles = _weighted_quantiles(predicted, weights, np.arange(1, 10) / 10)
    bins, are_shares = np.searchsorted(deciles, predicted), np.isin(observed, (0, 1)).all()
    points = []
    for rows in (bins == each for each in np.unique(bins)):
        shares = weights[rows] / weights[rows].sum()
        mean, unit_ids = shares @ observed[rows], np.unique(units[rows], return_inverse=True)[1]
        noise = Noise.from_influences(segment_sum(unit_ids, shares * (observed[rows] - mean)))
        bounds = mean - noise.margin(-noise.skew), mean + noise.margin(noise.skew)
        if are_shares:
            bounds = new_data_interval(METRICS["accuracy"], mean, noise, 1 / (shares @ shares))
        points.append((shares @ predicted[rows], mean, *bounds))
    return np.array(points).T


def _calibration(plots: Plots, title: str, points: Floats, unit: str) -> None:
    x, y, low, high = points
    with plots.add(
        title, f"predicted {unit}, by decile", f"observed {unit} (95% interval)"
    ) as axes:
        axes.plot([x.min(), x.max()], [x.min(), x.max()], "--", color=GREY)
        axes.vlines(x, low, high, color=BLUE)
        axes.plot(x, y, "o-", color=BLUE, markersize=3, linewidth=1)
        axes.locator_params("x", nbins=6)


def _residuals(plots: Plots, outcomes: Outcomes, weights: Floats, units: Any) -> None:
    for index, label in enumerate(outcomes.task.score_names[:_MAX_OUTPUTS]):
        truth, predicted = outcomes.truth[:, index], outcomes.predicted[:, index]
        low, high = _weighted_quantiles(truth - predicted, weights, [0.002, 0.998])
        counts, edges = np.histogram(truth - predicted, 50, (low, high), weights=weights)
        title = f"Residuals of {label}"
        with plots.add(title, "observed minus predicted", "evaluation rows") as axes:
            axes.stairs(counts, edges, fill=True, color=BLUE)
            axes.axvline(0, color=GREY, linestyle="--")
        points = calibration_points(predicted, truth, weights, units)
        _calibration(plots, f"Calibration of {label}", points, "mean")


def _binary_curves(plots: Plots, outcomes: Outcomes, weights: Floats, units: Any) -> None:
    """Plots precision-recall, ROC and calibration. The first two mark the model's threshold."""
    rule, metrics = outcomes.task.decision_rule(), linearise_all(outcomes, weights)
    name, marked = shorten(rule["positive"], 60), f"threshold {rule['threshold']:.3g}"
    histogram = METRICS["auc"].totals(outcomes, weights, ONE_BUCKET)
    # The total weight of each at every threshold, from high to low.
    false_positives, true_positives = np.cumsum(histogram.weights[:, ::-1], 1)
    negatives, positives = false_positives[-1], true_positives[-1]
    if positives:
        recall, recalls = metrics["recall"].value, [0, *true_positives / positives]
        with plots.add(f"Precision and recall for {name}", "recall", "precision") as axes:
            precisions = true_positives / (false_positives + true_positives)
            axes.axhline(precisions[-1], color=GREY, linestyle="--", label="by chance")
            axes.step(recalls, [precisions[0], *precisions], color=BLUE)
            if metrics["precision"].support:
                axes.plot(recall, metrics["precision"].value, "o", color=ORANGE, label=marked)
            axes.set_ylim(0, 1.03)
            axes.legend()
    if positives and negatives:
        title = f"ROC curve for {name}"
        with plots.add(title, "false positive rate", "true positive rate") as axes:
            axes.plot([0, 1], [0, 1], "--", color=GREY)
            axes.plot([0, *false_positives / negatives], recalls, color=BLUE)
            axes.plot(metrics["false_positive_rate"].value, recall, "o", color=ORANGE, label=marked)
            axes.legend(loc="lower right")
    predicted, observed = positive_probabilities(outcomes), is_positive(outcomes).astype(float)
    points = calibration_points(predicted, observed, weights, units)
    _calibration(plots, f"Calibration for {name}", points, "share")


def _confusion(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    classes = outcomes.task.score_names
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(counts, (true_classes(outcomes), predicted_classes(outcomes)), weights)
    sizes = counts.sum(1)
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MAX_CLASSES])
    counts = counts[np.ix_(shown, shown)]
    shares = counts / np.maximum(sizes[shown, None], 1)
    names = [shorten(classes[c], 14) for c in shown]
    title = "Confusion matrix"
    if len(shown) < len(classes):
        title += f" of the {len(shown)} largest classes"
    with plots.add(title, "predicted", "true", left=0.25) as axes:
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        axes.invert_yaxis()
        middles = np.arange(len(shown)) + 0.5
        axes.set_yticks(middles, names)
        axes.set_xticks(middles, [shorten(name, max(45 // len(shown), 3)) for name in names])
        if len(shown) <= 8:
            for (y, x), count in np.ndenumerate(counts):
                colour = "white" if shares[y, x] > 0.5 else "black"
                axes.text(x + 0.5, y + 0.5, f"{count:,.0f}", ha="center", va="center", color=colour)


def task_plots(outcomes: Outcomes, weights: Floats, units: Any) -> Plots:
    """Draws the plots that suit the outcomes' task. Every row must have some weight."""
    plots = Plots()
    if not isinstance(outcomes.task, Classification):
        _residuals(plots, outcomes, weights, units)
        return plots
    if isinstance(outcomes.task, Binary):
        _binary_curves(plots, outcomes, weights, units)
    else:
        points = calibration_points(outcomes.predicted.max(1), is_correct(outcomes), weights, units)
        _calibration(plots, "Calibration", points, "accuracy")
    _confusion(plots, outcomes, weights)
    return plots


def slice_intervals(
    plots: Plots, title: str, metric: str, estimates: Mapping[str, Any], line: float
) -> None:
    """Plots a metric or its change by slice. Of many slices, it shows the most clearly worst."""
    ranges = {n: (e["value"], e["new_data_low"], e["new_data_high"]) for n, e in estimates.items()}
    if len(ranges) > _MAX_SLICES:
        kind = METRICS[metric.rpartition("/")[2]]

        def distance(name: str) -> float:
            """How far the whole interval is from the line, on the bad side."""
            above, below = ranges[name][1] - line, line - ranges[name][2]
            if kind.goal == "neither":
                return float(max(above, below))
            return float(above if kind.lower_is_better else below)

        worst = sorted(ranges, key=distance, reverse=True)
        title += f": the worst {_MAX_SLICES} of {len(ranges):,}"
        ranges = {name: ranges[name] for name in worst[:_MAX_SLICES]}
    if ranges:
        height = max(0.19 * len(ranges) + 0.6, 1.7)
        with plots.add(title, "with 95% intervals", "", _NAMES_WIDTH, height) as axes:
            _intervals(axes, ranges, line)


def sample_composition(plots: Plots, relative_losses: Floats, weights: Floats) -> None:
    bins, positions = np.searchsorted([1 / 16, 1 / 4, 1, 4, 16, 64], relative_losses), np.arange(7)
    set_shares = 100 * np.bincount(bins, weights, len(positions)) / weights.sum()
    sample_shares = 100 * np.bincount(bins, minlength=len(positions)) / len(bins)
    loss = "pilot model's loss, as a multiple of its mean"
    with plots.add("Composition of the sample", loss, "share of rows (%)") as axes:
        axes.bar(positions - 0.2, set_shares, 0.4, color=GREY, label="evaluation set")
        axes.bar(positions + 0.2, sample_shares, 0.4, color=ORANGE, label="sample")
        axes.set_xticks(positions[:-1] + 0.5, ["1/16", "1/4", "1", "4", "16", "64"])
        axes.legend()
