"""What evaluation and prediction need of a model. This module imports no TensorFlow."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from estrata.types import Rows

# A model's outputs by name. Each array has one entry for each row, along its first axis.
Outputs: TypeAlias = Mapping[str, np.ndarray]

# Takes an Arrow batch or table. A plain function is a predictor, and so is a `SavedModelPredictor`.
Predictor: TypeAlias = Callable[[Rows], Outputs]
