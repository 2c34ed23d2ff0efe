"""Estimates of metrics from a stratified sample, with 95% intervals."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.evaluation import metrics, stratified
from estrata.evaluation.intervals import Bounds, Noise, for_new_data, in_logarithm, wilson
from estrata.evaluation.jackknife import summed
from estrata.evaluation.metrics import Linearised, Mask
from estrata.evaluation.task import Outcomes
from estrata.types import Floats

_ALL = slice(None)
_ROUNDING = 1e-5  # Two float32 models that differ by less than this share are one model.
_NO_BOUND = 1e300
_RANGES = {"positive": (0, np.inf), "proportion": (0, 1), "below_one": (-np.inf, np.inf)}


class Estimate(NamedTuple):
    """`low` to `high` covers all the evaluation rows' figure; the wider one, that of their like."""

    value: float
    low: float
    high: float
    new_data_low: float
    new_data_high: float


@dataclasses.dataclass(frozen=True)
class SampleDesign:
    """Each row's stratum, and its weight: the stratum's size over the rows drawn from it.

    `row_weights` are those of `data.weight`. Rows with equal `units` are not independent.
    """

    strata: NDArray[Any]
    weights: Floats
    row_weights: Floats | float = 1.0
    units: NDArray[Any] | None = None
    part_weights: Floats | float = 1.0  # Of rows drawn from a random part: see `PART_WEIGHT`.

    @functools.cached_property
    def full_weights(self) -> Floats:
        """What each row counts for in a metric."""
        return self.weights * self.row_weights

    @functools.cached_property
    def _unit_codes(self) -> NDArray[np.intp]:
        if self.units is None:
            return np.arange(len(self.weights))
        return np.unique(self.units, return_inverse=True)[1]

    @functools.cached_property
    def _codes(self) -> NDArray[np.int64]:
        return np.unique(self.strata, return_inverse=True)[1]

    def variance(self, influence: Floats) -> tuple[float, float]:
        """The variance of a weighted total, and its degrees of freedom."""
        return stratified.variance(
            influence, self._codes, self.weights, part_weights=self.part_weights
        )

    def margins(
        self, influence: Floats, pools: Sequence[Mask], least: float = 0.0
    ) -> tuple[float, float]:
        """Half a 95% interval; and the same with room for two rows that the sample may have missed.

        A stratum that happened to show no large value adds little variance, though it may hide
        one. So the second allows for two rows of a pool's typical weight that are as influential
        as its most influential one that was drawn by chance, and at least `least`.
        """
        plain = stratified.margin(*self.variance(influence))
        # Where a part's every row was taken, the rows outside the part are all that is hidden.
        by_chance = self.weights > self.part_weights
        hidden = stratified.MISSED_ROWS * np.abs(influence * (self.part_weights - 1)).max(initial=0)
        for pool in pools:
            largest = np.abs(influence[pool & by_chance]).max(initial=least)
            hidden = max(hidden, stratified.missed_rows_margin(largest, self.weights[pool]))
        return plain, float(np.hypot(plain, hidden))

    def noise(self, influence: Floats, rows: Any = _ALL) -> Noise:
        """That of the evaluation set itself, as a draw of whole units from their source."""
        weights, influence, units = self.weights[rows], influence[rows], self._unit_codes[rows]
        is_present = summed(units, self.full_weights[rows]) > 0
        pulls = summed(units, weights * influence)[is_present]
        # A unit's estimated total is noisy itself, which adds this much to its square.
        excess = summed(units, weights * (weights - 1) * influence**2)[is_present]
        shares = 1 - excess / np.maximum(pulls**2, np.finfo(float).tiny + excess * 1e-12)
        # The shares of units whose rows cancel are negative; together, they correct the others.
        kept = np.maximum(shares, 0)
        noise = Noise.of(pulls, kept)
        if (gross := kept @ pulls**2) > 0:
            net = max((pulls**2 - excess).sum(), 0)
            noise = noise._replace(error=noise.error * float(np.sqrt(net / gross)) if net else 0.0)
        return noise

    def _among_all(self, values: NDArray[Any], rows: Any) -> NDArray[Any]:
        spread_out = np.zeros(len(self.weights), values.dtype)
        spread_out[rows] = values
        return spread_out

    def _for_the_set(self, found: Linearised, influence: Floats, pools: list[Mask]) -> list[Bounds]:
        """At each of the `margins`."""
        metric, value, weights = found.metric, found.value, self.weights[np.any(pools, 0)]
        if not (weights > 1).any():
            return [(value, value)] * 2
        unseen = stratified.unseen_per_row(weights) / weights.sum()
        if metric.scale == "proportion":
            if (spread := value * (1 - value)) <= 1e-12:
                return [wilson(value, 3.84 * unseen)] * 2
            # However flawless the sample, one miss would move it by one row's share.
            margins = self.margins(influence, pools, 1 / weights.sum())
            return [wilson(value, margin**2 / spread) for margin in margins]
        # A sample with no wrong answer has a tiny log loss, which no multiple makes safe. By the
        # rule of three (Jovanovic and Levy, 1997), three rows' worth may be wrong.
        least_high = float(value + 3 * metric.miss * unseen)
        bounds = [in_logarithm(metric, value, m, m) for m in self.margins(influence, pools)]
        return [(min(low, value), max(high, least_high)) for low, high in bounds]

    def estimate(self, found: Linearised, rows: Any = _ALL) -> Estimate:
        """`rows` marks the subset that the metric was computed on; the others have no influence."""
        influence = self._among_all(found.influence, rows) * self.row_weights
        pools = [self._among_all(pool, rows) for pool in found.pools]
        value, (plain, (low, high)) = found.value, self._for_the_set(found, influence, pools)
        counted = self.weights[rows][self.full_weights[rows] > 0].sum() * found.support
        of_the_set = for_new_data(found.metric, value, self.noise(influence, rows), counted)
        # The two errors are independent, so each side's add as squares (Zou and Donner, 2008).
        # The set's already leaves room for rare rows, so the sample's room is not added again.
        below, above = np.hypot(np.subtract(plain, value), np.subtract(of_the_set, value))
        floor, ceiling = _RANGES[found.metric.scale]
        least, most = max(value - below, floor), min(value + above, ceiling)
        return Estimate(value, low, high, float(min(least, low)), float(max(most, high)))

    def figure(self, metric: metrics.Metric, outcomes: Outcomes, rows: Any) -> Estimate | None:
        found = metrics.linearised(metric, outcomes, self.full_weights[rows])
        return self.estimate(found, rows) if found else None

    def estimate_all(self, outcomes: Outcomes) -> dict[str, Estimate]:
        found = metrics.linearise_all(outcomes, self.full_weights)
        return {name: self.estimate(metric) for name, metric in found.items()}

    def difference(self, first: Outcomes, second: Outcomes) -> dict[str, Estimate]:
        """The second model's metrics minus the first's. Sharing rows cancels most of the noise."""
        before, after = (metrics.linearise_all(each, self.full_weights) for each in (first, second))
        differences = {}
        for name, old in before.items():
            if (new := after.get(name)) is None:
                continue
            change, influence = new.value - old.value, new.influence - old.influence
            influence = influence * self.row_weights
            pools = [one | other for one, other in zip(old.pools, new.pools, strict=True)]
            margin = max(self.margins(influence, pools)[1], _ROUNDING * abs(old.value))
            wider = float(min(np.hypot(margin, self.noise(influence).margin), _NO_BOUND))
            if not (old.support and new.support):  # Such as the precision of selecting no row.
                wider = max(wider, 1.0)
            differences[name] = Estimate(
                change, change - margin, change + margin, change - wider, change + wider
            )
        return differences
