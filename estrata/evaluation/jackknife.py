"""Random groups of units. Totals kept by group give a jackknife in bounded memory."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.data.reserved import ROW_ID, UNIT
from estrata.sampling.randomness import priorities
from estrata.types import Floats, Rows

GROUPS = 64
_SEED = 0x6A61636B  # Not one that chose the rows, which would leave some groups empty.


def summed(places: NDArray[np.intp], values: Floats, least: int = 0) -> Floats:
    """The total of the values at each place."""
    return np.asarray(np.bincount(places, values, least), np.float64)


def units_of(rows: Rows) -> NDArray[np.integer]:
    """A number that is equal for rows which are not independent."""
    for name in (UNIT, ROW_ID):
        if name in rows.schema.names:
            return np.asarray(rows.column(name))
    return np.arange(rows.num_rows)


class Groups(NamedTuple):
    """Each row's group, of `number`."""

    codes: NDArray[np.intp]
    number: int

    @classmethod
    def of(cls, rows: Rows) -> "Groups":
        return cls((priorities(units_of(rows), _SEED) % np.uint64(GROUPS)).astype(np.intp), GROUPS)

    @classmethod
    def one(cls, rows: int) -> "Groups":
        return cls(np.zeros(rows, np.intp), 1)

    def take(self, rows: NDArray[np.intp] | slice) -> "Groups":
        return self._replace(codes=self.codes[rows])

    def sums(self, values: Floats) -> Floats:
        """From [..., rows] to [..., groups]."""
        if self.number == 1:
            return values.sum(-1, keepdims=True)
        lines = values.reshape(math.prod(values.shape[:-1]), -1)
        sums = [summed(self.codes, line, self.number) for line in lines]
        return np.reshape(sums, (*values.shape[:-1], self.number))

    def sums_by(self, places: NDArray[np.intp], count: int, values: Floats) -> Floats:
        """[count, groups], where each row adds its value at its place."""
        cells = places * self.number + self.codes
        return summed(cells, values, count * self.number).reshape(count, self.number)


def without_each(sums: Floats) -> Floats:
    """From each group's sums, along the last axis, to those of all the other groups."""
    return sums.sum(-1, keepdims=True) - sums
