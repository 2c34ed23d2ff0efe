"""The stratified variance, against every sample that could be drawn."""

import doctest
import itertools

import numpy as np
import pytest
import scipy.stats

from estrata.evaluation import stratified

FIRST, SECOND = [1.0, 4.0, 2.0, 9.0, 3.0, 0.5], [20.0, -7.0, 11.0, 5.0]


@pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [1, 3], [2, 2]])
def test_its_mean_over_every_sample_is_the_variance_of_their_totals(sizes):
    """Four rows of the first stratum, in groups of `sizes`, and two of the second."""
    strata = np.array([0] * len(sizes) + [1, 1])
    weights, all_sizes = np.array([6 / 4, 4 / 2])[strata], np.array([*sizes, 1, 1])
    totals, variances = [], []
    samples = itertools.product(itertools.permutations(FIRST, 4), itertools.combinations(SECOND, 2))
    for first, second in samples:
        means = [group.mean() for group in np.split(np.array(first), np.cumsum(sizes)[:-1])]
        totals.append(6 * np.mean(first) + 4 * np.mean(second))
        found, _ = stratified.variance(np.r_[means, second], strata, weights, sizes=all_sizes)
        variances.append(found)
    assert np.mean(variances) == pytest.approx(np.var(totals))


def test_two_strata_of_a_huge_set_give_the_interval_of_welch():
    strata = np.repeat([0, 1], [6, 4])
    weights = 1e12 / np.bincount(strata)[strata]
    found = stratified.variance(np.r_[FIRST, SECOND] / 1e12, strata, weights)
    low, high = scipy.stats.ttest_ind(FIRST, SECOND, equal_var=False).confidence_interval()
    assert stratified.margin(*found) == pytest.approx((high - low) / 2)


def test_a_sample_of_every_row_has_no_margin():
    strata, weights = np.zeros(6, int), np.ones(6)
    assert stratified.margin(*stratified.variance(np.array(FIRST), strata, weights)) == 0
    assert stratified.missed_rows_margin(9.0, weights) == 0


def test_the_example_holds():
    assert doctest.testmod(stratified) == (0, 1)
