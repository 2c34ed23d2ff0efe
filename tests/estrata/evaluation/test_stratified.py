"""The stratified variance, against every sample that could be drawn."""

import doctest
import functools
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


def simulate_files(values, sizes, draws=400):
    """Returns each draw's error and margin, with every stratum's rows in four files."""
    random, found = np.random.default_rng(0), []
    strata = np.repeat(np.arange(len(sizes)), 4)
    weights = np.divide([len(each) for each in values], sizes)[strata]
    file_rows = np.array(sizes)[strata] / 4
    for _ in range(draws):
        drawn = map(functools.partial(random.choice, replace=False), values, sizes)
        means = np.concatenate([each.reshape(4, -1).mean(1) for each in drawn])
        margin = stratified.margin_of_files(means, strata, weights, file_rows)
        found.append([means @ (weights * file_rows) - sum(map(np.sum, values)), margin])
    return np.transpose(found)


def test_strata_that_explain_a_loss_give_a_narrow_margin():
    random, levels = np.random.default_rng(0), 2.0 ** np.arange(-8, 4)
    values = [level * random.uniform(1, 2, int(300 / level**0.9)) for level in levels]
    sizes = [4 * int(min(0.9 * len(each), 600) / 4) for each in values]
    errors, margins = simulate_files(values, sizes)
    assert np.mean(np.abs(errors) <= margins) >= 0.93 and margins.mean() < 3 * errors.std()


def test_errors_that_a_flawless_stratum_may_hide_are_still_covered():
    easy, hard = 1.0 * (np.arange(200_000) < 40), 1.0 * (np.arange(2100) % 2)
    errors, margins = simulate_files([easy, hard], [4000, 2000])
    assert np.mean(np.abs(errors) <= margins) >= 0.93
