"""Exact figures, from totals that merge in any order: for a pass over every row, by any means."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from estrata.evaluation import summary
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.intervals import Noise, for_new_data
from estrata.evaluation.jackknife import Groups
from estrata.evaluation.metrics import METRICS, Metric, share_supporting
from estrata.types import Floats, Rows
from trainer.data.manifest import Manifest
from trainer.tasks.task import Outcomes

# `added_up` merges these, and they can be pickled.
Totals = dict[summary.Key, Any]
_ROWS = summary.Key(())


@dataclasses.dataclass(frozen=True)
class _Figure:
    """A metric's totals, each group's weight, and the number of rows that carry any."""

    totals: Any
    weights: Floats
    rows: int

    def __add__(self, other: "_Figure") -> "_Figure":
        totals = self.totals + other.totals
        return _Figure(totals, self.weights + other.weights, self.rows + other.rows)

    def estimate(self, metric: Metric) -> Estimate | None:
        if not self.rows or np.isnan(value := metric.value(self.totals)):
            return None
        noise = Noise.of_jackknife(metric.values_without(self.totals)[self.weights > 0])
        rows = self.rows * share_supporting(metric, self.totals, self.weights.sum())
        low, high = for_new_data(metric, value, noise, rows)
        return Estimate(value, value, value, min(low, value), max(high, value))


def of_rows(
    manifest: Manifest, slices: Sequence[str], rows: Rows, outputs: Mapping[str, np.ndarray]
) -> Totals:
    """`outputs` are those of the export's default signature."""
    if not rows.num_rows:
        return {_ROWS: 0}
    outcomes, groups = manifest.table.head.outcomes(rows, outputs), Groups.of(rows)
    row_weights = manifest.table.row_weights(rows)
    latest: Outcomes | None = None
    known: dict[Hashable, Any] = {}

    def figure(metric: Metric, own: Outcomes, chosen: Any) -> _Figure:
        nonlocal latest
        if own is not latest:  # A part's metrics come one after another, and share some work.
            latest, weights, in_part = own, row_weights[chosen], groups.take(chosen)
            known.clear()
            known["rows"] = weights, in_part, in_part.sums(weights), np.count_nonzero(weights)
        weights, in_part, *sizes = known["rows"]
        if metric.totals_key not in known:
            known[metric.totals_key] = metric.totals(own, weights, in_part)
        return _Figure(known[metric.totals_key], *sizes)

    found = summary.measure(manifest, slices, rows, outcomes, np.ones(rows.num_rows), figure)
    return found | {_ROWS: rows.num_rows}


def summarise(manifest: Manifest, totals: Totals) -> dict[str, Any]:
    figures = {
        key: figure.estimate(METRICS[key.metric]) if key.metric else figure
        for key, figure in totals.items()
        if key != _ROWS
    }
    return {"rows": {"eval": totals[_ROWS]}, **summary.summarise(manifest, figures)}
