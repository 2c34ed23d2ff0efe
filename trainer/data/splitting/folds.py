"""The training rows of a small or medium table in folds, which keep groups and copies whole."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.columns.column import ARRAYS
from estrata.types import Floats
from trainer.data.splitting.sides import VALIDATION, Placed, Sides

FOLDS = 5
_MOST_ROWS, _MOST_CELLS = 100_000, 4_000_000
_PERIODS = 100
_SMALLEST_SHARE, _LARGEST_SHARE = 0.05, 0.5


@dataclasses.dataclass(frozen=True)
class Folds:
    """Rows are cut at `edges` of their rank, and the pieces are dealt to the folds in turn.

    By time the pieces are short periods, so that every member learns from every age. Validation
    rows are all in the first fold: its member forecasts them, as a lone network would.
    """

    sides: Sides
    by_row: bool
    edges: tuple[float, ...] = ()

    def _ranks(self, placed: Placed) -> Floats:
        return self.sides.row_lots(placed) if self.by_row else self.sides.ranks(placed)

    def of(self, placed: Placed) -> NDArray[np.uint8]:
        folds = np.searchsorted(self.edges, self._ranks(placed)) % FOLDS
        return np.where(self.sides.of(placed) == VALIDATION, 0, folds).astype(np.uint8)

    def _cut(self, training: Placed) -> "Folds":
        ranks = self._ranks(training)
        pieces = _PERIODS if self.sides.split.time and not self.by_row else FOLDS
        edges = np.sort(ranks)[np.arange(1, pieces) * len(ranks) // pieces]
        return dataclasses.replace(self, edges=tuple(np.unique(edges).tolist()))

    @classmethod
    def fit(cls, sides: Sides, training: Placed, rows: int) -> "Folds | None":
        """`training` is a sample of `rows` rows. None where one network is to learn them."""
        schema = sides.schema
        if rows > _MOST_ROWS or rows * (schema.cells_per_row + schema.head.outputs) > _MOST_CELLS:
            return None
        # Members share none of an LSTM's work, which is nearly all of such a job's.
        if any(len(column.shape) > 1 for column in schema.in_form(ARRAYS)):
            return None
        # A few large groups or times cannot fill the folds; copies then still stay together.
        for by_row in (False, True):
            folds = cls(sides, by_row)._cut(training)
            shares = np.bincount(folds.of(training), minlength=FOLDS) / len(training.places)
            if shares.min() >= _SMALLEST_SHARE and shares.max() <= _LARGEST_SHARE:
                return folds
        return None
