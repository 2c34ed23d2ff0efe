"""Assigns a small or medium table's training rows to folds, keeping groups and copies whole."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.columns.column import ARRAYS
from estrata.types import Floats
from trainer.data.schema import Schema
from trainer.data.splitting.splitter import VALIDATION, LocatedRows, Splitter

FOLDS = 5
_MAX_ROWS, _MAX_CELLS = 100_000, 4_000_000
_PERIODS = 100
_SMALLEST_SHARE, _LARGEST_SHARE = 0.05, 0.5


def suits_folds(schema: Schema, rows: int) -> bool:
    """Whether an ensemble of one network a fold is affordable for this many training rows."""
    if rows > _MAX_ROWS or rows * (schema.cells_per_row + schema.head.outputs) > _MAX_CELLS:
        return False
    # Members share none of an LSTM's work, which is nearly all the work of a job with sequences.
    return not any(len(column.shape) > 1 for column in schema.in_form(ARRAYS))


@dataclasses.dataclass(frozen=True)
class Folds:
    """Cuts the rows' ranks at `edges`, and assigns the ranges to the folds in turn.

    With a time split the ranges are short periods, so every member trains on old and recent rows.
    Validation rows are all in the first fold, whose member forecasts them as a lone network would.
    """

    splitter: Splitter
    by_row: bool
    edges: tuple[float, ...] = ()

    def _ranks(self, located: LocatedRows) -> Floats:
        return self.splitter.row_uniforms(located) if self.by_row else self.splitter.ranks(located)

    def assign(self, located: LocatedRows) -> NDArray[np.uint8]:
        folds = np.searchsorted(self.edges, self._ranks(located)) % FOLDS
        return np.where(self.splitter.subsets(located) == VALIDATION, 0, folds).astype(np.uint8)

    def _cut(self, training: LocatedRows) -> "Folds":
        ranks = self._ranks(training)
        pieces = _PERIODS if self.splitter.split.time and not self.by_row else FOLDS
        edges = np.sort(ranks)[np.arange(1, pieces) * len(ranks) // pieces]
        return dataclasses.replace(self, edges=tuple(np.unique(edges).tolist()))

    @classmethod
    def fit(cls, splitter: Splitter, training: LocatedRows) -> "Folds | None":
        """Fits on a sample of the training rows. Returns None if the folds would be too uneven."""
        # If a few large groups or times make the folds uneven, keep only copies together.
        for by_row in (False, True):
            folds = cls(splitter, by_row)._cut(training)
            shares = np.bincount(folds.assign(training), minlength=FOLDS) / len(training.locations)
            if shares.min() >= _SMALLEST_SHARE and shares.max() <= _LARGEST_SHARE:
                return folds
        return None
