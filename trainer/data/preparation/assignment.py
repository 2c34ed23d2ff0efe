"""Where each labelled row goes: its subset, and its position after shuffling."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata import storage
from estrata.sampling.randomness import shuffled_positions
from trainer.data.parts import Part
from trainer.data.splitting.folds import Folds
from trainer.data.splitting.splitter import EVALUATION, TRAINING, VALIDATION, Splitter


@dataclasses.dataclass(frozen=True)
class RowAssignment:
    """Gives each row a position: held-out rows come first, then validation rows, then the rest.

    Attributes:
        counts: The number of rows in each subset.
        splitter: None for a folder of release 0.1.0, which one shuffle of all the rows split.
        rows_before: For each part, by its first row, each subset's rows in the earlier parts.
    """

    seed: int
    counts: tuple[int, ...]
    splitter: Splitter | None = None
    rows_before: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    folds: Folds | None = None

    @property
    def held_out(self) -> int:
        return self.counts[EVALUATION]

    @property
    def validation(self) -> int:
        return self.counts[VALIDATION]

    @property
    def total(self) -> int:
        return sum(self.counts)

    def positions(self, part: Part) -> NDArray[np.int64]:
        if not self.splitter:
            row_ids = np.arange(part.first_row, part.first_row + part.rows)
            return shuffled_positions(row_ids, self.total, self.seed)
        subsets = np.frombuffer(storage.read_bytes(part.subsets_path), np.int8)
        positions = np.zeros(part.rows, np.int64)  # Held-out rows are not shuffled.
        for subset in (VALIDATION, TRAINING):
            rows = np.flatnonzero(subsets == subset)
            numbers = self.rows_before[part.first_row][subset] + np.arange(len(rows))
            shuffled = shuffled_positions(numbers, self.counts[subset], self.seed)
            positions[rows] = sum(self.counts[:subset]) + shuffled
        return positions
