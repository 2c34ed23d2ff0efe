"""The figures of a result: every metric of every task, overall and for each slice and class.

A sample's estimates and the totals over every row both go through `measure` and `summarise`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.jackknife import BUCKETS, Buckets
from estrata.evaluation.metric_types import Metric
from estrata.evaluation.metrics import METRICS, metrics_of
from estrata.evaluation.task import Outcomes, Subset, Task
from estrata.prediction.predictor import Outputs
from estrata.sampling import bins
from estrata.types import Floats, Rows

_FEWEST_ROWS = 30
_FEWEST_OF_A_CLASS = 10
_FEWEST_UNITS = 5


@dataclasses.dataclass(frozen=True)
class SubsetSize:
    """The size of a class or a slice.

    Attributes:
        rows: How many evaluation rows the scored rows stand for.
        scored: How many rows were scored.
        by_class: The scored rows that have a weight, counted by `Task.class_counts`.
        by_bucket: The same rows, counted by jackknife bucket.
    """

    rows: float
    scored: int
    by_class: NDArray[np.int64]
    by_bucket: NDArray[np.int64]

    def __add__(self, other: "SubsetSize") -> "SubsetSize":
        return SubsetSize(*(ours + vars(other)[name] for name, ours in vars(self).items()))

    @property
    def is_too_small(self) -> bool:
        return bool(
            self.by_class.sum() < _FEWEST_ROWS
            or self.by_class.min() < _FEWEST_OF_A_CLASS
            or np.count_nonzero(self.by_bucket) < _FEWEST_UNITS
        )


class FigureKey(NamedTuple):
    """Where a figure goes in a task's summary, and its name in `METRICS`. A size has no metric."""

    task: str
    path: tuple[str, ...]
    metric: str | None = None


_ROWS_WITH_WEIGHT = FigureKey("", ("rows with weight",))


def _slices(config: EvalConfig, rows: Rows) -> Iterator[tuple[str, str, NDArray[np.intp]]]:
    """Each slice's column, value and row indices."""
    for column in config.slices:
        values = config.slice_values(rows, column)
        distinct = pc.unique(values)
        codes = np.asarray(pc.index_in(values, distinct))
        order = np.argsort(codes.astype(np.min_scalar_type(len(distinct))), kind="stable")
        members = np.split(order, np.cumsum(np.bincount(codes))[:-1])
        for value, indices in zip(distinct.to_pylist(), members, strict=True):
            yield column, value, indices


def _subsets(config: EvalConfig, rows: Rows, outcomes: Sequence[Outcomes]) -> Iterator[Subset]:
    slices = list(_slices(config, rows))
    for each in outcomes:
        yield Subset(("metrics",), each)
        if each.task.baseline:
            yield Subset(("baseline", "metrics"), each.task.baseline_outcomes(each.truth))
        yield from each.task.subsets(each)
        for column, value, indices in slices:
            yield Subset(("slices", column, value, "metrics"), each, indices, reports_size=True)


def measure(
    config: EvalConfig,
    rows: Rows,
    outcomes: Sequence[Outcomes],
    sample_weights: Floats,
    figure: Callable[[Metric, Outcomes, Any], Any],
) -> dict[FigureKey, Any]:
    """Calls `figure(metric, outcomes, row indices)` for each metric of each subset of the rows.

    `sample_weights` says how many evaluation rows each row stands for.
    """
    has_weight = config.row_weights(rows) > 0
    figures: dict[FigureKey, Any] = {_ROWS_WITH_WEIGHT: int(has_weight.sum())}
    # Only classes and slices need the buckets.
    buckets = functools.cache(lambda: Buckets.from_units(config.units(rows)))
    for subset in _subsets(config, rows, outcomes):
        chosen = slice(None) if subset.rows is None else subset.rows
        own, task = subset.outcomes.take(chosen), subset.outcomes.task
        if subset.reports_size:
            counted = has_weight[chosen]
            truth = own.truth[counted]
            # A class's subset cannot hold rows of the other class, so it needs none.
            by_class = np.array([len(truth)]) if subset.metrics else task.class_counts(truth)
            by_bucket = np.bincount(buckets().codes[chosen][counted], minlength=BUCKETS)
            size = SubsetSize(sample_weights[chosen].sum(), len(own.truth), by_class, by_bucket)
            figures[FigureKey(task.name, subset.path[:-1])] = size
        if len(own.truth):
            for shown, name in (subset.metrics or {n: n for n in metrics_of(task)}).items():
                key = FigureKey(task.name, (*subset.path, shown), name)
                figures[key] = figure(METRICS[name], own, chosen)
    return figures


def _nested(task: Task, figures: Mapping[FigureKey, Any]) -> dict[str, Any]:
    """One task's figures, as nested dictionaries."""
    summary: dict[str, Any] = {"metrics": {}, "slices": {}}
    for key, figure in figures.items():
        if key.task != task.name:
            continue
        node, (*parents, last) = summary, key.path
        for name in parents:
            node = node.setdefault(name, {})
        if isinstance(figure, Estimate):
            node[last] = figure._asdict()
        elif isinstance(figure, SubsetSize):
            sizes = {"rows": round(figure.rows), "sample": figure.scored}
            sizes["too_small"] = figure.is_too_small
            node.setdefault(last, {"metrics": {}}).update(sizes)
    return summary


def _prefixed(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}


def _merged_slice(by_prefix: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """One slice's figures for all tasks. If it suits only some tasks, the others are left out."""
    judged = {prefix: own for prefix, own in by_prefix.items() if not own["too_small"]} or by_prefix
    metrics: dict[str, Any] = {}
    for prefix, own in judged.items():
        metrics |= _prefixed(prefix, own["metrics"])
    return {**next(iter(judged.values())), "metrics": metrics}


def summarise(config: EvalConfig, figures: Mapping[FigureKey, Any]) -> dict[str, Any]:
    """Arranges the figures of `measure` as in `result.json`. Each is an `Estimate` or None."""
    first, *others = config.tasks
    summary: dict[str, Any] = {
        "positive": None if others else first.decision_rule()["positive"],
        "too_small": figures[_ROWS_WITH_WEIGHT] < _FEWEST_ROWS,
        "metrics": {},
        "slices": {},
    }
    if baselines := dict.fromkeys(task.baseline_name for task in config.tasks if task.baseline):
        summary["baseline"] = {"predicts": " or ".join(baselines), "metrics": {}}
    by_prefix = {config.prefix(task): _nested(task, figures) for task in config.tasks}
    for prefix, own in by_prefix.items():
        for section in ("metrics", "classes", "outputs", "quantiles"):
            if section in own:
                summary.setdefault(section, {}).update(_prefixed(prefix, own[section]))
        if "baseline" in own:
            summary["baseline"]["metrics"] |= _prefixed(prefix, own["baseline"]["metrics"])
    for column, values in by_prefix[config.prefix(first)]["slices"].items():
        edges = config.bin_edges.get(column)
        order = functools.partial(bins.bin_index, edges=edges) if edges else str
        summary["slices"][column] = {
            value: _merged_slice({p: own["slices"][column][value] for p, own in by_prefix.items()})
            for value in sorted(values, key=order)
        }
    return summary


def estimate_figures(config: EvalConfig, rows: Rows, outputs: Outputs) -> dict[str, Any]:
    """The figures of rows that fit in memory: a stratified sample, or a whole evaluation set."""
    outcomes, design = config.outcomes(rows, outputs), config.design(rows)
    return summarise(config, measure(config, rows, outcomes, design.weights, design.figure))
