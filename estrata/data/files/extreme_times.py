"""Times outside 1677 to 2262, such as 9999-12-31, which do not fit in 64 bits of nanoseconds."""

import numpy as np
import pyarrow as pa

_WRAP = 2**64
# The fractions of a second, in nanoseconds, that such times have: zero, or the last tick.
_ROUND = (0, 999_000_000, 999_999_000, 999_999_900, 999_999_999)
# Maps the fraction left after overflow to the number of wrap-arounds, for years 1 to 9999.
_WRAPS = {(part - n * _WRAP) % 10**9: n for part in _ROUND for n in range(-3, 15) if n}


def _ticks(times: pa.Array) -> np.ndarray:
    return np.array(times.cast(pa.int64()).fill_null(0))


def _like(times: pa.Array, microseconds: np.ndarray) -> pa.Array:
    kind = pa.timestamp("us", times.type.tz)
    return pa.array(microseconds, kind, mask=np.asarray(times.is_null()))


def from_orc(times: pa.Array) -> pa.Array:
    """Repairs times that overflowed Arrow's nanoseconds. A time's fraction shows by how much."""
    nanoseconds = _ticks(times)
    microseconds = nanoseconds // 1000
    wrapped = np.flatnonzero(np.isin(nanoseconds % 10**9, list(_WRAPS)))
    values, inverse = np.unique(nanoseconds[wrapped], return_inverse=True)
    repaired = [(value + _WRAPS[value % 10**9] * _WRAP) // 1000 for value in values.tolist()]
    microseconds[wrapped] = np.array(repaired, np.int64)[inverse]
    return _like(times, microseconds)


def from_int96(times: pa.Array) -> pa.Array:
    """Repairs times before 1970 that older Arrow versions wrote, which read as 584 years late."""
    microseconds, late_by = _ticks(times), _WRAP // 1000
    is_late = (microseconds > late_by // 2) & (microseconds < late_by)
    is_late &= ~np.isin(microseconds % 10**6, [part // 1000 for part in _ROUND])
    return _like(times, microseconds - late_by * is_late) if is_late.any() else times
