"""Metrics that are a mean over groups of rows, such as each query's NDCG."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from estrata.evaluation import ranking
from estrata.evaluation.classification import Binary, is_positive, positive_probabilities
from estrata.evaluation.jackknife import Buckets, leave_one_out, safe_divide, segment_sum
from estrata.evaluation.metric_types import Metric
from estrata.evaluation.task import Outcomes
from estrata.sampling.group_ids import NO_GROUP
from estrata.types import Floats

_NAMES = ("auc", "ndcg", "recall", "mrr")


@dataclasses.dataclass(frozen=True)
class GroupTotals:
    """Sums over the groups that each metric counts, as [metrics, 3, buckets].

    The three are the weighted metric, the weights, and the groups' mean row weights.
    """

    sums: Floats
    # Each row's part in the first two sums, as [metrics, 2, rows]. Kept only for `influence`.
    terms: Floats | None = None

    def __add__(self, other: "GroupTotals") -> "GroupTotals":
        return GroupTotals(self.sums + other.sums)


def _rank(outcomes: Outcomes) -> tuple[ranking.Ranking, Floats]:
    """Returns the ranking, and its metrics as [metrics, groups] with NaN where one is undefined."""
    assert outcomes.groups is not None
    if isinstance(outcomes.task, Binary):
        scores, grades = positive_probabilities(outcomes), is_positive(outcomes).astype(float)
    else:
        scores, grades = outcomes.predicted[:, 0], outcomes.truth[:, 0]
    # With no relevant row, the rows that have no group count in no metric.
    ranked = ranking.rank(outcomes.groups, scores, grades * (outcomes.groups != NO_GROUP))
    return ranked, np.stack([ranked.metrics[name] for name in _NAMES])


@dataclasses.dataclass(frozen=True)
class GroupMetric(Metric):
    """The mean of one of `ranking.rank`'s metrics, over the groups for which it is defined.

    A group counts by the mean of its rows' weights, or for AUC by their sum. Totals add up only if
    no group is divided between them.
    """

    of: str

    needs_groups = True

    @property
    def totals_key(self) -> Hashable:
        return GroupMetric

    def totals(self, outcomes: Outcomes, weights: Floats, buckets: Buckets) -> GroupTotals:
        (groups, sizes, _), values = _rank(outcomes)
        is_counted = ~np.isnan(values)
        shares = is_counted * np.stack([sizes if name == "auc" else sizes**0 for name in _NAMES])
        terms = np.stack([np.where(is_counted, values, 0) * shares, shares, is_counted], 1)
        if outcomes.truth.min() < 0:  # Then the labels are not grades of relevance.
            terms[:] = np.nan
        bucket_of_group = np.zeros(len(sizes), np.intp)
        bucket_of_group[groups] = buckets.indices
        mean_weights = segment_sum(groups, weights) / sizes
        sums = Buckets(bucket_of_group, buckets.number).sums(terms * mean_weights)
        by_row = (terms[:, :2] / sizes)[..., groups] if buckets.number == 1 else None
        return GroupTotals(sums, by_row)

    def _sums(self, totals: GroupTotals) -> Floats:
        return np.asarray(totals.sums[_NAMES.index(self.of)])

    def value(self, totals: GroupTotals) -> float:
        numerator, denominator, _ = self._sums(totals).sum(1)
        return float(np.minimum(safe_divide(numerator, denominator, np.nan), 1))

    def values_without(self, totals: GroupTotals) -> Floats:
        numerator, denominator, _ = leave_one_out(self._sums(totals))
        return safe_divide(numerator, denominator, np.nan)

    def influence(self, outcomes: Outcomes, totals: GroupTotals) -> Floats:
        assert totals.terms is not None
        numerator, denominator = totals.terms[_NAMES.index(self.of)]
        return safe_divide(
            numerator - self.value(totals) * denominator, self._sums(totals)[1].sum()
        )

    def support(self, totals: GroupTotals, weight: float) -> float:
        """Counts groups, not rows."""
        return float(self._sums(totals)[2].sum() / weight)
