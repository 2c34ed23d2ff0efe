"""Paired comparison of two models on the same rows.

A result holds it as `changes`, overall and in each slice, and as `flips`. Rows in memory and
merged totals both go through `compared`, `decisions` and `add_changes`.
"""

import dataclasses
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from estrata.evaluation import summary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import Estimate, SampleDesign
from estrata.evaluation.jackknife import ONE_BUCKET
from estrata.evaluation.metrics import METRICS
from estrata.evaluation.task import Outcomes
from estrata.types import Floats, Rows


class Change(NamedTuple):
    """A metric of the new model minus the `old` one's, with the intervals of an `Estimate`."""

    value: float
    low: float
    high: float
    new_data_low: float
    new_data_high: float
    old: float


def compared(figures: Mapping[summary.FigureKey, Any]) -> dict[summary.FigureKey, Any]:
    """Keeps the figures that are compared: overall, by slice, and of each of several outputs."""
    return {
        key: figure
        for key, figure in figures.items()
        if key.metric and figure is not None and key.path[0] in ("metrics", "slices", "outputs")
    }


def decisions(old: Sequence[Outcomes], new: Sequence[Outcomes]) -> Iterator[Outcomes]:
    """Yields each classification with the old decisions as its truth, so errors are flips."""
    for before, after in zip(old, new, strict=True):
        if before.decided is not None:
            yield after._replace(truth=before.decided[:, None].astype(float))


def add_changes(
    result: dict[str, Any],
    changes: Mapping[summary.FigureKey, Change],
    agreements: Mapping[str, Estimate],
) -> None:
    """Writes `changes` beside the result's metrics, and each task's disagreement as `flips`."""
    result["changes"] = {}
    for slices in result["slices"].values():
        for figures in slices.values():
            figures["changes"] = {}
    for key, change in changes.items():
        match key.path:
            case ("metrics", name):
                result["changes"][name] = change._asdict()
            case ("outputs", label, name):
                result["changes"][f"{label}/{name}"] = change._asdict()
            case ("slices", column, value, "metrics", name):
                figures = result["slices"][column].get(value)
                if figures and name in figures["metrics"]:
                    figures["changes"][name] = change._asdict()
    result["flips"] = {
        task: Estimate(*(1 - each for each in (value, high, low, new_high, new_low)))._asdict()
        for task, (value, low, high, new_low, new_high) in agreements.items()
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PartDesign(SampleDesign):
    """Some `rows` of a sample. How many of them were drawn was chance too, so `whole` counts."""

    whole: SampleDesign
    rows: Any

    @classmethod
    def of(cls, whole: SampleDesign, rows: Any) -> "_PartDesign":
        fields = {field.name: getattr(whole, field.name) for field in dataclasses.fields(whole)}
        taken = {name: each[rows] if np.ndim(each) else each for name, each in fields.items()}
        return cls(**taken, whole=whole, rows=rows)

    def variance(self, influence: Floats) -> tuple[float, float]:
        scattered = np.zeros(len(self.whole.weights))
        scattered[self.rows] = influence
        return self.whole.variance(scattered)


def estimate_changes(
    result: dict[str, Any],
    config: EvalConfig,
    rows: Rows,
    old: Sequence[Outcomes],
    new: Sequence[Outcomes],
) -> None:
    """Adds `changes` and `flips` to the new model's result, from rows in memory or a sample."""
    design = config.design(rows)

    def subset(outcomes: Outcomes, names: Collection[str], chosen: Any) -> dict[str, Any]:
        return dict.fromkeys(names, (outcomes, chosen))

    olds, news = (
        compared(summary.measure(config, rows, each, design.weights, subset)) for each in (old, new)
    )
    changes, differences = {}, {}
    for key, (after, chosen) in news.items():
        if key.metric is None or key not in olds:
            continue
        before, place = olds[key][0], (key.task, key.path[:-1])
        if place not in differences:
            differences[place] = _PartDesign.of(design, chosen).difference(before, after)
        if change := differences[place].get(key.metric):
            metric, weights = METRICS[key.metric], design.full_weights[chosen]
            changes[key] = Change(*change, metric.value(metric.totals(before, weights, ONE_BUCKET)))
    agreements = {
        each.task.name: design.estimate_all(each, ["accuracy"])["accuracy"]
        for each in decisions(old, new)
    }
    add_changes(result, changes, agreements)


def verdict(name: str, change: Estimate | Change) -> str:
    """Describes a change in a metric. It is clear only if its interval for new data excludes 0."""
    metric = METRICS[name.rpartition("/")[2]]
    if change.new_data_low <= 0 <= change.new_data_high:
        return "no clear difference"
    if metric.goal == "neither":
        return "lower" if change.value < 0 else "higher"
    return "better" if (change.value < 0) == metric.lower_is_better else "worse"


class SliceChange(NamedTuple):
    """One metric's change in one slice, such as "city = Oslo"."""

    slice: str
    rows: int
    share: float  # Of all the rows.
    too_small: bool
    name: str
    change: Change


def is_deciding(name: str, changes: Collection[str]) -> bool:
    """Whether this metric decides between two models: a label's loss, or how it ranks the rows."""
    prefix, _, metric = name.rpartition("/")
    if metric == "rmse":  # A deviance, where there is one, is the loss.
        deviances = {f"{prefix}/{each}_deviance".lstrip("/") for each in ("poisson", "tweedie")}
        return deviances.isdisjoint(changes)
    return metric.endswith(("_deviance", "_loss")) or metric in ("auc", "group_auc", "ndcg@10")


def slice_changes(result: Mapping[str, Any]) -> list[SliceChange]:
    """Returns the changes of the deciding metrics, in every slice."""
    found = []
    for column, slices in result["slices"].items():
        total = sum(each["rows"] for each in slices.values())
        for value, each in slices.items():
            about = f"{column} = {value}", each["rows"], each["rows"] / total, each["too_small"]
            for name, change in each["changes"].items():
                if is_deciding(name, each["changes"]):
                    found.append(SliceChange(*about, name, Change(**change)))
    return found


def margin(change: Change, tests: int) -> float:
    """Widens a 95% margin so that it holds for all of `tests` changes at once (Bonferroni)."""
    normal = statistics.NormalDist()
    scale = normal.inv_cdf(1 - 0.025 / tests) / normal.inv_cdf(0.975)
    return (change.new_data_high - change.new_data_low) / 2 * scale


def changed_slices(result: Mapping[str, Any]) -> list[SliceChange]:
    """Returns the slices' changes that are clear in spite of their number, the worse ones first."""
    judged = [each for each in slice_changes(result) if not each.too_small]
    clear = [each for each in judged if abs(each.change.value) > margin(each.change, len(judged))]

    def order(each: SliceChange) -> tuple[bool, float]:
        clarity = abs(each.change.value) / (margin(each.change, 1) or 1)
        return verdict(each.name, each.change) != "worse", -clarity

    return sorted(clear, key=order)
