"""The figures of a result, whether they are estimated from the sample or summed over every row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.basics import Rows
from trainer.data.manifest import Manifest
from trainer.data.sampling.strata import slice_values
from trainer.evaluation.estimates import Estimate
from trainer.evaluation.metrics import METRICS, Metric, metrics_of
from trainer.tasks.task import Outcomes, Part

FEWEST_ROWS_TO_JUDGE = 30


class Key(NamedTuple):
    """Where a figure goes, and the table's name for its metric; or none, for a group's size."""

    path: tuple[str, ...]
    metric: str | None = None


def _parts(
    manifest: Manifest, slices: Sequence[str], rows: Rows, outcomes: Outcomes
) -> Iterator[Part]:
    constant = np.broadcast_to(manifest.statistics.label_mean, outcomes.predicted.shape)
    yield Part(("metrics",), outcomes)
    yield Part(("baseline", "metrics"), outcomes._replace(predicted=constant))
    yield from outcomes.task.parts(outcomes)
    for column in slices:
        values = slice_values(rows, column)
        distinct = pc.unique(values)
        codes = np.asarray(pc.index_in(values, distinct))
        for code, value in enumerate(distinct.to_pylist()):
            yield Part(("slices", column, value, "metrics"), outcomes, codes == code, is_group=True)


def measure(
    manifest: Manifest,
    slices: Sequence[str],
    rows: Rows,
    outcomes: Outcomes,
    weights: NDArray[np.float64],
    figure: Callable[[Metric, Outcomes, Any], Any],
) -> dict[Key, Any]:
    """`figure` is given a metric, some outcomes, and which of the rows those are."""
    found: dict[Key, Any] = {}
    for part in _parts(manifest, slices, rows, outcomes):
        chosen = slice(None) if part.rows is None else part.rows
        own = part.outcomes.take(chosen)
        if part.is_group:
            found[Key(part.path[:-1])] = np.array([weights[chosen].sum(), len(own.truth)])
        if len(own.truth):
            for shown, name in (part.metrics or {n: n for n in metrics_of(own.task)}).items():
                found[Key((*part.path, shown), name)] = figure(METRICS[name], own, chosen)
    return found


def summarise(manifest: Manifest, figures: Mapping[Key, Any]) -> dict[str, Any]:
    """Nests what `measure` found, in which each metric's figure is an `Estimate` or None."""
    summary: dict[str, Any] = {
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
        elif figure is not None:
            rows, sample = map(round, figure)
            sizes = {"rows": rows, "sample": sample, "too_small": sample < FEWEST_ROWS_TO_JUDGE}
            node.setdefault(path[-1], {"metrics": {}}).update(sizes)
    summary["slices"] = {
        column: dict(sorted(groups.items())) for column, groups in summary["slices"].items()
    }
    return summary
