"""The 95% margin of an estimate from a stratified sample.

A metric's error is close to that of the weighted total `sum(weights * influence)`, where a row's
influence is the metric's derivative with respect to that row's weight.

Each entry of the arrays here is one drawn row. With `sizes`, it is a random group of that many rows
from one stratum, and its influence is their mean.
"""

import numpy as np
import scipy  # It loads scipy.special on first use.
from numpy.typing import NDArray

from estrata.types import Floats

Z_SQUARED = 3.84  # The square of 1.96, the normal quantile of a 95% interval.
MISSED_ROWS = 2
# Missed rows add up to at most `_REACH` times a sample's largest surprise. A small sample shows
# little of the tail, so it gets `_SMALL_SAMPLE_REACH / draws`. Both come from simulation.
_REACH, _SMALL_SAMPLE_REACH = 6, 30_000
_ROUNDING = 1e-12  # A stratum whose spread is under this share of the largest influence has none.


def variance(
    influence: Floats,
    strata: NDArray[np.integer],
    weights: Floats,
    *,
    sizes: Floats | float = 1.0,
    part_weights: Floats | float = 1.0,
) -> tuple[float, float]:
    """Returns the variance of a weighted total, and its degrees of freedom.

    A stratum of N rows, of which n were drawn in k entries, adds `v = (1 - n / N) * n * s²`, where
    s² is the variance of one row's `weight * influence`. The degrees of freedom are
    `sum(v)² / sum(v² / (k - 1))`. See Cochran, Sampling Techniques (1977), equations 5.12 and 5.16,
    and for groups, Wolter, Introduction to Variance Estimation, chapter 2.

    Args:
        influence: [entries].
        strata: [entries], numbered from 0 with no gap.
        weights: [entries], how many rows of the whole set each drawn row stands for.
        sizes: [entries], the rows in each entry.
        part_weights: [entries], if the sample was drawn from a random part of the set: how many
            rows each row of that part stands for. The strata's sizes are then estimates too, which
            adds a term (compare Cochran's 12.24).

    Example:
        >>> variance(np.array([1.0, 3.0]), np.array([0, 0]), np.array([2.0, 2.0]))
        (8.0, 1.0)
    """

    def by_stratum(values: Floats | float) -> Floats:
        return np.bincount(strata, np.broadcast_to(sizes * values, strata.shape)).astype(float)

    terms, entries = weights * influence, np.bincount(strata)
    drawn, rows, totals = by_stratum(1.0), by_stratum(weights), by_stratum(terms)
    # One entry shows no spread about its own mean; its spread about zero errs on the wide side.
    centres = np.where(entries > 1, totals / drawn, 0)
    freedom = np.maximum(entries - 1, 1)
    spreads = by_stratum((terms - centres[strata]) ** 2) / freedom
    variances = np.maximum(1 - drawn / rows, 0) * drawn * spreads
    from_part = float(by_stratum(weights * (part_weights - 1)) @ (totals / rows) ** 2)
    if not variances.any():
        return from_part, np.inf
    total = float(variances.sum()) + from_part
    return total, float(1 / ((variances / total) ** 2 / freedom).sum())


def margin(variance: float, freedom: float) -> float:
    """Returns the 95% margin of error, by Student's t."""
    return float(scipy.special.stdtrit(freedom, 0.975) * np.sqrt(variance))


def unseen_per_row(weights: Floats, sizes: Floats | float = 1.0) -> float:
    """Returns how many undrawn rows a drawn row stands for: the full set's mean `weight - 1`."""
    rows = sizes * weights
    return float(rows @ (weights - 1) / (rows.sum() or 1))


def missed_rows_margin(largest: float, weights: Floats, sizes: Floats | float = 1.0) -> float:
    """Returns how far two typical rows, each with the `largest` influence, would move the total.

    A stratum that happened to show no extreme row adds little variance, though it may hide one. So
    an interval's half width is `hypot(margin, missed_rows_margin)`.
    """
    return MISSED_ROWS * largest * unseen_per_row(weights, sizes)


def missed_rows_limit(
    influence: Floats, strata: NDArray[np.integer], weights: Floats, sizes: Floats | float = 1.0
) -> float:
    """Returns the most that `missed_rows_margin` needs to be, given what the sample has shown.

    That margin puts the hardest rows among the easiest. A large sample whose rows all lie near
    their strata's means is evidence against it, so the limit is a multiple of the largest surprise:
    the most that one entry's distance from its stratum's mean moved the total. Strata that show no
    spread at all, as when none of their rows is an error, give no evidence and keep their share.
    """
    sizes = np.broadcast_to(sizes, weights.shape)
    means = np.bincount(strata, sizes * influence)[strata] / np.bincount(strata, sizes)[strata]
    distances, largest = np.abs(influence - means), np.abs(influence[weights > 1]).max(initial=0)
    surprise = ((weights - 1) * sizes * distances).max(initial=0)
    has_spread = np.bincount(strata, distances > _ROUNDING * largest)[strata] > 0
    rows = sizes * weights
    unseen = rows @ np.where(has_spread, 0, weights - 1) / (rows.sum() or 1)
    reach = max(_REACH, _SMALL_SAMPLE_REACH / (sizes.sum() or 1))
    return float(max(reach * surprise, MISSED_ROWS * largest * unseen))


def margin_of_files(
    influence: Floats, strata: NDArray[np.integer], weights: Floats, sizes: Floats
) -> float:
    """Returns the 95% margin, with missed rows, if each entry is one of a stratum's few files."""
    standard = margin(*variance(influence, strata, weights, sizes=sizes))
    largest = np.abs(influence[weights > 1]).max(initial=0)  # In subsampled strata only.
    missed = missed_rows_margin(largest, weights, sizes)
    limit = missed_rows_limit(influence, strata, weights, sizes)
    return float(np.hypot(standard, min(missed, limit)))
