"""Quantiles of a label: their loss, their order, and their calibration.

They are [..., rows, labels, levels] throughout, with the levels ascending.
"""

from collections.abc import Sequence

import numpy as np

from estrata.process.lazy import tf
from estrata.types import Floats, Tensor

# In the label's standard deviations. It is all that a lone quantile has for a band.
_NARROWEST_BAND = 0.01


def level_name(level: float) -> str:
    return np.format_float_positional(level)


def output_name(level: float) -> str:
    return f"quantile_{level_name(level)}"


def pinball(errors: Tensor, levels: Tensor) -> Tensor:
    """Of the truth minus each quantile, in NumPy or TensorFlow (Koenker and Bassett, 1978)."""
    return abs(errors) / 2 + errors * (levels - 0.5)


def of_rows(truth: Floats, weights: Floats, levels: Sequence[float]) -> Floats:
    """[labels, levels]: the constants with the least pinball loss."""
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
    """[labels, levels]: how many bands' widths to move each by, to have its share of these rows.

    This is conformalized quantile regression (Romano, Patterson and Candès, 2019), for each level
    on its own. The model must not have learnt from the rows.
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
