"""Times outside 1677 to 2262, such as 9999-12-31, which do not fit in 64 bits of nanoseconds."""

import numpy as np
import pyarrow as pa

_WRAP = 2**64
# The part of a second in such a time, in nanoseconds: none, or its last tick.
_ROUND = (0, 999_000_000, 999_999_000, 999_999_900, 999_999_999)
# By the part of a second that wrapping leaves, how many times it wrapped. Years run from 1 to 9999.
_WRAPS = {(part - n * _WRAP) % 10**9: n for part in _ROUND for n in range(-3, 15) if n}


def _ticks(times: pa.Array) -> np.ndarray:
    return np.array(times.cast(pa.int64()).fill_null(0))


def _like(times: pa.Array, microseconds: np.ndarray) -> pa.Array:
    kind = pa.timestamp("us", times.type.tz)
    return pa.array(microseconds, kind, mask=np.asarray(times.is_null()))


def from_orc(times: pa.Array) -> pa.Array:
    """Arrow reads ORC only as nanoseconds, and wraps silently. The fraction shows how often."""
    nanoseconds = _ticks(times)
    microseconds = nanoseconds // 1000
    wrapped = np.flatnonzero(np.isin(nanoseconds % 10**9, list(_WRAPS)))
    values, places = np.unique(nanoseconds[wrapped], return_inverse=True)
    meant = [(value + _WRAPS[value % 10**9] * _WRAP) // 1000 for value in values.tolist()]
    microseconds[wrapped] = np.array(meant, np.int64)[places]
    return _like(times, microseconds)


def from_int96(times: pa.Array) -> pa.Array:
    """Older Arrow wrote negative nanoseconds before 1970, which come out 584 years late."""
    microseconds, late_by = _ticks(times), _WRAP // 1000
    is_late = (microseconds > late_by // 2) & (microseconds < late_by)
    is_late &= ~np.isin(microseconds % 10**6, [part // 1000 for part in _ROUND])
    return _like(times, microseconds - late_by * is_late) if is_late.any() else times
