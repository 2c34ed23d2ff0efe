"""Hashes rows into buckets. Leaving out each bucket's totals in turn gives a jackknife."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.sampling.randomness import priorities
from estrata.types import Floats

BUCKETS = 64
_SEED = 0x6A61636B  # Reusing the sample's or the split's seed would leave some buckets empty.


def safe_divide(numerator: Any, denominator: Any, otherwise: float = 0.0) -> Floats:
    return np.where(
        denominator > 0, numerator / np.where(denominator > 0, denominator, 1), otherwise
    )


def segment_sum(ids: NDArray[np.intp], values: Floats, min_length: int = 0) -> Floats:
    """Sums the values by id, like `tf.math.unsorted_segment_sum`."""
    return np.asarray(np.bincount(ids, values, min_length), np.float64)


class Buckets(NamedTuple):
    """Each row's bucket in `indices`, and the `number` of buckets."""

    indices: NDArray[np.intp]
    number: int

    @classmethod
    def from_units(cls, units: NDArray[np.integer]) -> "Buckets":
        return cls((priorities(units, _SEED) % np.uint64(BUCKETS)).astype(np.intp), BUCKETS)

    def take(self, rows: NDArray[np.intp] | slice) -> "Buckets":
        return self._replace(indices=self.indices[rows])

    def sums(self, values: Floats) -> Floats:
        """Sums [..., rows] values to [..., buckets]."""
        if self.number == 1:
            return values.sum(-1, keepdims=True)
        lines = values.reshape(math.prod(values.shape[:-1]), -1)
        sums = [segment_sum(self.indices, line, self.number) for line in lines]
        return np.reshape(sums, (*values.shape[:-1], self.number))

    def sums_by(self, ids: NDArray[np.intp], count: int, values: Floats) -> Floats:
        """Sums the values by id and by bucket, as [count, buckets]."""
        cells = ids * self.number + self.indices
        return segment_sum(cells, values, count * self.number).reshape(count, self.number)


ONE_BUCKET = Buckets(np.zeros(1, np.intp), 1)  # Its one index broadcasts to any number of rows.


def sum_buckets(sums: Floats) -> Floats:
    return sums.sum(-1, keepdims=True)


def leave_one_out(sums: Floats) -> Floats:
    """Returns, for each bucket along the last axis, the sum of all the other buckets."""
    return sum_buckets(sums) - sums
