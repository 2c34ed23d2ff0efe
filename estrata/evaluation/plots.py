"""The report's figures, as SVG images."""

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

from estrata.evaluation import classification
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

BLUE, ORANGE, GREY = "#2563eb", "#ea580c", "#94a3b8"
_MOST_CLASSES = 15
_MOST_COLUMNS = 12
_MOST_OUTPUTS = 6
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
    source: str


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
            axes = figure.add_subplot(xlabel=short(x, 50), ylabel=short(y, 40))
            yield axes
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        self.append(
            Plot(title, "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode())
        )


def short(text: str, most: int = 18) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= most else text[: most - 1] + "…"


class LearningCurves(NamedTuple):
    """Losses by step. `kept_step` is the step of `validation` whose weights the model has."""

    training: Mapping[int, float]
    validation: Mapping[int, float]
    evaluation: Mapping[int, float]
    kept_step: int | None = None
    loss_title: str = "loss"


def learning_curves(plots: Plots, curves: LearningCurves) -> None:
    training, validation, evaluation, kept, loss = curves
    with plots.add("Learning curves", "step", loss) as axes:
        axes.plot(list(training), list(training.values()), color=GREY, label="training")
        if validation:
            axes.plot(
                *zip(*validation.items(), strict=True), ".-", color=ORANGE, label="validation"
            )
        axes.plot(
            list(evaluation), list(evaluation.values()), ".-", color=BLUE, label="evaluation sample"
        )
        values = [*training.values(), *validation.values(), *evaluation.values()]
        # Early losses may leave the frame, but no curve's ending does.
        endings = [curve[max(curve)] for curve in (training, validation, evaluation) if curve]
        top = min(max(values), max(3 * float(np.median(values)), 1.5 * max(endings)))
        if kept is not None:
            label = f"weights kept, from step {kept:,}"
            axes.plot(kept, validation[kept], "*", color="black", markersize=10, label=label)
        axes.set_ylim(0, top * 1.05 or 1)
        axes.locator_params("x", nbins=5)
        axes.legend()


def _intervals(axes: Axes, found: Mapping[str, tuple[float, float, float]], line: float) -> None:
    """Each name's value, low and high, from the top down."""
    axes.axvline(line, color=GREY, linestyle="--")
    for place, (value, low, high) in enumerate(found.values()):
        axes.hlines(place, low, high, color=BLUE)
        axes.plot(value, place, "o", color=BLUE, markersize=4)
    axes.set_yticks(range(len(found)), list(map(short, found)))
    axes.set_ylim(len(found) - 0.5, -0.5)
    # One vast interval runs off the edge, so that it does not squeeze the rest to dots.
    values, lows, highs = np.array([*found.values(), (line, line, line)]).T
    reach = max(np.ptp(values) / 2, 3 * np.median((highs - lows)[:-1]))
    if reach > 0:
        left, right = axes.get_xlim()
        axes.set_xlim(max(left, values.min() - reach), min(right, values.max() + reach))
    axes.locator_params("x", nbins=6)


def importance(plots: Plots, found: Mapping[str, Any]) -> None:
    leading = list(found["columns"].items())[:_MOST_COLUMNS]
    unit = f"rise in {found['metric']} when shuffled (95% interval)"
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
    for place, label in enumerate(outcomes.task.score_names[:_MOST_OUTPUTS]):
        truth, predicted = outcomes.truth[:, place], outcomes.predicted[:, place]
        low, high = _weighted_quantiles(truth - predicted, weights, [0.002, 0.998])
        counts, edges = np.histogram(truth - predicted, 50, (low, high), weights=weights)
        with plots.add(
            f"Residuals of {label}", "observed minus predicted", "evaluation rows"
        ) as axes:
            axes.stairs(counts, edges, fill=True, color=BLUE)
            axes.axvline(0, color=GREY, linestyle="--")
        _calibration(plots, f"Calibration of {label}", predicted, truth, weights, "mean")


def _positive(outcomes: Outcomes) -> str:
    return short(outcomes.task.decision_rule()["positive"], 60)


def _chance(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    chance, truth = (
        classification.positive_probabilities(outcomes),
        classification.is_positive(outcomes),
    )
    _calibration(
        plots,
        f"Calibration for {_positive(outcomes)}",
        chance,
        truth.astype(float),
        weights,
        "share",
    )


def _confidence(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    confidence = outcomes.predicted.max(1)
    _calibration(
        plots, "Calibration", confidence, classification.is_correct(outcomes), weights, "accuracy"
    )


def _selected(outcomes: Outcomes, weights: Floats) -> tuple[Floats, Floats]:
    """The weight of the negatives and of the positives that each threshold selects, as it falls."""
    positive = classification.is_positive(outcomes)
    places = np.unique(-classification.positive_probabilities(outcomes), return_inverse=True)[1]
    downs, ups = (np.bincount(places, weights * side) for side in (~positive, positive))
    return np.cumsum(downs, dtype=float), np.cumsum(ups, dtype=float)


def _served(outcomes: Outcomes, weights: Floats) -> tuple[float, float]:
    """The same at the export's threshold."""
    selected = weights * classification.is_predicted_positive(outcomes)
    positive = classification.is_positive(outcomes)
    return float(selected @ ~positive), float(selected @ positive)


def _mark_threshold(axes: Axes, outcomes: Outcomes, x: float, y: float) -> None:
    threshold = outcomes.task.decision_rule()["threshold"]
    axes.plot(x, y, "o", color=ORANGE, label=f"threshold {threshold:.3g}")


def _roc(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    (downs, ups), (down, up) = _selected(outcomes, weights), _served(outcomes, weights)
    title = f"ROC curve for {_positive(outcomes)}"
    if downs[-1] and ups[-1]:
        with plots.add(title, "false positive rate", "true positive rate") as axes:
            axes.plot([0, 1], [0, 1], "--", color=GREY)
            axes.plot([0, *downs / downs[-1]], [0, *ups / ups[-1]], color=BLUE)
            _mark_threshold(axes, outcomes, down / downs[-1], up / ups[-1])
            axes.legend(loc="lower right")


def _precision_recall(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    (downs, ups), (down, up) = _selected(outcomes, weights), _served(outcomes, weights)
    title = f"Precision and recall for {_positive(outcomes)}"
    if ups[-1]:
        with plots.add(title, "recall", "precision") as axes:
            precision = ups / (downs + ups)
            axes.axhline(precision[-1], color=GREY, linestyle="--", label="by chance")
            axes.step([0, *ups / ups[-1]], [precision[0], *precision], color=BLUE)
            if down + up:
                _mark_threshold(axes, outcomes, up / ups[-1], up / (down + up))
            axes.set_ylim(0, 1.03)
            axes.legend()


def _confusion(plots: Plots, outcomes: Outcomes, weights: Floats) -> None:
    classes = outcomes.task.score_names
    counts = np.zeros((len(classes), len(classes)))
    np.add.at(
        counts,
        (classification.true_classes(outcomes), classification.predicted_classes(outcomes)),
        weights,
    )
    sizes = counts.sum(1)
    shown = np.sort(np.argsort(-sizes, kind="stable")[:_MOST_CLASSES])
    counts = counts[np.ix_(shown, shown)]
    shares = counts / np.maximum(sizes[shown, None], 1)
    names = [short(classes[c], 14) for c in shown]
    title = "Confusion matrix"
    if len(shown) < len(classes):
        title += f" of the {len(shown)} largest classes"
    with plots.add(title, "predicted", "true", left=0.25) as axes:
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
        axes.invert_yaxis()
        middles = np.arange(len(shown)) + 0.5
        axes.set_yticks(middles, names)
        axes.set_xticks(middles, [short(name, max(45 // len(shown), 3)) for name in names])
        if len(shown) <= 8:
            for (y, x), count in np.ndenumerate(counts):
                colour = "white" if shares[y, x] > 0.5 else "black"
                axes.text(x + 0.5, y + 0.5, f"{count:,.0f}", ha="center", va="center", color=colour)


# A task names those that its report shows.
TASK_PLOTS = {
    "residuals": _residuals,
    "calibration": _chance,
    "confidence": _confidence,
    "precision_recall": _precision_recall,
    "roc": _roc,
    "confusion": _confusion,
}


def slice_intervals(
    plots: Plots, column: str, metric: str, groups: Mapping[str, Any], overall: float
) -> None:
    judged = [
        n for n, group in groups.items() if not group["too_small"] and metric in group["metrics"]
    ]
    largest = sorted(judged, key=lambda name: -groups[name]["rows"])[:25]
    found = {name: groups[name]["metrics"][metric] for name in largest}
    # In the result's order, which is that of a number's bins.
    ranges = {
        name: (found[name]["value"], found[name]["new_data_low"], found[name]["new_data_high"])
        for name in groups
        if name in found
    }
    title, height = f"{metric} by {column}", max(3.1, 0.19 * len(ranges))
    if ranges:
        with plots.add(title, f"{metric}, with 95% intervals", "", _NAMES_WIDTH, height) as axes:
            _intervals(axes, ranges, overall)


def sample_composition(plots: Plots, relative_losses: Floats, weights: Floats) -> None:
    bins, places = np.searchsorted([1 / 16, 1 / 4, 1, 4, 16, 64], relative_losses), np.arange(7)
    of_the_set = 100 * np.bincount(bins, weights, len(places)) / weights.sum()
    of_the_sample = 100 * np.bincount(bins, minlength=len(places)) / len(bins)
    loss = "pilot model's loss, as a multiple of its mean"
    with plots.add("Make-up of the sample", loss, "share of rows (%)") as axes:
        axes.bar(places - 0.2, of_the_set, 0.4, color=GREY, label="evaluation set")
        axes.bar(places + 0.2, of_the_sample, 0.4, color=ORANGE, label="sample")
        axes.set_xticks(places[:-1] + 0.5, ["1/16", "1/4", "1", "4", "16", "64"])
        axes.legend()
