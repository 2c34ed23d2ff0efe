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
from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.evaluation.metrics import METRICS, linearise_all
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#94a3b8"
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
    """Losses by step. `kept_step` is the step of `validation` whose weights the model has."""

    training: Mapping[int, float]
    validation: Mapping[int, float]
    evaluation: Mapping[int, float]
    kept_step: int | None = None
    loss_title: str = "loss"


def learning_curves(plots: Plots, curves: LearningCurves) -> None:
    training, validation, evaluation, kept_step, loss = curves
    with plots.add("Learning curves", "step", loss) as axes:

        def draw(curve: Mapping[int, float], style: str, color: str, label: str) -> None:
            axes.plot(list(curve), list(curve.values()), style, color=color, label=label)

        draw(training, "-", GREY, "training")
        if validation:
            draw(validation, ".-", ORANGE, "validation")
        draw(evaluation, ".-", BLUE, "evaluation sample")
        values = [*training.values(), *validation.values(), *evaluation.values()]
        # Large early losses may be cut off, but every curve's last point stays visible.
        last_losses = [curve[max(curve)] for curve in (training, validation, evaluation) if curve]
        top = min(max(values), max(3 * float(np.median(values)), 1.5 * max(last_losses)))
        if kept_step is not None:
            label = f"weights kept, from step {kept_step:,}"
            axes.plot(
                kept_step, validation[kept_step], "*", color="black", markersize=10, label=label
            )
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
    axes.set_yticks(range(len(estimates)), list(map(shorten, estimates)))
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


def _calibration(
    plots: Plots, title: str, predicted: Floats, observed: Floats, weights: Floats, unit: str
) -> None:
    deciles = _weighted_quantiles(predicted, weights, np.arange(1, 10) / 10)
    bins = np.unique(np.searchsorted(deciles, predicted), return_inverse=True)[1]
    x = np.bincount(bins, weights * predicted) / np.bincount(bins, weights)
    y = np.bincount(bins, weights * observed) / np.bincount(bins, weights)
    with plots.add(title, f"predicted {unit}, by decile", f"observed {unit}") as axes:
        axes.plot([x.min(), x.max()], [x.min(), x.max()], "--", color=GREY)
        axes.plot(x, y, "o-", color=BLUE)


def _residuals(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    for index, label in enumerate(outcomes.task.score_names[:_MAX_OUTPUTS]):
        truth, predicted = outcomes.truth[:, index], outcomes.predicted[:, index]
        low, high = _weighted_quantiles(truth - predicted, weights, [0.002, 0.998])
        counts, edges = np.histogram(truth - predicted, 50, (low, high), weights=weights)
        title = f"Residuals of {label}"
        with plots.add(title, "observed minus predicted", "evaluation rows") as axes:
            axes.stairs(counts, edges, fill=True, color=BLUE)
            axes.axvline(0, color=GREY, linestyle="--")
        _calibration(plots, f"Calibration of {label}", predicted, truth, weights, "mean")


def _binary_curves(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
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
    _calibration(plots, f"Calibration for {name}", predicted, observed, weights, "share")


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


def task_plots(outcomes: Outcomes, weights: Floats) -> Plots:
    """Draws the plots that suit the outcomes' task. Every row must have some weight."""
    plots = Plots()
    if not isinstance(outcomes.task, Classification):
        _residuals(plots, outcomes, weights)
        return plots
    if isinstance(outcomes.task, Binary):
        _binary_curves(plots, outcomes, weights)
    else:
        confidence = outcomes.predicted.max(1)
        _calibration(plots, "Calibration", confidence, is_correct(outcomes), weights, "accuracy")
    _confusion(plots, outcomes, weights)
    return plots


def slice_intervals(
    plots: Plots, column: str, metric: str, slices: Mapping[str, Any], overall: float
) -> None:
    large_enough = [
        n for n, each in slices.items() if not each["too_small"] and metric in each["metrics"]
    ]
    largest = sorted(large_enough, key=lambda name: -slices[name]["rows"])[:25]
    # Keep the result's order, so that ranges of numbers ascend.
    estimates = {name: each["metrics"][metric] for name, each in slices.items() if name in largest}
    ranges = {n: (e["value"], e["new_data_low"], e["new_data_high"]) for n, e in estimates.items()}
    title, height = f"{metric} by {column}", max(3.1, 0.19 * len(ranges))
    if ranges:
        with plots.add(title, f"{metric}, with 95% intervals", "", _NAMES_WIDTH, height) as axes:
            _intervals(axes, ranges, overall)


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
