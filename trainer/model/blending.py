"""How much the networks and the trees each count, by the rows that they left out. Pure NumPy."""

from collections.abc import Callable

import numpy as np

from estrata.sampling.derivatives import Derivatives
from estrata.types import Reals

# Rows that are all predicted rightly would ask for certainty without end.
_SCALES = (0.05, 1.25)
_HALVINGS = 10


def _lowest(gradient: Callable[[float], float], low: float, high: float) -> float:
    """Where a convex function with this gradient is lowest."""
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if gradient(middle) > 0 else (middle, high)
    return (low + high) / 2


def blend(
    networks: Reals, trees: Reals | None, derivatives: Derivatives, weights: Reals
) -> tuple[float, float]:
    """The trees' share of the outputs, and the scale of the whole, that give the least loss.

    Outputs of zero predict the baseline, so the scale is a temperature (Guo et al., "On
    Calibration of Modern Neural Networks", 2017) that also shrinks a model of noise to a constant.
    """

    def gradient_along(direction: Reals, outputs: Reals) -> float:
        return float(np.einsum("r,ro,ro->", weights, derivatives(outputs)[0], direction))

    def best_scale(outputs: Reals) -> float:
        return _lowest(lambda scale: gradient_along(outputs, scale * outputs), *_SCALES)

    if trees is None:
        return 0.0, best_scale(networks)
    gap = trees - networks

    def best_share(scale: float) -> float:
        return _lowest(lambda share: gradient_along(gap, scale * (networks + share * gap)), 0, 1)

    share = best_share(best_scale(networks + 0.5 * gap))
    return share, best_scale(networks + share * gap)
