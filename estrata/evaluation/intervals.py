"""The 95% interval for new data: other rows from the source that gave the evaluation set."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads scipy.special on first use.

from estrata.evaluation.metrics import Metric
from estrata.types import Floats

Bounds = tuple[float, float]
_WIDEST = 50.0  # In the logarithm. It stands for no bound, which JSON cannot hold.


class Noise(NamedTuple):
    """How a figure varies from one evaluation set to the next."""

    error: float
    skew: float = 0.0
    freedom: float = np.inf

    @classmethod
    def of(cls, pulls: Floats, shares: Floats | float = 1.0) -> "Noise":
        """From how far each independent unit pulls the figure.

        A sampled unit may stand for several, each with that share of its pull.
        """
        count, largest = len(pulls), np.abs(pulls).max(initial=0)
        if count < 2 or not np.isfinite(largest):
            return cls(np.inf)
        pulls = pulls / (largest or 1)
        squares = shares * pulls**2
        if not (total := squares.sum()):
            return cls(0.0)
        # A variance that a few units dominate is itself uncertain (Satterthwaite, 1946).
        freedom = min(count - 1, 3 * total**2 / (shares * squares**2).sum())
        skew = (shares * squares * pulls).sum() / total**1.5
        return cls(largest * np.sqrt(total * count / (count - 1)), skew, freedom)

    @classmethod
    def of_jackknife(cls, values_without: Floats) -> "Noise":
        """Kott, "The delete-a-group jackknife" (2001)."""
        count = len(values_without)
        return cls.of((values_without.mean() - values_without) * (count - 1) / count)

    @property
    def quantile(self) -> float:
        return float(scipy.special.stdtrit(self.freedom, 0.975))

    @property
    def margin(self) -> float:
        return self.quantile * self.error

    def stretched(self, skew: float) -> float:
        """The margin towards which a figure is skewed (Hall, "The Bootstrap and Edgeworth
        Expansion", 1992). A set that lacks the rare large values has a small spread too.
        """
        quantile = self.quantile
        return (quantile + max(skew, 0) * (2 * quantile**2 + 1) / 6) * self.error


def wilson(value: float, squared_z_over_n: float) -> Bounds:
    if np.isinf(squared_z_over_n):
        return 0.0, 1.0
    spread = max(value * (1 - value), 0)
    centre = value + squared_z_over_n / 2
    half = np.sqrt(squared_z_over_n * spread + squared_z_over_n**2 / 4)
    low, high = (centre - half) / (1 + squared_z_over_n), (centre + half) / (1 + squared_z_over_n)
    return float(np.clip(low, 0, value)), float(np.clip(high, value, max(value, 1)))


def in_logarithm(metric: Metric, value: float, down: float, up: float) -> Bounds:
    """Margins below and above a loss, applied to its logarithm. One minus R² is such a loss."""
    loss = value if metric.scale == "positive" else 1 - value
    if loss <= 0:
        return value, value
    least, most = loss * np.exp(np.clip([-down / loss, up / loss], -_WIDEST, _WIDEST))
    if metric.scale == "positive":
        return float(least), float(most)
    return float(value - (most - loss)), float(value + (loss - least))


def for_new_data(metric: Metric, value: float, noise: Noise, rows: float) -> Bounds:
    """`rows` is how many the metric rests on, which is all that a flawless figure has to go by."""
    if metric.scale == "proportion":
        # Wilson's, at the number of rows that would give this margin (Kott and Carr, 1997).
        if (spread := value * (1 - value)) > 1e-12:
            # It allows for a binomial's skew already.
            skew = noise.skew - (1 - 2 * value) * min(noise.error, 1) / spread
            down, up = noise.stretched(-skew), noise.stretched(skew)
            return wilson(value, down**2 / spread)[0], wilson(value, up**2 / spread)[1]
        return wilson(value, 3.84 / rows if rows else np.inf)
    skew = noise.skew if metric.scale == "positive" else -noise.skew
    low, high = in_logarithm(metric, value, noise.margin, noise.stretched(skew))
    # By the rule of three (Jovanovic and Levy, 1997), a flawless set may lack three wrong answers.
    return low, max(high, value + 3 * metric.miss / rows)
