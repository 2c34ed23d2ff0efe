"""Computes a result's figures: each task's metrics and row counts, overall, by slice and by class.

A sample's estimates and the totals over every row both go through `measure` and `summarise`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.errors import DataError
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.jackknife import BUCKETS, Buckets
from estrata.evaluation.metrics import metrics_of
from estrata.evaluation.task import Outcomes, Subset
from estrata.prediction.predictor import Outputs
from estrata.types import Floats, Rows

_MIN_ROWS = 30
_MIN_OF_A_CLASS = 10
_MIN_UNITS = 5


@dataclasses.dataclass(frozen=True)
class SubsetSize:
    rows: float  # How many evaluation rows the scored rows stand for.
    scored: int
    by_class: NDArray[np.int64]  # The scored rows that have a weight, by `Task.class_counts`.
    by_bucket: NDArray[np.int64]  # The same rows, by jackknife bucket.

    def __add__(self, other: "SubsetSize") -> "SubsetSize":
        return SubsetSize(*(ours + vars(other)[name] for name, ours in vars(self).items()))

    @property
    def is_too_small(self) -> bool:
        return bool(
            self.by_class.sum() < _MIN_ROWS
            or self.by_class.min() < _MIN_OF_A_CLASS
            or np.count_nonzero(self.by_bucket) < _MIN_UNITS
        )


class FigureKey(NamedTuple):
    """Locates a metric or a row count in a result. `metric` is None for a row count."""

    task: str
    path: tuple[str, ...]
    metric: str | None = None


_ROWS_WITH_WEIGHT = FigureKey("", ("rows with weight",))
_LABELLED = "labelled"  # With several tasks, the rows that have each one's label.


def _subsets(config: EvalConfig, rows: Rows, outcomes: Sequence[Outcomes]) -> Iterator[Subset]:
    slices = list(config.slice_rows(rows))
    for each in outcomes:
        task, prefix = each.task, config.prefix(each.task)
        names = {prefix + name: name for name in metrics_of(task, each.groups is not None)}
        yield Subset(("metrics",), each, names)
        if task.baseline:
            baseline = task.baseline_outcomes(each.truth)._replace(groups=each.groups)
            yield Subset(("baseline", "metrics"), baseline, names)
        yield from task.subsets(each, prefix)
        for column, value, indices in slices:
            path = ("slices", column, value, "metrics")
            yield Subset(path, each, names, indices, reports_size=True)


def _labelled_rows(subset: Subset, is_labelled: NDArray[np.bool_]) -> NDArray[np.intp] | slice:
    if is_labelled.all():
        return slice(None) if subset.rows is None else subset.rows
    if subset.rows is None:
        return np.flatnonzero(is_labelled)
    return subset.rows[is_labelled[subset.rows]]


def measure(
    config: EvalConfig,
    rows: Rows,
    outcomes: Sequence[Outcomes],
    sample_weights: Floats,
    compute_metrics: Callable[[Outcomes, Collection[str], Any], Mapping[str, Any]],
) -> dict[FigureKey, Any]:
    """Calls `compute_metrics(outcomes, metric names, row indices)` for each subset of the rows.

    `sample_weights` says how many evaluation rows each row stands for.
    """
    has_weight = config.row_weights(rows) > 0
    figures: dict[FigureKey, Any] = {_ROWS_WITH_WEIGHT: int(has_weight.sum())}
    # Only classes and slices need the buckets.
    buckets = functools.cache(lambda: Buckets.from_units(config.units(rows)))
    is_labelled = {each.task.name: each.is_labelled for each in outcomes}
    if len(outcomes) > 1:
        for name, mask in is_labelled.items():
            figures[FigureKey(name, (_LABELLED, name))] = float(sample_weights @ mask)
    for subset in _subsets(config, rows, outcomes):
        task, is_slice = subset.outcomes.task, subset.path[0] == "slices"
        chosen = _labelled_rows(subset, is_labelled[task.name])
        part = subset.outcomes.take(chosen)
        if subset.reports_size:
            counted = has_weight[chosen]
            truth = part.truth[counted]
            # Only a slice needs rows of each class in order to be judged.
            by_class = task.class_counts(truth) if is_slice else np.array([len(truth)])
            by_bucket = np.bincount(buckets().indices[chosen][counted], minlength=BUCKETS)
            weights = sample_weights[subset.rows]  # A slice has one size, whatever the task.
            size = SubsetSize(weights.sum(), len(weights), by_class, by_bucket)
            figures[FigureKey(task.name, subset.path[:-1])] = size
        if len(part.truth):
            names = subset.metrics or {name: name for name in metrics_of(task)}
            by_name = compute_metrics(part, names.values(), chosen)
            for shown, name in names.items():
                figures[FigureKey(task.name, (*subset.path, shown), name)] = by_name.get(name)
    return figures


def _drop_too_small(figures: Mapping[FigureKey, Any]) -> dict[FigureKey, Any]:
    """Drops a task's metrics from a slice that is too small for it but not for every task."""
    sizes = {key: size for key, size in figures.items() if isinstance(size, SubsetSize)}
    judged = {key.path for key, size in sizes.items() if not size.is_too_small}
    dropped = {key for key, size in sizes.items() if size.is_too_small and key.path in judged}
    # The first three keys of a path in a slice are the path of that slice's size.
    return {k: each for k, each in figures.items() if FigureKey(k.task, k.path[:3]) not in dropped}


def summarise(config: EvalConfig, figures: Mapping[FigureKey, Any]) -> dict[str, Any]:
    """Arranges the figures of `measure` as in `result.json`. Each is an `Estimate` or None."""
    first, *others = config.tasks
    summary: dict[str, Any] = {
        "positive": None if others else first.decision_rule()["positive"],
        "too_small": figures[_ROWS_WITH_WEIGHT] < _MIN_ROWS,
        "metrics": {},
        "slices": {column: {} for column in config.slice_columns},
    }
    if baselines := dict.fromkeys(task.baseline_name for task in config.tasks if task.baseline):
        summary["baseline"] = {"predicts": " or ".join(baselines), "metrics": {}}
    for key, figure in _drop_too_small(figures).items():
        node, (*parents, last) = summary, key.path
        for name in parents:
            node = node.setdefault(name, {})
        if isinstance(figure, Estimate):
            # Whether a metric suits the labels is for all the rows to decide, not for a slice.
            is_slice = parents[0] == "slices"
            if not is_slice or figures.get(FigureKey(key.task, ("metrics", last), key.metric)):
                node[last] = figure._asdict()
        elif parents == [_LABELLED]:
            if not figure:
                raise DataError(f"The label {last!r} is missing in every row.")
            node[last] = round(figure)
        elif isinstance(figure, SubsetSize):
            item = node.setdefault(last, {"metrics": {}})
            item.update(
                rows=round(figure.rows), sample=figure.scored, too_small=figure.is_too_small
            )
    for column, slices in summary["slices"].items():
        order = config.sorted_slices(column, slices)
        summary["slices"][column] = {value: slices[value] for value in order}
    return summary


def estimate_figures(config: EvalConfig, rows: Rows, outputs: Outputs) -> dict[str, Any]:
    """Estimates the metrics from rows in memory: a stratified sample, or a full evaluation set."""
    outcomes, design = config.outcomes(rows, outputs), config.design(rows)
    return summarise(config, measure(config, rows, outcomes, design.weights, design.estimate_all))
