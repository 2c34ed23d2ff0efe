"""Compares rows with the training profile. Drift is a change that is both large and significant."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy  # It loads scipy.special on first use.

from estrata.columns.arrow import decode_values
from estrata.columns.kinds import Column
from estrata.evaluation.profile import ColumnProfile, Profile, bin_counts
from estrata.types import Floats

DISTRIBUTION, MISSING = "distribution", "missing"
_MIN_DISTANCE = 0.1
_MIN_SHARE = 0.05
_FALSE_ALARM_RATE = 0.01  # The limit for all columns together, by Bonferroni's correction.
_TESTS_PER_COLUMN = 24
MIN_ROWS = 500  # A sample keeps this many, however large they are.


class ColumnDrift(NamedTuple):
    """One way in which a column has changed.

    `training` and `now` are the shares of rows that are `what`, such as missing. If `what` is
    `DISTRIBUTION`, `now` is the total variation distance from the training rows.
    """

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


class RandomRows:
    """Keeps each row that it is given with the same probability, in bounded memory."""

    def __init__(self, max_rows: int, max_bytes: float = math.inf) -> None:
        self.rows = self.kept_rows = 0
        self._max_rows, self._max_bytes = max_rows, max_bytes
        self._kept: list[pa.RecordBatch] = []
        self._rate, self._bytes, self._random = 1.0, 0, np.random.default_rng(0)

    @property
    def batches(self) -> list[pa.RecordBatch]:
        """The rows kept: one batch for each schema, since files may differ in their types."""
        by_schema = collections.defaultdict(list)
        for batch in self._kept:
            by_schema[batch.schema].append(batch)
        return list(map(pa.concat_batches, by_schema.values()))

    def _keep(self, rows: pa.RecordBatch, rate: float) -> None:
        if rate < 1:
            count = self._random.binomial(len(rows), rate)
            rows = rows.take(self._random.choice(len(rows), count, False))
        if len(rows):
            rows = pa.record_batch(list(map(decode_values, rows.columns)), rows.schema.names)
            self._kept.append(rows)
            self.kept_rows, self._bytes = self.kept_rows + len(rows), self._bytes + rows.nbytes

    def add(self, rows: pa.RecordBatch, share: float = 1.0) -> None:
        """A `share` under 1 thins rows that are over-represented by its inverse."""
        self.rows += len(rows)
        self._keep(rows, self._rate * share)
        while self.kept_rows > (MIN_ROWS if self._bytes > self._max_bytes else self._max_rows):
            batches, self._kept, self.kept_rows, self._bytes = self.batches, [], 0, 0
            self._rate /= 2
            for batch in batches:
                self._keep(batch, 0.5)


def key_units(key: Column | None, rows: pa.Table) -> Any:
    """Returns a group id per row, or None. Rows that share a key are not independent."""
    if not key or key.name not in rows.schema.names:
        return None
    keys = rows[key.name].combine_chunks()
    return np.where(keys.is_null(), -1 - np.arange(len(keys)), key.levels(keys))


class ObservedColumn(NamedTuple):
    """The shares of new rows in each bin of a profile, and outside its known values."""

    column: Column
    profile: ColumnProfile
    bins: Floats
    unseen: float


def observe(
    columns: Sequence[Column], profile: Profile, rows: pa.Table, weights: Floats
) -> list[ObservedColumn]:
    """Counts the rows' values in each column that the profile has."""
    observed, shares = [], weights / weights.sum()
    for column in columns:
        if training := profile.get(column.name):
            values, unseen = rows.column(column.name), 0.0
            if training.known is not None:
                unseen = float(shares @ training.is_out_of_domain(column, values))
            bins = bin_counts(column, values, training.cuts, shares)
            observed.append(ObservedColumn(column, training, bins, unseen))
    return observed


def _likelihood_ratio(before: Floats, rows_before: float, now: Floats, rows_now: float) -> float:
    """Tests whether each pair of shares is equal, and returns the largest log-likelihood ratio.

    If they are equal, Chernoff's bound says that a ratio exceeds t with probability at most about
    2 exp(-t). Unlike a chi-squared test, this also holds for few rows and for empty bins.
    """

    def log_likelihood(share: Floats) -> Floats:
        share = np.clip(share, 0, 1)
        return scipy.special.xlogy(share, share) + scipy.special.xlogy(1 - share, 1 - share)

    rows = rows_before + rows_now
    pooled = (before * rows_before + now * rows_now) / rows
    ratios = (
        rows_before * log_likelihood(before)
        + rows_now * log_likelihood(now)
        - rows * log_likelihood(pooled)
    )
    return float(np.max(ratios))


def _tested_shares(column: Column, bins: Floats) -> Floats:
    if column.has_ordered_bins:
        return np.concatenate([bins, np.cumsum(bins[1:])])
    # The named values were the commonest in training partly by luck, so the last bin, which holds
    # all other values, always grows in new rows.
    return bins[:-1]


def _column_drifts(
    new: ObservedColumn, rows: float, independence: float, critical_ratio: float
) -> Iterator[ColumnDrift]:
    column, counts = new.column, np.array(new.profile.counts)
    training = counts / counts.sum()

    def is_significant(before: Floats, now: Floats) -> bool:
        ratio = _likelihood_ratio(before, counts.sum() * independence, now, rows * independence)
        return ratio > critical_ratio

    missing = ColumnDrift(column.name, MISSING, float(training[0]), float(new.bins[0]))
    unseen = ColumnDrift(
        column.name, column.out_of_domain_word, new.profile.strange_share, new.unseen
    )
    for change, size in (missing, missing.size), (unseen, unseen.now - unseen.training):
        if size >= _MIN_SHARE and is_significant(np.array(change.training), np.array(change.now)):
            yield change
    distance = float(np.abs(training - new.bins).sum() / 2)
    if distance >= _MIN_DISTANCE and is_significant(
        _tested_shares(column, training), _tested_shares(column, new.bins)
    ):
        yield ColumnDrift(column.name, DISTRIBUTION, 0.0, distance)


def _effective_size(weights: Any) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


def detect(
    observed: Sequence[ObservedColumn], weights: Floats, units: Any = None
) -> list[ColumnDrift]:
    """Returns every drift in the observed columns, the largest first.

    Rows with equal `units` count as one row. The training rows are assumed to repeat as often.
    """
    rows, independence = _effective_size(weights), 1.0
    if units is not None:
        unit_weights = np.bincount(np.unique(units, return_inverse=True)[1], weights)
        independence = _effective_size(unit_weights) / rows
    critical_ratio = math.log(2 * _TESTS_PER_COLUMN * max(len(observed), 1) / _FALSE_ALARM_RATE)
    drifts: list[ColumnDrift] = []
    for new in observed:
        drifts += _column_drifts(new, rows, independence, critical_ratio)
    return sorted(drifts, key=lambda change: -change.size)


def distances(drifts: Sequence[ColumnDrift]) -> dict[str, float]:
    """Returns a result's `drift`: the distance of each column that is distributed differently."""
    return {each.column: each.now for each in drifts if each.what == DISTRIBUTION}


def one_per_column(drifts: Sequence[ColumnDrift]) -> list[ColumnDrift]:
    """Keeps one drift for each column. Missing or unseen values explain more than a distance."""
    by_column: dict[str, ColumnDrift] = {}
    for change in sorted(drifts, key=lambda change: change.what == DISTRIBUTION):
        by_column.setdefault(change.column, change)
    return sorted(by_column.values(), key=lambda change: -change.size)
