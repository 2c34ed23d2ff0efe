"""Names each row's slice. A column with many distinct numbers or times is cut into bins."""

import datetime
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from estrata.columns.statistics import as_floats
from estrata.types import Floats, Rows

MISSING = "(missing)"
MAX_UNBINNED = 32  # So that hours, and days of the month, keep a slice each.
_BINS = 5
_DAY = 86400


def slice_values(rows: Rows, name: str) -> pa.Array | pa.ChunkedArray:
    return rows.column(name).cast(pa.string()).fill_null(MISSING)


def can_be_binned(values: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pa.types.is_floating(values.type) or pa.types.is_timestamp(values.type))


def _rounded(edges: Floats, gap: float, is_time: bool) -> Floats:
    if is_time:
        unit = next((unit for unit in (_DAY, 3600, 60) if gap >= 4 * unit), 1)
        return np.round(edges / unit) * unit
    digits = 1 - int(np.floor(np.log10(gap)))
    return np.array([round(float(edge), digits) for edge in edges])


def fit_edges(values: pa.Array | pa.ChunkedArray, weights: Floats) -> tuple[float, ...]:
    """Returns round numbers near the quintiles. Each is the upper end of its bin."""
    numbers = as_floats(values)
    known = np.isfinite(numbers)
    distinct, indices = np.unique(numbers[known], return_inverse=True)
    if len(distinct) < 2:
        return tuple(distinct.tolist()) or (0.0,)
    shares = np.cumsum(np.bincount(indices, weights[known])) / weights[known].sum()
    cuts = np.searchsorted(shares, np.arange(1, _BINS) / _BINS)
    edges = distinct[np.unique(np.minimum(cuts, len(distinct) - 2))]
    gap = np.diff(np.unique([distinct[0], *edges, distinct[-1]])).min()
    rounded = _rounded(edges, gap, pa.types.is_timestamp(values.type))
    # Do not round an edge that is a common value, or those rows could change bins.
    is_common = np.bincount(indices)[np.searchsorted(distinct, edges)] > len(indices) / 20
    return tuple(np.unique(np.where(is_common, edges, rounded)).tolist())


def _format_edge(edge: float, is_time: bool) -> str:
    if not is_time:
        return repr(edge).removesuffix(".0")
    time = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=edge)
    return time.isoformat(" ").removesuffix(" 00:00:00")


def bin_names(edges: Sequence[float], is_time: bool) -> list[str]:
    """Returns the bins' names in order, and last the name for missing values."""
    shown = [_format_edge(edge, is_time) for edge in edges]
    between = [f"over {low}, up to {high}" for low, high in itertools.pairwise(shown)]
    return [f"up to {shown[0]}", *between, f"over {shown[-1]}", MISSING]


def bin_index(name: str, edges: Sequence[float]) -> int:
    """Returns the index of a bin's name, whether the column holds numbers or times."""
    names = bin_names(edges, is_time=False)
    return (names if name in names else bin_names(edges, is_time=True)).index(name)


def binned(values: pa.Array | pa.ChunkedArray, edges: Sequence[float]) -> pa.Array:
    """Returns the name of each value's bin."""
    numbers = as_floats(values)
    indices = np.where(np.isnan(numbers), len(edges) + 1, np.searchsorted(edges, numbers))
    return pa.array(bin_names(edges, pa.types.is_timestamp(values.type))).take(indices)
