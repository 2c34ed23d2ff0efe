"""Groups of rows, such as a user's or a query's."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.arrow import cast_to_text, decode_values, unchunk
from estrata.errors import DataError
from estrata.sampling.randomness import priorities
from estrata.types import Rows

NO_GROUP = np.uint64(0)


def group_ids(rows: Rows, column: str) -> NDArray[np.uint64]:
    """Returns a hash of each row's group, or `NO_GROUP` for a missing or empty value.

    It is the hash of the value as text, so 7, 7.0 and "7" are one group in any batch or file.
    """
    from pandas.util import hash_array

    values = decode_values(unchunk(rows.column(column)))
    if pa.types.is_nested(values.type):
        raise DataError(f"The group column {column!r} holds {values.type}, not one value a row.")
    if values.null_count == len(values):
        return np.full(len(values), NO_GROUP)
    encoded = values.dictionary_encode("encode")
    distinct = encoded.dictionary
    if distinct.type not in (pa.binary(), pa.large_binary()) and not (
        pa.types.is_fixed_size_binary(distinct.type)
    ):
        distinct = cast_to_text(distinct)
    distinct = distinct.cast(pa.large_binary()).fill_null(b"")
    hashes = hash_array(np.asarray(distinct, object), categorize=False)
    is_missing = np.asarray(pc.binary_length(distinct)) == 0
    return np.where(is_missing, NO_GROUP, hashes)[np.asarray(encoded.indices)]


def one_unit_each(groups: NDArray[np.integer], units: NDArray[np.integer]) -> NDArray[np.integer]:
    """Moves each group's rows to one of their units, such as a split's periods, chosen by hash.

    Units then hold whole groups. A group that lay within one unit stays there.
    """
    indices = np.asarray(pa.array(groups).dictionary_encode().indices)
    hashes = priorities(priorities(units, 0) ^ groups.astype(np.uint64), 0)
    lowest = np.full(len(groups), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(lowest, indices, hashes)
    is_chosen, chosen = hashes == lowest[indices], np.empty_like(units)
    chosen[indices[is_chosen]] = units[is_chosen]
    return chosen[indices]
