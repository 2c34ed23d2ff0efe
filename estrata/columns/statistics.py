"""The statistics that are fitted on the training rows."""

import os

import numpy as np
import pyarrow as pa
from pydantic import ConfigDict, Field

from estrata.types import Floats
from estrata.validation import FrozenModel

# Ids 0 and 1 of every vocabulary; its values follow.
UNSEEN, MISSING, FIRST_VALUE = 0, 1, 2
VOCABULARY_FILE = r"ids-\d+\.txt"
_MAX_KNOTS = 64
KNOT_PER_VALUE_UP_TO = 128
_ROWS_PER_KNOT = 16


def as_floats(values: pa.Array | pa.ChunkedArray) -> Floats:
    """Returns numbers, or times as seconds since 1970, with NaN for a missing value."""
    if pa.types.is_timestamp(values.type):
        return as_floats(values.cast(pa.int64())) / 1e6
    if values.type != pa.float64():  # Even a cast to the same type is slow.
        values = values.cast(pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False)


def as_float32(values: Floats) -> Floats:
    """Rounds doubles to float32's precision, and keeps them as doubles."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def magnitude(values: Floats) -> float:
    """Returns a power of two near the largest value. Dividing by it keeps squares finite."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return float(np.ldexp(1.0, np.frexp(largest)[1] - 1))


def _spread(values: Floats) -> float:
    unit = magnitude(values)
    spread = float((values / unit).std() * unit)
    return spread if spread > 1e-300 else 0.0  # Its inverse must be finite.


def _nearest(ordered: Floats, levels: Floats) -> Floats:
    """Like `np.quantile` with the method "nearest", for sorted values."""
    return ordered[np.around(levels * (len(ordered) - 1)).astype(int)]


class NumericStats(FrozenModel):
    """A numeric input's centre, scale and knots (where its piecewise-linear encoding bends)."""

    knots: tuple[float, ...]
    median: float
    mean: float
    scale: float

    @classmethod
    def fit(cls, values: Floats) -> "NumericStats":
        known = values[np.isfinite(values)]
        if not len(known):
            return cls(knots=(0.0,), median=0.0, mean=0.0, scale=1.0)
        ordered = np.sort(known)  # Every quantile is then quick to find.
        knots = ordered[np.append(True, ordered[1:] != ordered[:-1])]
        max_knots = int(np.clip(len(known) // _ROWS_PER_KNOT, 2, KNOT_PER_VALUE_UP_TO))
        if len(knots) > max_knots:
            levels = np.linspace(0, 1, min(max_knots, _MAX_KNOTS))
            knots = np.unique(_nearest(ordered, levels))
        # Clip outliers, or one of them could make the scale huge.
        clipped = np.clip(known, *_nearest(ordered, np.array([0.001, 0.999])))
        unit = magnitude(clipped)
        return cls(
            knots=tuple(knots),
            median=(ordered[[(len(known) - 1) // 2, len(known) // 2]] / 2).mean() * 2,
            mean=(clipped / unit).mean() * unit,
            scale=_spread(clipped) or _spread(known) or 1.0,
        )

    def rounded(self) -> "NumericStats":
        """Rounds to float32. Knots that become equal are kept, since each has its own weights."""
        median, mean, *knots = as_float32(np.array([self.median, self.mean, *self.knots])).tolist()
        return self.model_copy(update={"knots": tuple(knots), "median": median, "mean": mean})


class Channels(FrozenModel):
    """An array's centre and scale along its last axis."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]


class Vocabulary(FrozenModel):
    """A large vocabulary, stored in a file. The ids of its hash buckets follow its values' ids."""

    file: str = Field(pattern=f"^{VOCABULARY_FILE}$")
    digest: str
    size: int
    buckets: int
    common: int  # How many values are frequent enough to be trained like a small vocabulary's.
    coverage: float  # The expected share of new rows' values that it contains.
    has_hashes: bool = False  # Private values are stored as hashes.
    folder: str = Field(default="", exclude=True)  # Not stored, since a job folder may move.

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.file)

    @property
    def id_count(self) -> int:
        return FIRST_VALUE + self.size + self.buckets


class Statistics(FrozenModel):
    """The statistics of a table. The task and each column fill in their own fields."""

    model_config = ConfigDict(frozen=False)

    label_mean: tuple[float, ...]  # For classes, each one's share of the rows.
    label_scale: tuple[float, ...]
    # This run's mean, if a warm start kept the earlier `label_mean`.
    own_label_mean: tuple[float, ...] = ()
    label_quantiles: tuple[float, ...] = ()  # Each label's, at the levels of `model.quantiles`.
    class_rows: tuple[int, ...] = ()  # Unweighted.
    weight_mean: float = 1.0
    quantities: tuple[NumericStats, ...] = ()
    vocabularies: dict[str, tuple[str, ...]] = {}
    large: dict[str, Vocabulary] = {}
    float32_columns: tuple[str, ...] = ()
    arrays: dict[str, Channels] = {}

    def find_files_in(self, folder: str) -> None:
        for name, vocabulary in self.large.items():
            self.large[name] = vocabulary.model_copy(update={"folder": folder})

    @property
    def baseline(self) -> tuple[float, ...]:
        return self.own_label_mean or self.label_mean
