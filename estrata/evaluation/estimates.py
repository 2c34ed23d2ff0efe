"""Estimates of metrics from a stratified sample, with 95% intervals."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation import stratified
from estrata.evaluation.intervals import Bounds, Noise, log_interval, new_data_interval, wilson
from estrata.evaluation.jackknife import segment_sum
from estrata.evaluation.metric_types import Mask, Metric
from estrata.evaluation.metrics import METRICS, Linearised, linearise_all
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

_ALL = slice(None)
_ROUNDING = 1e-5  # Metrics that differ by less than this share differ only by float32 rounding.
_NO_BOUND = 1e300
_RANGES = {"positive": (0, np.inf), "proportion": (0, 1), "below_one": (-np.inf, np.inf)}


class Estimate(NamedTuple):
    """A metric's value, with two 95% intervals.

    `low` to `high` covers its value on all the evaluation rows. `new_data_low` to `new_data_high`
    covers its value on other rows from the same source.
    """

    value: float
    low: float
    high: float
    new_data_low: float
    new_data_high: float


class _Draws(NamedTuple):
    """The design, with an entry for each group or row that was drawn."""

    strata: NDArray[np.intp]
    weights: Floats
    part_weights: Floats


@dataclasses.dataclass(frozen=True)
class SampleDesign:
    """How a sample's rows were drawn, which decides the intervals of its metrics."""

    strata: NDArray[Any]
    weights: Floats  # The size of each row's stratum, over the number of rows drawn from it.
    row_weights: Floats | float = 1.0  # The data's own weights.
    units: NDArray[Any] | None = None  # Rows that share a unit are not independent.
    # If only a random part of the set was eligible: how many rows each eligible row stands for.
    part_weights: Floats | float = 1.0
    # If whole groups were drawn: each row's group. A group's rows share a stratum and a weight.
    clusters: NDArray[Any] | None = None

    @functools.cached_property
    def full_weights(self) -> Floats:
        """Each row's weight in a metric."""
        return self.weights * self.row_weights

    @functools.cached_property
    def _unit_ids(self) -> NDArray[np.intp]:
        if self.units is None:
            return self._draw_ids
        return np.unique(self.units, return_inverse=True)[1]

    @functools.cached_property
    def _draw_ids(self) -> NDArray[np.intp]:
        """Numbers what was drawn: each group, or else each row."""
        if self.clusters is None:
            return np.arange(len(self.weights))
        return np.unique(self.clusters, return_inverse=True)[1]

    @functools.cached_property
    def _draws(self) -> _Draws:
        firsts = np.unique(self._draw_ids, return_index=True)[1]
        return _Draws(
            np.unique(self.strata[firsts], return_inverse=True)[1],
            self.weights[firsts],
            np.broadcast_to(self.part_weights, self.weights.shape)[firsts],
        )

    def _by_draw(self, values: NDArray[Any]) -> Floats:
        return np.bincount(self._draw_ids, values).astype(float, copy=False)

    def variance(self, influence: Floats) -> tuple[float, float]:
        """Returns the variance of a weighted total, and its degrees of freedom."""
        strata, weights, part_weights = self._draws
        return stratified.variance(
            self._by_draw(influence), strata, weights, part_weights=part_weights
        )

    def margins(
        self, influence: Floats, pools: Sequence[Mask], min_influence: float = 0.0
    ) -> tuple[float, float]:
        """Returns two 95% margins of error: the standard one, and one that allows for missed rows.

        The second assumes that the sample missed two rows of a pool (see `Metric.pools`). Each is
        as influential as the pool's most influential row that was drawn by chance, and at least
        `min_influence`. With no such minimum, `stratified.missed_rows_limit` applies.
        """
        standard = stratified.margin(*self.variance(influence))
        (strata, weights, part_weights), influence = self._draws, self._by_draw(influence)
        # Where every row of the random part was drawn, only rows outside the part can be missed.
        by_chance = weights > part_weights
        missed = stratified.MISSED_ROWS * np.abs(influence * (part_weights - 1)).max(initial=0)
        for pool in (self._by_draw(each) > 0 for each in pools):
            largest = np.abs(influence[pool & by_chance]).max(initial=min_influence)
            margin = stratified.missed_rows_margin(largest, weights[pool])
            if not min_influence:
                limit = stratified.missed_rows_limit(influence[pool], strata[pool], weights[pool])
                margin = min(margin, limit)
            missed = max(missed, margin)
        return standard, float(np.hypot(standard, missed))

    def noise(self, influence: Floats, rows: Any = _ALL) -> Noise:
        """Estimates how much a metric would vary between evaluation sets from the same source."""
        weights, influence, units = self.weights[rows], influence[rows], self._unit_ids[rows]
        is_present = segment_sum(units, self.full_weights[rows]) > 0
        unit_totals = segment_sum(units, weights * influence)[is_present]
        # A unit's estimated total is noisy itself, which adds this much to its square.
        draws = self._draw_ids[rows]
        squares = influence * np.bincount(draws, influence)[draws]  # They sum to a draw's square.
        excess = segment_sum(units, weights * (weights - 1) * squares)[is_present]
        shares = 1 - excess / np.maximum(unit_totals**2, np.finfo(float).tiny + excess * 1e-12)
        # A unit whose rows cancel has a negative share. Leave it out, and rescale the error.
        clipped = np.maximum(shares, 0)
        noise = Noise.from_influences(unit_totals, clipped)
        if (gross := clipped @ unit_totals**2) > 0:
            net = max((unit_totals**2 - excess).sum(), 0)
            noise = noise._replace(error=noise.error * float(np.sqrt(net / gross)) if net else 0.0)
        return noise

    def _scatter(self, values: NDArray[Any], rows: Any) -> NDArray[Any]:
        scattered = np.zeros(len(self.weights), values.dtype)
        scattered[rows] = values
        return scattered

    def _sampling_bounds(
        self, metric: Metric, value: float, influence: Floats, pools: list[Mask]
    ) -> list[Bounds]:
        """Returns intervals for the metric on the full evaluation set, one per `margins` result."""
        weights = self.weights[np.any(pools, 0)]
        if not (weights > 1).any():
            return [(value, value)] * 2
        unseen = stratified.unseen_per_row(weights) / weights.sum()
        if metric.scale == "proportion":
            if (spread := value * (1 - value)) <= 1e-12:
                return [wilson(value, stratified.Z_SQUARED * unseen)] * 2
            # However good the sample looks, one missed error would move it by one row's share.
            margins = self.margins(influence, pools, 1 / weights.sum())
            return [wilson(value, margin**2 / spread) for margin in margins]
        # A sample with no error has a tiny log loss and a tiny margin. By the rule of three
        # (Jovanovic and Levy, 1997), it may still have missed three errors.
        min_high = float(value + 3 * metric.min_error_loss * unseen)
        bounds = [log_interval(metric, value, m, m) for m in self.margins(influence, pools)]
        return [(min(low, value), max(high, min_high)) for low, high in bounds]

    def _estimate(self, metric: Metric, linear: Linearised, rows: Any) -> Estimate:
        value, influence = linear.value, self._scatter(linear.influence, rows) * self.row_weights
        pools = [self._scatter(pool, rows) for pool in linear.pools]
        standard, (low, high) = self._sampling_bounds(metric, value, influence, pools)
        counted = self.weights[rows][self.full_weights[rows] > 0].sum() * linear.support
        set_bounds = new_data_interval(metric, value, self.noise(influence, rows), counted)
        # The two errors are independent, so their margins add as squares (Zou and Donner, 2008).
        # The set's margin already allows for rare rows, so the sample's plain margin is enough.
        below, above = np.hypot(np.subtract(standard, value), np.subtract(set_bounds, value))
        floor, ceiling = _RANGES[metric.scale if value >= 0 else "below_one"]
        new_low, new_high = max(value - below, floor), min(value + above, ceiling)
        return Estimate(value, low, high, float(min(new_low, low)), float(max(new_high, high)))

    def estimate_all(
        self, outcomes: Outcomes, names: Iterable[str] = (), rows: Any = _ALL
    ) -> dict[str, Estimate]:
        """Estimates the named metrics, or else all the task's. `outcomes` covers only `rows`."""
        by_name = linearise_all(outcomes, self.full_weights[rows], names)
        return {name: self._estimate(METRICS[name], each, rows) for name, each in by_name.items()}

    def difference(self, first: Outcomes, second: Outcomes) -> dict[str, Estimate]:
        """Returns the second model's metrics minus the first's. Pairing cancels most noise."""
        before, after = (linearise_all(each, self.full_weights) for each in (first, second))
        differences = {}
        for name, old in before.items():
            if (new := after.get(name)) is None:
                continue
            change, influence = new.value - old.value, new.influence - old.influence
            influence = influence * self.row_weights
            pools = [one | other for one, other in zip(old.pools, new.pools, strict=True)]
            margin = max(self.margins(influence, pools)[1], _ROUNDING * abs(old.value))
            wider = float(min(np.hypot(margin, self.noise(influence).margin()), _NO_BOUND))
            if not (old.support and new.support):  # Such as precision with no predicted positive.
                wider = max(wider, 1.0)
            differences[name] = Estimate(
                change, change - margin, change + margin, change - wider, change + wider
            )
        return differences
