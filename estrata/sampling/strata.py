"""How many rows to draw from each stratum, and the record of a sample that was drawn.

Strata are fixed before the draw, with separate random numbers. However well or badly they are
chosen, the rows drawn from each stratum are a simple random sample of it (Cochran, Sampling
Techniques, 1977, chapter 5).
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from estrata.types import Floats

GROUP_FLOOR = 50  # The rows that a rare class or slice gets, if the sample has room.


class StratumPlan(NamedTuple):
    """How to draw from one stratum. Its rows are drawn in proportion to `spread`."""

    name: str
    floor: int  # The fewest rows to draw.
    spread: float = 1.0  # The expected standard deviation of a row's loss, up to a constant.
    relative_loss: float | None = None  # A typical row's loss, as a multiple of the mean.


class Strata(Protocol):
    """Says how to draw `size` rows from numbered strata."""

    @property
    def size(self) -> int: ...

    def describe(self, stratum: int) -> StratumPlan: ...


def ideal_sizes(counts: Floats, demand: Floats, floors: Floats, size: int) -> Floats:
    """Returns fractional sizes that sum to `size`, in proportion to `demand`.

    Each size is kept between its stratum's floor and its row count.
    """
    if counts.sum() <= size:
        return counts
    floors = np.minimum(floors, counts)
    # Give every stratum a little demand, so that it fills up once the others are exhausted.
    demand = np.maximum(demand, 1e-9 * (demand.max() or 1.0) * counts / counts.max())
    low = np.log(1e-9 / demand.max())
    high = np.log((counts / demand).max())
    for _ in range(60):  # Bisects on the logarithm of the factor that scales `demand`.
        middle = (low + high) / 2
        too_few = np.clip(np.exp(middle) * demand, floors, counts).sum() < size
        low, high = (middle, high) if too_few else (low, middle)
    return np.clip(np.exp(low) * demand, floors, counts)


def allocate(counts: Floats, demand: Floats, floors: Floats, size: int) -> NDArray[np.int64]:
    """Returns integer sizes that sum to exactly `size`, or to every row if there are fewer.

    Floors that do not fit are lowered, but never below one row: every row must keep a chance.
    So `size` must be at least the number of strata.
    """
    floors = np.minimum(np.maximum(floors, 1), counts)
    if floors.sum() > size:
        floors = 1 + np.floor((floors - 1) * (size - len(floors)) / (floors - 1).sum())
    ideal = ideal_sizes(counts, demand, floors, size)
    sizes = np.floor(ideal).astype(np.int64)
    remainders = np.where(sizes < counts, ideal - sizes, -1.0)
    shortfall = min(size, int(counts.sum())) - int(sizes.sum())
    sizes[np.argsort(-remainders, kind="stable")[:shortfall]] += 1
    return sizes


class SampleFile(NamedTuple):
    """A file that holds a random part of one stratum's drawn rows."""

    path: str
    rows: int
    groups: int = 0  # If whole groups were drawn.

    @property
    def draws(self) -> int:
        """How many groups, or else rows, it holds."""
        return self.groups or self.rows

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], folder: str) -> "SampleFile":
        return cls(os.path.join(folder, stored["name"]), stored["rows"], stored.get("groups", 0))

    def to_json(self) -> dict[str, Any]:
        stored = {"name": self.path, "rows": self.rows}
        return stored | {"groups": self.groups} if self.groups else stored


@dataclasses.dataclass(frozen=True)
class Stratum:
    """One stratum of a drawn sample, as `sample.json` and a job's manifest list it."""

    rows: int  # In the full set. It and `size` are 0 for jobs of 0.2.0 and earlier.
    size: int  # The rows that were drawn.
    files: Sequence[SampleFile] = ()  # A job has none: its sample is one table.
    number: int = 0
    name: str = ""
    relative_loss: float | None = None
    # If whole groups were drawn: how many the full set has, and how many were drawn.
    groups: int = 0
    drawn_groups: int = 0

    @property
    def draws(self) -> int:
        """How many groups, or else rows, were drawn."""
        return self.drawn_groups or self.size

    @property
    def weight(self) -> float:
        """How many rows each drawn row stands for."""
        return (self.groups or self.rows) / self.draws

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], folder: str = "") -> "Stratum":
        """Reads what any release stored. Raises `KeyError` or `TypeError` for anything else."""
        if "group" in stored:  # Backward compatibility: jobs up to 0.2.0 stored no counts.
            return cls(0, 0, (), stored["number"], stored["group"], stored["relative_loss"])
        files = tuple(SampleFile.from_json(file, folder) for file in stored["files"])
        size = sum(file.rows for file in files)  # A sample of 0.2.0 stored no size.
        return cls(**{"size": size, **stored, "files": files})

    def to_json(self) -> dict[str, Any]:
        stored = vars(self) | {"files": [file.to_json() for file in self.files]}
        return {k: v for k, v in stored.items() if self.groups or not k.endswith("groups")}


def drawn_strata(strata: Strata, numbers: NDArray[np.integer], weights: Floats) -> list[Stratum]:
    """Describes a sample, given each drawn row's stratum and weight."""
    drawn = []
    for number in np.unique(numbers).tolist():
        row_weights, plan = weights[numbers == number], strata.describe(number)
        rows = round(row_weights[0] * len(row_weights))
        drawn.append(Stratum(rows, len(row_weights), (), number, plan.name, plan.relative_loss))
    return drawn
