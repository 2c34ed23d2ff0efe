"""Random buckets of units. Totals kept by bucket give a jackknife in bounded memory."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.sampling.randomness import priorities
from estrata.types import Floats

BUCKETS = 64
_SEED = 0x6A61636B  # Not one that chose the rows, which would leave some buckets empty.


def summed(places: NDArray[np.intp], values: Floats, least: int = 0) -> Floats:
    """The total of the values at each place."""
    return np.asarray(np.bincount(places, values, least), np.float64)


class Buckets(NamedTuple):
    """Each row's bucket, of `number`."""

    codes: NDArray[np.intp]
    number: int

    @classmethod
    def from_units(cls, units: NDArray[np.integer]) -> "Buckets":
        return cls((priorities(units, _SEED) % np.uint64(BUCKETS)).astype(np.intp), BUCKETS)

    @classmethod
    def one(cls, rows: int) -> "Buckets":
        return cls(np.zeros(rows, np.intp), 1)

    def take(self, rows: NDArray[np.intp] | slice) -> "Buckets":
        return self._replace(codes=self.codes[rows])

    def sums(self, values: Floats) -> Floats:
        """From [..., rows] to [..., buckets]."""
        if self.number == 1:
            return values.sum(-1, keepdims=True)
        lines = values.reshape(math.prod(values.shape[:-1]), -1)
        sums = [summed(self.codes, line, self.number) for line in lines]
        return np.reshape(sums, (*values.shape[:-1], self.number))

    def sums_by(self, places: NDArray[np.intp], count: int, values: Floats) -> Floats:
        """[count, buckets], where each row adds its value at its place."""
        cells = places * self.number + self.codes
        return summed(cells, values, count * self.number).reshape(count, self.number)


def without_each(sums: Floats) -> Floats:
    """From each bucket's sums, along the last axis, to those of all the other buckets."""
    return sums.sum(-1, keepdims=True) - sums
