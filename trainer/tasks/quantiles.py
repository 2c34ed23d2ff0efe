"""Quantiles of a label: their baseline, their order, and their calibration.

Tensors of quantiles are [..., rows, labels, levels] throughout, with the levels ascending.
"""

from collections.abc import Sequence

import numpy as np

from estrata.process.lazy import tf
from estrata.types import Floats, Tensor

# In standard deviations of the label. With one quantile only, this is the band's whole width.
_NARROWEST_BAND = 0.01


def of_rows(truth: Floats, weights: Floats, levels: Sequence[float]) -> Floats:
    """[labels, levels] weighted quantiles of the labels: the constants of least pinball loss."""
    found = []
    for values in truth.T:
        order = np.argsort(values)
        totals = np.cumsum(weights[order])
        found.append(values[order][np.searchsorted(totals, np.multiply(levels, totals[-1]))])
    return np.array(found)


def uncrossed(quantiles: Tensor) -> Tensor:
    """Sorting never raises the loss (Chernozhukov, Fernández-Val and Galichon, 2010)."""
    return tf.sort(quantiles, -1)


def _bands(quantiles: Tensor, scale: Floats) -> Tensor:
    return quantiles[..., -1:] - quantiles[..., :1] + _NARROWEST_BAND * scale[:, None]


def shifts(
    quantiles: Tensor, truth: Tensor, weights: Tensor, levels: Sequence[float], scale: Floats
) -> Tensor:
    """[labels, levels] shifts, in band widths, that put each level's share of the rows below it.

    This is conformalized quantile regression (Romano, Patterson and Candès, 2019), for each level
    on its own. The model must not have been trained on the rows.
    """
    misses = tf.transpose((truth[..., None] - quantiles) / _bands(quantiles, scale), [1, 2, 0])
    order, weights = tf.argsort(misses), tf.cast(weights, tf.float64)
    totals, whole = tf.cumsum(tf.gather(weights, order), -1), tf.reduce_sum(weights)
    # A new row falls below the k-th of n with a chance of k / (n + 1); the nearest k is taken.
    one_row = tf.math.divide_no_nan(tf.reduce_sum(weights**2), whole)
    wanted = np.array(levels)[:, None] * (whole + one_row) - one_row / 2
    wanted = tf.clip_by_value(wanted, whole * 1e-9, whole * (1 - 1e-9))
    places = tf.reduce_sum(tf.cast(totals < wanted, tf.int32), -1)
    found = tf.gather(misses, tf.gather(order, places, batch_dims=2), batch_dims=2)
    return found * tf.sign(whole)


def shifted(quantiles: Tensor, by: Tensor, scale: Floats) -> Tensor:
    return uncrossed(quantiles + by * _bands(quantiles, scale))
