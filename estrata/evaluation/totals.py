"""Computes exact metrics over any number of rows, from totals that merge in any order.

Example:
    parts = (totals.from_rows(config, batch, model(batch)) for batch in batches)
    figures = totals.summarise(config, sum_by_key(parts))
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from estrata.evaluation import comparison, summary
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
# The first word in the path of the other model's totals, and of the two models' agreement.
_OLD, _AGREEMENT = "against", "agreement"
_ROUNDING = 1e-5  # Metrics that differ by less than this share differ only by float32 rounding.
_NO_BOUND = 1e300  # JSON cannot hold infinity.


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

    def minus(self, old: "_MetricTotals", metric: Metric) -> comparison.Change | None:
        """The paired difference: each bucket is left out of both models' totals at once."""
        if not self.rows:
            return None
        before = metric.value(old.totals)
        if np.isnan(change := metric.value(self.totals) - before):
            return None
        without = metric.values_without(self.totals) - metric.values_without(old.totals)
        margin = max(Noise.from_jackknife(without[self.weights > 0]).margin(), _ROUNDING * before)
        if not all(metric.support(each.totals, self.weights.sum()) for each in (self, old)):
            margin = max(margin, 1.0)  # Such as precision with no predicted positive.
        margin = float(min(margin, _NO_BOUND))
        return comparison.Change(change, change, change, change - margin, change + margin, before)


def from_rows(
    config: EvalConfig, rows: Rows, outputs: Outputs, against: Outputs | None = None
) -> Totals:
    """Returns the totals of one batch of labelled rows, given the model's outputs for them.

    `against` is another model's outputs for the same rows, with the same names and class order.
    `summarise` then also gives `changes` and `flips`.
    """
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

    ones = np.ones(rows.num_rows)
    totals = summary.measure(config, rows, outcomes, ones, subset_totals)
    if against is not None:
        old = config.outcomes(rows, against)
        old_totals = comparison.compared(summary.measure(config, rows, old, ones, subset_totals))
        totals |= {key._replace(path=(_OLD, *key.path)): each for key, each in old_totals.items()}
        for each in comparison.decisions(old, outcomes):
            key = summary.FigureKey(each.task.name, (_AGREEMENT,), "accuracy")
            totals[key] = subset_totals(each, ["accuracy"], slice(None))["accuracy"]
    return totals | {_ROWS: rows.num_rows}


def summarise(config: EvalConfig, totals: Totals) -> dict[str, Any]:
    """Computes the metrics of merged totals, as in `result.json`. `rows.eval` counts the rows."""
    figures, changes, agreements = {}, {}, {}
    for key, figure in totals.items():
        if not key.metric:
            figures[key] = figure
        elif key.path[0] == _OLD:
            ours = key._replace(path=key.path[1:])
            if ours in totals and (change := totals[ours].minus(figure, METRICS[key.metric])):
                changes[ours] = change
        elif key.path[0] != _AGREEMENT:
            figures[key] = figure.estimate(METRICS[key.metric])
        elif agreement := figure.estimate(METRICS[key.metric]):
            agreements[key.task] = agreement
    result = {"rows": {"eval": totals[_ROWS]}, **summary.summarise(config, figures)}
    if any(key.path[0] == _OLD for key in totals):
        comparison.add_changes(result, changes, agreements)
    return result
