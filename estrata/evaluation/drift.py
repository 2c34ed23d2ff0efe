"""Compares rows with the training profile. A change counts if it is large and cannot be chance."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy  # It loads scipy.special on first use.

from estrata.columns.kinds import Column
from estrata.evaluation.profile import ColumnProfile, Profile, bin_counts
from estrata.types import Floats

DISTRIBUTION, MISSING = "distribution", "missing"
_LEAST_DISTANCE = 0.1
_LEAST_SHARE = 0.05
_FALSE_ALARMS = 0.01  # The most, for a whole table however wide, by Bonferroni's inequality.
_TESTS_PER_COLUMN = 24


class ColumnDrift(NamedTuple):
    """Shares of rows. For a distribution, `now` is the total variation distance."""

    column: str
    what: str
    training: float
    now: float

    @property
    def size(self) -> float:
        return abs(self.now - self.training)

    @property
    def description(self) -> str:
        if self.what == DISTRIBUTION:
            return f"distributed differently: {self.now:.0%} of rows have moved"
        return f"{self.what} in {self.now:.0%} of rows, against {self.training:.0%} in training"

    def __str__(self) -> str:
        return f"{self.column!r} is {self.description}"


class ObservedColumn(NamedTuple):
    """One column of the new rows, as shares of them."""

    column: Column
    profile: ColumnProfile
    bins: Floats
    unseen: float


def observe(
    columns: Sequence[Column], profile: Profile, rows: pa.Table, weights: Floats
) -> list[ObservedColumn]:
    found, shares = [], weights / weights.sum()
    for column in columns:
        if outline := profile.get(column.name):
            values, strange = rows.column(column.name), 0.0
            if outline.known is not None:
                strange = float(shares @ outline.is_strange(column, values))
            bins = bin_counts(column, values, outline.cuts, shares)
            found.append(ObservedColumn(column, outline, bins, strange))
    return found


def _surprise(before: Floats, rows_before: float, now: Floats, rows_now: float) -> float:
    """The largest log-likelihood ratio of "two shares differ" to "they are one share".

    By Chernoff's bound, chance takes one such ratio over t about 2 exp(-t) of the time at most.
    Unlike a chi-squared test, that holds for a handful of rows and for empty bins too.
    """

    def fit(share: Floats) -> Floats:
        share = np.clip(share, 0, 1)
        return scipy.special.xlogy(share, share) + scipy.special.xlogy(1 - share, 1 - share)

    rows = rows_before + rows_now
    pooled = (before * rows_before + now * rows_now) / rows
    ratios = rows_before * fit(before) + rows_now * fit(now) - rows * fit(pooled)
    return float(np.max(ratios))


def _telling_shares(column: Column, bins: Floats) -> Floats:
    if column.has_ordered_bins:
        return np.concatenate([bins, np.cumsum(bins[1:])])
    # The commonest values were picked for their luck in training, so "the rest" always grows.
    return bins[:-1]


def _changes_of(
    seen: ObservedColumn, rows: float, independence: float, bar: float
) -> Iterator[ColumnDrift]:
    column, counts = seen.column, np.array(seen.profile.counts)
    training = counts / counts.sum()

    def is_real(before: Floats, now: Floats) -> bool:
        return _surprise(before, counts.sum() * independence, now, rows * independence) > bar

    missing = ColumnDrift(column.name, MISSING, float(training[0]), float(seen.bins[0]))
    strange = ColumnDrift(
        column.name, column.out_of_domain_word, seen.profile.strange_share, seen.unseen
    )
    for change, size in (missing, missing.size), (strange, strange.now - strange.training):
        if size >= _LEAST_SHARE and is_real(np.array(change.training), np.array(change.now)):
            yield change
    distance = float(np.abs(training - seen.bins).sum() / 2)
    if distance >= _LEAST_DISTANCE and is_real(
        _telling_shares(column, training), _telling_shares(column, seen.bins)
    ):
        yield ColumnDrift(column.name, DISTRIBUTION, 0.0, distance)


def _effective(weights: Any) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


def detect(
    observed: Sequence[ObservedColumn], weights: Floats, units: Any = None
) -> list[ColumnDrift]:
    """The largest first. Rows with equal `units` count as one, as do their like in training."""
    rows, independence = _effective(weights), 1.0
    if units is not None:
        of_units = np.bincount(np.unique(units, return_inverse=True)[1], weights)
        independence = _effective(of_units) / rows
    bar = math.log(2 * _TESTS_PER_COLUMN * max(len(observed), 1) / _FALSE_ALARMS)
    found = [change for seen in observed for change in _changes_of(seen, rows, independence, bar)]
    return sorted(found, key=lambda change: -change.size)


def one_for_each_column(found: Sequence[ColumnDrift]) -> list[ColumnDrift]:
    """Missing or strange values say more than the distance that they cause."""
    telling: dict[str, ColumnDrift] = {}
    for change in sorted(found, key=lambda change: change.what == DISTRIBUTION):
        telling.setdefault(change.column, change)
    return sorted(telling.values(), key=lambda change: -change.size)
