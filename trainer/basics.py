"""What every layer builds on: a frozen, checked model, and a TensorFlow that loads when used."""

import importlib
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Floats: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = pa.RecordBatch | pa.Table
Tensor: TypeAlias = Any


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


def one_of(names: Collection[str], name: Any) -> str:
    """For a validator, of a name in a table."""
    if not isinstance(name, str) or name not in names:
        raise ValueError(f"it must be one of {', '.join(names)}, not {name!r}")
    return name


class _TensorFlowOnDemand:
    """Kinds and tasks hold their graph code too, and preparation should not wait for its import."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlowOnDemand()
