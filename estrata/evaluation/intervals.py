"""95% intervals for a metric on new data, meaning other rows from the evaluation set's source."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads scipy.special on first use.

from estrata.evaluation.metric_types import Metric
from estrata.evaluation.stratified import Z_SQUARED
from estrata.types import Floats

Bounds = tuple[float, float]
_MAX_LOG_MARGIN = 50.0  # JSON cannot hold an infinite bound.
# A logarithm moves a bound by z²/2 times the relative error, and Hall's term by (2z² + 1)/6 times
# the skew. This is the skew that does as much as a relative error of 1.
_LOG_SKEW = 3 * Z_SQUARED / (2 * Z_SQUARED + 1)


class Noise(NamedTuple):
    """A metric's standard error between evaluation sets, its skewness and degrees of freedom."""

    error: float
    skew: float = 0.0
    freedom: float = np.inf

    @classmethod
    def from_influences(cls, influences: Floats, shares: Floats | float = 1.0) -> "Noise":
        """Estimates a metric's noise from how much each independent unit moves it.

        A sampled unit may stand for several units, each with `shares` of its influence.
        """
        count, largest = len(influences), np.abs(influences).max(initial=0)
        if count < 2 or not np.isfinite(largest):
            return cls(np.inf)
        influences = influences / (largest or 1)
        squares = shares * influences**2
        if not (total := squares.sum()):
            return cls(0.0)
        # A variance that a few units dominate is itself uncertain (Satterthwaite, 1946).
        freedom = min(count - 1, 3 * total**2 / (shares * squares**2).sum())
        skew = (shares * squares * influences).sum() / total**1.5
        return cls(largest * np.sqrt(total * count / (count - 1)), skew, freedom)

    @classmethod
    def from_jackknife(cls, values_without: Floats) -> "Noise":
        """Estimates the noise from the metric without each bucket (Kott's jackknife, 2001)."""
        count = len(values_without)
        return cls.from_influences((values_without.mean() - values_without) * (count - 1) / count)

    def margin(self, skew: float = 0.0) -> float:
        """Returns the 95% margin of error on the side towards which the noise has this `skew`.

        A positive skew widens it, because a set that lacks the rare large values also understates
        their spread (Hall, "The Bootstrap and Edgeworth Expansion", 1992).
        """
        quantile = float(scipy.special.stdtrit(self.freedom, 0.975))
        return (quantile + max(skew, 0) * (2 * quantile**2 + 1) / 6) * self.error


def wilson(value: float, squared_z_over_n: float) -> Bounds:
    """Wilson's score interval for a proportion."""
    if np.isinf(squared_z_over_n):
        return 0.0, 1.0
    spread = max(value * (1 - value), 0)
    centre = value + squared_z_over_n / 2
    half = np.sqrt(squared_z_over_n * spread + squared_z_over_n**2 / 4)
    low, high = (centre - half) / (1 + squared_z_over_n), (centre + half) / (1 + squared_z_over_n)
    return float(np.clip(low, 0, value)), float(np.clip(high, value, max(value, 1)))


def log_interval(metric: Metric, value: float, down: float, up: float) -> Bounds:
    """Applies the margins `down` and `up` to the logarithm of a loss, or of 1 - R²."""
    loss = value if metric.scale == "positive" else 1 - value
    if loss <= 0:  # A perfect score has no margin. A ratio of totals may be negative.
        return (value - down, value + up) if loss else (value, value)
    low, high = loss * np.exp(np.clip([-down / loss, up / loss], -_MAX_LOG_MARGIN, _MAX_LOG_MARGIN))
    if metric.scale == "positive":
        return float(low), float(high)
    return float(value - (high - loss)), float(value + (loss - low))


def new_data_interval(metric: Metric, value: float, noise: Noise, rows: float) -> Bounds:
    """Returns the interval for new data. A perfect score has no noise, so `rows` sets its width."""
    if metric.scale == "proportion":
        # Wilson's interval, at the sample size that would give this margin (Kott and Carr, 1997).
        if (spread := value * (1 - value)) > 1e-12:
            # Wilson's interval already allows for a binomial's skew, so subtract that.
            skew = noise.skew - (1 - 2 * value) * min(noise.error, 1) / spread
            down, up = noise.margin(-skew), noise.margin(skew)
            return wilson(value, down**2 / spread)[0], wilson(value, up**2 / spread)[1]
        return wilson(value, Z_SQUARED / rows if rows else np.inf)
    skew = noise.skew if metric.scale == "positive" else -noise.skew
    # The logarithm already allows for some skew, so subtract that.
    loss = value if metric.scale == "positive" else 1 - value
    allowed = min(_LOG_SKEW * noise.error / loss, 1) if loss > 0 else 0
    down, up = noise.margin(-skew - allowed), noise.margin(skew - allowed)
    low, high = log_interval(metric, value, down, up)
    # By the rule of three (Jovanovic and Levy, 1997), a perfect score may hide three errors.
    return low, max(high, value + 3 * metric.min_error_loss / rows)
