"""The interface through which evaluation and prediction call a model. Imports no TensorFlow."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from estrata.errors import DataError
from estrata.types import Rows

# A model's outputs by name. Each array has one entry for each row, along its first axis.
Outputs: TypeAlias = Mapping[str, np.ndarray]

# Takes an Arrow batch or table. A plain function is a predictor, and so is a `SavedModelPredictor`.
Predictor: TypeAlias = Callable[[Rows], Outputs]


class RowError(DataError):
    """A predictor cannot take one of the rows. `row` counts from 0, within the batch."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def __str__(self) -> str:
        return f"Row {self.row + 1}: {self.problem}"
