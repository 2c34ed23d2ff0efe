"""Strata of whole groups: by their size, their rows' mean loss, and their rarest row's cell.

Groups are first counted by fine bands of all three. The bands are then widened until the sample has
room for two groups of each stratum (Cochran, Sampling Techniques, 1977, chapter 9 and section 5.5).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.data.reserved import CLUSTER
from estrata.errors import DataError
from estrata.sampling.strata import GROUP_FLOOR, Stratum, ideal_sizes
from estrata.sampling.survey_strata import MAX_STRATA, FittedStrata
from estrata.types import Floats, Rows

ROWS = "rows"
_BANDS = 128  # A key is (cell * _BANDS + band of size) * _BANDS + band of loss.
_BANDS_PER_OCTAVE = 2
_MIN_LOG2_LOSS = -8
# How many bands of size and of loss a stratum spans, from the finest choice to the coarsest.
_WIDTHS = ((1, 1), (2, 1), (2, 2), (4, 2), (4, 4), (8, 4), (8, 8), (8, _BANDS))
_MAX_OVERSHOOT = 1.5
_SUMS = {ROWS: "sum", "loss": "sum", "variance": "sum", "cell": "min"}


class Counts(NamedTuple):
    """Sums over groups. A group's excess is its rows' total relative loss, less their number."""

    groups: Floats
    rows: Floats
    variance: Floats  # What its rows' strata expect, if they vary independently.
    excess: Floats
    squared_excess: Floats


def merge_groups(groups: pa.Table) -> pa.RecordBatch:
    """Returns one row for each group, given any number of rows about its parts."""
    merged = groups.group_by(CLUSTER, use_threads=False).aggregate(list(_SUMS.items()))
    columns = {name: merged[f"{name}_{how}"].combine_chunks() for name, how in _SUMS.items()}
    return pa.record_batch(columns | {CLUSTER: merged[CLUSTER].combine_chunks()})


def describe_groups(rows: Rows, strata: FittedStrata) -> pa.RecordBatch:
    """Returns what the rows' own strata say about each of their groups."""
    numbers, indices = np.unique(strata.assign(rows), return_inverse=True)
    plans = [strata.describe(number) for number in numbers.tolist()]
    # Integers add up to the same in any order, so the seed alone decides the sample.
    by_stratum = {
        ROWS: np.ones(len(plans)),
        "loss": [1024 * (plan.relative_loss or 1) for plan in plans],
        "variance": [1024 * plan.spread**2 for plan in plans],
        "cell": [strata.cell(number) for number in numbers.tolist()],
    }
    columns = {name: np.array(values, np.int64)[indices] for name, values in by_stratum.items()}
    return merge_groups(pa.table(columns | {CLUSTER: rows[CLUSTER]}))


def band_keys(groups: Rows) -> NDArray[np.int64]:
    rows, loss, cell = (np.asarray(groups[name]) for name in (ROWS, "loss", "cell"))
    octaves = np.log2(rows), np.log2(loss / 1024 / rows) - _MIN_LOG2_LOSS
    size_band, loss_band = ((_BANDS_PER_OCTAVE * each).astype(np.int64) for each in octaves)
    return np.asarray((cell * _BANDS + size_band) * _BANDS + loss_band)


def count_groups(groups: Rows) -> dict[int, Floats]:
    """Returns the `Counts` of each key of `band_keys`, as an array."""
    keys, indices = np.unique(band_keys(groups), return_inverse=True)
    rows, loss, variance = (np.asarray(groups[name], float) for name in (ROWS, "loss", "variance"))
    excess = loss / 1024 - rows
    terms = Counts(np.ones_like(rows), rows, variance / 1024, excess, excess**2)
    sums = np.column_stack([np.bincount(indices, term) for term in terms])
    return dict(zip(keys.tolist(), sums, strict=True))


class GroupStrata:
    """Says how many groups to draw from each stratum, so that they have about `size` rows.

    Attributes:
        strata: Each has its numbers of rows, of groups and of groups to draw.
    """

    def __init__(
        self, counted: Mapping[int, Floats], cell_names: Sequence[str], size: int, column: str
    ) -> None:
        self._keys = np.array(sorted(counted))
        sums = np.array([counted[key] for key in self._keys])
        cells, size_bands, loss_bands = np.unravel_index(
            self._keys, (len(cell_names), _BANDS, _BANDS)
        )
        # Cells are numbered from the rarest, so pooling the last ones keeps the rare ones apart.
        halved = [len(cell_names) >> n for n in range(len(cell_names).bit_length() + 1)]
        for kept, (size_width, loss_width) in ((n, each) for n in halved for each in _WIDTHS):
            bands = [np.minimum(cells, kept), size_bands // size_width, loss_bands // loss_width]
            listed, self._numbers = np.unique(np.column_stack(bands), axis=0, return_inverse=True)
            counts = Counts._make(np.bincount(self._numbers, each) for each in sums.T)
            fewest_rows = np.minimum(counts.groups, 2) @ (counts.rows / counts.groups)
            if fewest_rows <= size / 2 and len(listed) <= 2 * MAX_STRATA:
                break
        if fewest_rows > _MAX_OVERSHOOT * size:
            raise DataError(
                f"The groups of {column!r} are too large for a sample of {size:,} records: two "
                f"groups of each size already hold about {fewest_rows:,.0f}. Raise --size, or "
                "name a column with smaller groups."
            )
        drawn = _allocate(counts, listed[:, 0], size)
        self.strata = []
        for number, cell in enumerate(listed[:, 0]):
            groups, rows, _, excess, _ = (each[number] for each in counts)
            names = [cell_names[cell]] if cell < kept else []
            names.append(f"groups of about {rows / groups:,.0f} rows")
            loss = None
            if np.ptp(loss_bands):
                loss = float(1 + excess / rows)
                names.append(f"relative loss {loss:.2g}")
            name = ", ".join(names)
            self.strata.append(
                Stratum(int(rows), 0, (), number, name, loss, int(groups), int(drawn[number]))
            )

    def assign(self, groups: Rows) -> NDArray[np.int32]:
        return self._numbers[np.searchsorted(self._keys, band_keys(groups))].astype(np.int32)


def _allocate(counts: Counts, cells: NDArray[np.intp], size: int) -> NDArray[np.int64]:
    """Returns each stratum's groups to draw: Neyman allocation, where a group costs its rows."""
    groups, mean_rows = counts.groups, counts.rows / counts.groups
    between = np.maximum(counts.squared_excess / groups - (counts.excess / groups) ** 2, 0)
    demand = groups * np.sqrt((counts.variance / groups + between) * mean_rows)
    # Every cell gets a minimum number of groups, which its strata share.
    cell_groups, cell_rows = (np.bincount(cells, each)[cells] for each in (groups, counts.rows))
    room = size / 4 / len(np.unique(cells))
    share = np.minimum(GROUP_FLOOR / cell_groups, room / cell_rows)
    floors = np.minimum(np.maximum(share * groups, 2), groups)
    ideal = ideal_sizes(counts.rows, demand, floors * mean_rows, size) / mean_rows
    return np.asarray(np.round(ideal), np.int64)
