"""Fits the blend of networks and trees on their out-of-fold outputs. Pure NumPy."""

from collections.abc import Callable

import numpy as np

from estrata.sampling.boosting import Derivatives
from estrata.types import Reals

# Without an upper bound, perfectly predicted rows would drive the scale to infinity.
_SCALE_RANGE = (0.05, 1.25)
_BISECTIONS = 10


def _minimise(gradient: Callable[[float], float], low: float, high: float) -> float:
    """Finds the minimum of a convex function by bisection on its gradient."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if gradient(middle) > 0 else (middle, high)
    return (low + high) / 2


def blend(
    networks: Reals, trees: Reals | None, derivatives: Derivatives, weights: Reals
) -> tuple[float, float]:
    """Returns the trees' weight in the blend, and the blend's scale, that minimise the loss.

    Outputs of zero predict the baseline, so the scale is a temperature (Guo et al., "On
    Calibration of Modern Neural Networks", 2017) that also shrinks a model of noise to a constant.
    """

    def gradient_along(direction: Reals, outputs: Reals) -> float:
        return float(np.einsum("r,ro,ro->", weights, derivatives(outputs)[0], direction))

    def best_scale(outputs: Reals) -> float:
        return _minimise(lambda scale: gradient_along(outputs, scale * outputs), *_SCALE_RANGE)

    if trees is None:
        return 0.0, best_scale(networks)
    difference = trees - networks

    def best_share(scale: float) -> float:
        return _minimise(
            lambda share: gradient_along(difference, scale * (networks + share * difference)), 0, 1
        )

    share = best_share(best_scale(networks + 0.5 * difference))
    return share, best_scale(networks + share * difference)
