"""Quantiles of a label: their baseline, their order, and their calibration.

Tensors of quantiles are [..., rows, labels, levels] throughout, with the levels ascending.
"""

from collections.abc import Sequence

import numpy as np

from estrata.process.lazy import tf
from estrata.types import Floats, Tensor

# Added to the band from lowest to highest quantile, in standard deviations of the label.
_NARROWEST_BAND = 0.01


def weighted_quantiles(truth: Floats, weights: Floats, levels: Sequence[float]) -> Floats:
    """Returns the labels' [labels, levels] quantiles: the constants of least pinball loss."""
    by_label = []
    for values in truth.T:
        order = np.argsort(values)
        totals = np.cumsum(weights[order])
        by_label.append(values[order][np.searchsorted(totals, np.multiply(levels, totals[-1]))])
    return np.array(by_label)


def uncrossed(quantiles: Tensor) -> Tensor:
    """Sorts the levels, which never raises the loss (Chernozhukov et al., 2010)."""
    return tf.sort(quantiles, -1)


def _bands(quantiles: Tensor, scale: Floats) -> Tensor:
    return quantiles[..., -1:] - quantiles[..., :1] + _NARROWEST_BAND * scale[:, None]


def shifts(
    quantiles: Tensor, truth: Tensor, weights: Tensor, levels: Sequence[float], scale: Floats
) -> Tensor:
    """Returns [labels, levels] shifts, in band widths, that give each quantile its coverage.

    This is conformalized quantile regression (Romano, Patterson and Candès, 2019), for each level
    on its own. The model must not have been trained on the rows.
    """
    residuals = tf.transpose((truth[..., None] - quantiles) / _bands(quantiles, scale), [1, 2, 0])
    order, weights = tf.argsort(residuals), tf.cast(weights, tf.float64)
    cumulative, total_weight = tf.cumsum(tf.gather(weights, order), -1), tf.reduce_sum(weights)
    # A new row falls below the k-th of n with a chance of k / (n + 1); the nearest k is taken.
    row_weight = tf.math.divide_no_nan(tf.reduce_sum(weights**2), total_weight)
    wanted = np.array(levels)[:, None] * (total_weight + row_weight) - row_weight / 2
    wanted = tf.clip_by_value(wanted, total_weight * 1e-9, total_weight * (1 - 1e-9))
    ranks = tf.reduce_sum(tf.cast(cumulative < wanted, tf.int32), -1)
    chosen = tf.gather(residuals, tf.gather(order, ranks, batch_dims=2), batch_dims=2)
    return chosen * tf.sign(total_weight)  # No shift if the rows have no weight.


def shifted(quantiles: Tensor, by: Tensor, scale: Floats) -> Tensor:
    return uncrossed(quantiles + by * _bands(quantiles, scale))
