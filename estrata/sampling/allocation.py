"""How many rows to draw from each stratum (Cochran, Sampling Techniques, 1977, chapter 5)."""

import numpy as np
from numpy.typing import NDArray

from estrata.types import Floats


def ideal_sizes(counts: Floats, demand: Floats, floors: Floats, size: int) -> Floats:
    """Returns fractional sizes that sum to `size`, in proportion to `demand`.

    Each size is kept between its stratum's floor and its row count.
    """
    if counts.sum() <= size:
        return counts
    floors = np.minimum(floors, counts)
    # A stratum with no demand still fills up once all the others are taken whole.
    demand = np.maximum(demand, 1e-9 * (demand.max() or 1.0) * counts / counts.max())
    low = np.log(1e-9 / demand.max())
    high = np.log((counts / demand).max())
    for _ in range(60):
        middle = (low + high) / 2
        too_few = np.clip(np.exp(middle) * demand, floors, counts).sum() < size
        low, high = (middle, high) if too_few else (low, middle)
    return np.clip(np.exp(low) * demand, floors, counts)


def allocate(counts: Floats, demand: Floats, floors: Floats, size: int) -> NDArray[np.int64]:
    """Returns whole sizes that sum to exactly `size`, or to every row if there are fewer.

    Floors that do not fit are lowered, but never below one row: every row must keep a chance.
    So `size` must be at least the number of strata.
    """
    floors = np.minimum(np.maximum(floors, 1), counts)
    if floors.sum() > size:
        floors = 1 + np.floor((floors - 1) * (size - len(floors)) / (floors - 1).sum())
    ideal = ideal_sizes(counts, demand, floors, size)
    sizes = np.floor(ideal).astype(np.int64)
    remainders = np.where(sizes < counts, ideal - sizes, -1.0)
    short = min(size, int(counts.sum())) - int(sizes.sum())
    sizes[np.argsort(-remainders, kind="stable")[:short]] += 1
    return sizes
