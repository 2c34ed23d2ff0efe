"""Computes exact metrics over any number of rows, from totals that merge in any order.

Example:
    parts = (totals.from_rows(config, batch, model(batch)) for batch in batches)
    figures = totals.summarise(config, sum_by_key(parts))
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from estrata.evaluation import summary
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.estimates import Estimate
from estrata.evaluation.intervals import Noise, new_data_interval
from estrata.evaluation.jackknife import Buckets
from estrata.evaluation.metric_types import Metric
from estrata.evaluation.metrics import METRICS
from estrata.evaluation.task import Outcomes
from estrata.prediction.predictor import Outputs
from estrata.types import Floats, Rows

# These can be pickled, and `estrata.sums.sum_by_key` merges them.
Totals = dict[summary.FigureKey, Any]
_ROWS = summary.FigureKey("", ("rows",))


@dataclasses.dataclass(frozen=True)
class _MetricTotals:
    """A metric's totals, each bucket's weight, and the number of rows that have a weight."""

    totals: Any
    weights: Floats
    rows: int

    def __add__(self, other: "_MetricTotals") -> "_MetricTotals":
        totals = self.totals + other.totals
        return _MetricTotals(totals, self.weights + other.weights, self.rows + other.rows)

    def estimate(self, metric: Metric) -> Estimate | None:
        if not self.rows or np.isnan(value := metric.value(self.totals)):
            return None
        noise = Noise.from_jackknife(metric.values_without(self.totals)[self.weights > 0])
        rows = self.rows * metric.support(self.totals, self.weights.sum())
        low, high = new_data_interval(metric, value, noise, rows)
        return Estimate(value, value, value, min(low, value), max(high, value))


def from_rows(config: EvalConfig, rows: Rows, outputs: Outputs) -> Totals:
    """Returns the totals of one batch of labelled rows, given the model's outputs for them."""
    if not rows.num_rows:
        return {_ROWS: 0}
    outcomes, row_weights = config.outcomes(rows, outputs), config.row_weights(rows)
    all_buckets = Buckets.from_units(config.units(rows))

    def subset_totals(subset: Outcomes, names: Collection[str], chosen: Any) -> dict[str, Any]:
        weights, buckets = row_weights[chosen], all_buckets.take(chosen)
        sizes = buckets.sums(weights), int(np.count_nonzero(weights))
        distinct = {METRICS[name].totals_key: METRICS[name] for name in names}
        by_key = {key: metric.totals(subset, weights, buckets) for key, metric in distinct.items()}
        return {name: _MetricTotals(by_key[METRICS[name].totals_key], *sizes) for name in names}

    totals = summary.measure(config, rows, outcomes, np.ones(rows.num_rows), subset_totals)
    return totals | {_ROWS: rows.num_rows}


def summarise(config: EvalConfig, totals: Totals) -> dict[str, Any]:
    """Computes the metrics of merged totals, as in `result.json`. `rows.eval` counts the rows."""
    figures = {
        key: figure.estimate(METRICS[key.metric]) if key.metric else figure
        for key, figure in totals.items()
    }
    return {"rows": {"eval": totals[_ROWS]}, **summary.summarise(config, figures)}
