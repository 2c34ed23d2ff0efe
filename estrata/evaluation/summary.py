"""The figures of a result, whether they are estimated from the sample or summed over every row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.evaluation.estimates import Estimate
from estrata.evaluation.jackknife import GROUPS, Groups
from estrata.evaluation.metrics import METRICS, Metric, metrics_of
from estrata.sampling import bins
from estrata.sampling.bins import slice_values
from estrata.types import Rows
from trainer.data.manifest import Manifest
from trainer.tasks.task import Outcomes, Part

FEWEST_ROWS_TO_JUDGE = 30
_FEWEST_OF_A_SIDE = 10
_FEWEST_UNITS = 5


@dataclasses.dataclass(frozen=True)
class Size:
    """Of a class or a slice: the rows that it stands for, and those that were seen.

    The counts by side and by group are of seen rows that carry weight.
    """

    rows: float
    seen: int
    by_side: NDArray[np.int64]
    by_group: NDArray[np.int64]

    def __add__(self, other: "Size") -> "Size":
        return Size(*(ours + vars(other)[name] for name, ours in vars(self).items()))

    @property
    def is_too_small(self) -> bool:
        return bool(
            self.by_side.sum() < FEWEST_ROWS_TO_JUDGE
            or self.by_side.min() < _FEWEST_OF_A_SIDE
            or np.count_nonzero(self.by_group) < _FEWEST_UNITS
        )


class Key(NamedTuple):
    """Where a figure goes, and the table's name for its metric; or none, for a group's size."""

    path: tuple[str, ...]
    metric: str | None = None


_WHOLE = Key(("counted",))  # The rows that carry weight.


def _parts(
    manifest: Manifest, slices: Sequence[str], rows: Rows, outcomes: Outcomes
) -> Iterator[Part]:
    yield Part(("metrics",), outcomes)
    yield Part(("baseline", "metrics"), outcomes.of_baseline(manifest.statistics))
    yield from outcomes.task.parts(outcomes)
    for column in slices:
        edges = manifest.slice_edges.get(column)
        values = bins.binned(rows.column(column), edges) if edges else slice_values(rows, column)
        distinct = pc.unique(values)
        codes = np.asarray(pc.index_in(values, distinct))
        order = np.argsort(codes.astype(np.min_scalar_type(len(distinct))), kind="stable")
        members = np.split(order, np.cumsum(np.bincount(codes))[:-1])
        for value, own in zip(distinct.to_pylist(), members, strict=True):
            yield Part(("slices", column, value, "metrics"), outcomes, own, is_group=True)


def measure(
    manifest: Manifest,
    slices: Sequence[str],
    rows: Rows,
    outcomes: Outcomes,
    weights: NDArray[np.float64],
    figure: Callable[[Metric, Outcomes, Any], Any],
) -> dict[Key, Any]:
    """`figure` is given a metric, some outcomes, and which of the rows those are.

    `weights` are the sample's: how many rows each stands for.
    """
    has_weight = manifest.table.row_weights(rows) > 0
    found: dict[Key, Any] = {_WHOLE: int(has_weight.sum())}
    groups = functools.cache(lambda: Groups.of(rows))  # Only classes and slices need them.
    for part in _parts(manifest, slices, rows, outcomes):
        chosen = slice(None) if part.rows is None else part.rows
        own = part.outcomes.take(chosen)
        if part.is_group:
            truth, codes = own.truth[has_weight[chosen]], groups().codes[chosen][has_weight[chosen]]
            # A class has only its own rows, so the other class's are not asked of it.
            by_side = np.array([len(truth)]) if part.metrics else own.task.count_sides(truth)
            by_group = np.bincount(codes, minlength=GROUPS)
            size = Size(weights[chosen].sum(), len(own.truth), by_side, by_group)
            found[Key(part.path[:-1])] = size
        if len(own.truth):
            for shown, name in (part.metrics or {n: n for n in metrics_of(own.task)}).items():
                found[Key((*part.path, shown), name)] = figure(METRICS[name], own, chosen)
    return found


def summarise(manifest: Manifest, figures: Mapping[Key, Any]) -> dict[str, Any]:
    """Nests what `measure` found, in which each metric's figure is an `Estimate` or None."""
    summary: dict[str, Any] = {
        "positive": manifest.table.positive,
        "too_small": figures[_WHOLE] < FEWEST_ROWS_TO_JUDGE,
        "metrics": {},
        "baseline": {"predicts": manifest.table.head.baseline},
        "slices": {},
    }
    for (path, _), figure in figures.items():
        node = summary
        for name in path[:-1]:
            node = node.setdefault(name, {})
        if isinstance(figure, Estimate):
            node[path[-1]] = figure._asdict()
        elif isinstance(figure, Size):
            sizes = {"rows": round(figure.rows), "sample": figure.seen}
            sizes["too_small"] = figure.is_too_small
            node.setdefault(path[-1], {"metrics": {}}).update(sizes)
    for column, groups in summary["slices"].items():
        edges = manifest.slice_edges.get(column)
        order = functools.partial(bins.place_of, edges=edges) if edges else str
        summary["slices"][column] = {name: groups[name] for name in sorted(groups, key=order)}
    return summary
