"""What every layer builds on: a checked model, sums that merge, and TensorFlow on demand."""

import dataclasses
import importlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Floats: TypeAlias = NDArray[np.float64]
Reals: TypeAlias = NDArray[np.floating[Any]]  # Of either precision.
Rows: TypeAlias = pa.RecordBatch | pa.Table
Tensor: TypeAlias = Any


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


@dataclasses.dataclass(frozen=True)
class Moments:
    """A weighted mean and variance, of one value or of an array of them."""

    weight: Any
    mean: Any
    variance: Any

    def __add__(self, other: "Moments") -> "Moments":
        # Chan, Golub and LeVeque's update, which stays exact far from zero.
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight, weight, 1)
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Moments(weight, self.mean + share * gap, variance)


def added_up(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Merges dictionaries, adding the values that share a key."""
    merged: dict[Any, Any] = {}
    for part in parts:
        for key, value in part.items():
            merged[key] = merged[key] + value if key in merged else value
    return merged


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
