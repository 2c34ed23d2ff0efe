"""Type aliases that every layer uses."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Reals: TypeAlias = NDArray[np.floating[Any]]  # Of either precision.
Rows: TypeAlias = pa.RecordBatch | pa.Table
Tensor: TypeAlias = Any
