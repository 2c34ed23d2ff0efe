"""Large vocabularies: text files with one value per line, the commonest first.

A column with a large vocabulary is encoded twice: in its kind's usual way, and as an id from here.

Any vocabulary, large or small, holds a private value as its hash. So a value that is not found is
looked up again by its hash.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.columns import personal_data
from estrata.columns.list_cells import BLANKS
from estrata.columns.statistics import FIRST_VALUE, MISSING, UNSEEN, Vocabulary
from estrata.process.lazy import tf
from estrata.types import Tensor

# pandas writes the integer 17 as 17.0 if the column has an empty cell.
_WITH_POINT = r"^(-?\d+)\.0$"
_PRIME = 2**31 - 1
HASH_PREFIX = "hash:"
_MAX_FULL_SCAN = 200_000
_HASHED_AT_ONCE = 200_000
_MULTIPLIERS = np.array([pow(48_271, index + 7, _PRIME) for index in range(256)], np.int64)


def keys(text: pa.Array) -> pa.Array:
    """Normalises whitespace, line breaks included, and rewrites 17.0 as 17."""
    # Most ids are plain, and matching is several times faster than replacing.
    if not pc.match_substring_regex(text, r"[^!-~]|\.0$").true_count:
        return text
    spaced = pc.utf8_trim(pc.replace_substring_regex(text, BLANKS, " "), " ")
    return pc.replace_substring_regex(spaced, _WITH_POINT, r"\1")


def _keys_in_graph(text: Tensor) -> Tensor:
    spaced = tf.strings.strip(tf.strings.regex_replace(text, BLANKS, " "))
    return tf.strings.regex_replace(spaced, _WITH_POINT, r"\1")


def hashes(text: pa.Array) -> NDArray[np.int64]:
    """Hashes text as a weighted sum of its bytes, which standard TensorFlow ops can repeat."""
    text = text.cast(pa.large_binary())
    offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    positions = np.arange(len(data)) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.append(0, np.cumsum(data * _MULTIPLIERS[positions % len(_MULTIPLIERS)]))
    return np.diff(sums[offsets]) % _PRIME


def _hashes_in_graph(text: Tensor) -> Tensor:
    characters = tf.strings.bytes_split(text)
    data = tf.io.decode_raw(tf.strings.reduce_join(text), tf.uint8)
    row_ids = characters.value_rowids()
    positions = tf.range(tf.size(data, tf.int64)) - tf.gather(characters.row_starts(), row_ids)
    terms = tf.cast(data, tf.int64) * tf.gather(_MULTIPLIERS, positions % len(_MULTIPLIERS))
    return tf.math.unsorted_segment_sum(terms, row_ids, tf.size(text)) % _PRIME


def as_hashes(text: pa.Array) -> pa.Array:
    """Returns each value as a vocabulary would write it if it were private."""
    numbers = pa.array(hashes(personal_data.normalised(keys(text.cast(pa.string())))))
    written = pc.binary_join_element_wise(HASH_PREFIX, numbers.cast(pa.string()), "")
    return written.cast(text.type)


def retry_by_hash(ids: Tensor, absent: int, text: Tensor, look_up: Callable[..., Any]) -> Tensor:
    """Returns `ids`, with each `absent` entry looked up again by the hash of its text."""
    indices = tf.where(tf.equal(ids, absent))
    hashed = _hashes_in_graph(personal_data.normalised(_keys_in_graph(tf.gather_nd(text, indices))))
    retried = look_up(HASH_PREFIX + tf.strings.as_string(hashed))
    return tf.tensor_scatter_nd_update(ids, indices, retried)


def has_hashes(values: pa.Array) -> bool:
    return bool(pc.starts_with(values, HASH_PREFIX).true_count)


def hash_private(values: pa.Array, everything: bool = False) -> pa.Array:
    """Replaces each private value, or else every value, with its hash."""
    if everything:
        chosen = pc.invert(pc.starts_with(values, HASH_PREFIX))
    else:
        chosen = personal_data.is_private(values)
    if not chosen.true_count:
        return values
    return pc.replace_with_mask(values, chosen, as_hashes(values.filter(chosen)))


def without_repeats(values: pa.Array) -> pa.Array:
    """Replaces a repeated hash with an entry that matches nothing, so that no id moves."""
    if not has_hashes(values):
        return values
    indices = values.dictionary_encode().indices.to_numpy()
    is_repeat = np.append(False, indices[1:] <= np.maximum.accumulate(indices)[:-1])
    fillers = [f"{HASH_PREFIX}-{index}" for index in np.flatnonzero(is_repeat)]
    return pc.replace_with_mask(values, pa.array(is_repeat), pa.array(fillers, values.type))


def as_lines(values: pa.Array) -> bytes:
    text = values.cast(pa.large_string())
    line_break, nothing = (pa.scalar(end, text.type) for end in ("\n", ""))
    lines = pc.binary_join_element_wise(text, nothing, line_break)
    size = pc.sum(pc.binary_length(lines)).as_py()
    return bytes(lines.buffers()[2][:size])


@functools.lru_cache(64)
def read_vocabulary(vocabulary: Vocabulary) -> pa.Array:
    """Returns the values. The one at index `i` has the id `FIRST_VALUE + i`."""
    contents = pa.array([storage.read_bytes(vocabulary.path)], pa.large_string())
    values = pc.split_pattern(contents, "\n").flatten()[:-1]
    if len(values) != vocabulary.size:
        raise OSError(f"{vocabulary.path} is cut short.")
    return values


@functools.lru_cache(64)
def _by_hash(vocabulary: Vocabulary) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns the values' sorted hashes, and the index of each hash's value."""
    values = read_vocabulary(vocabulary)
    starts = range(0, len(values), _HASHED_AT_ONCE)
    value_hashes = np.concatenate([hashes(values[i : i + _HASHED_AT_ONCE]) for i in starts])
    order = np.argsort(value_hashes)
    return value_hashes[order].astype(np.int32), order.astype(np.int32)


def _candidates(vocabulary: Vocabulary, wanted: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """Returns the values that may match `wanted`, and their indices, to save a full scan."""
    if vocabulary.size <= max(_MAX_FULL_SCAN, 10 * len(wanted)):
        return read_vocabulary(vocabulary), np.arange(vocabulary.size)
    ordered, order = _by_hash(vocabulary)
    wanted_hashes = np.unique(hashes(wanted)).astype(np.int32)
    starts = np.searchsorted(ordered, wanted_hashes)
    counts = np.searchsorted(ordered, wanted_hashes, "right") - starts
    offsets = np.repeat(starts - np.cumsum(counts) + counts, counts)
    indices = order[offsets + np.arange(counts.sum())]  # All of the ranges, concatenated.
    return read_vocabulary(vocabulary).take(indices), indices


def _indices_of(vocabulary: Vocabulary, wanted: pa.Array) -> NDArray[np.int64]:
    """Returns each wanted value's index in the vocabulary, or -1."""
    distinct = wanted.dictionary_encode()
    values, searched = _candidates(vocabulary, distinct.dictionary)
    # Arrow hashes the second argument, so pass the few wanted values there.
    matches = np.asarray(pc.index_in(values, distinct.dictionary).fill_null(-1))
    indices = np.full(len(distinct.dictionary), -1)
    indices[matches[matches >= 0]] = searched[matches >= 0]
    return indices[np.asarray(distinct.indices)]


def lookup(text: pa.Array, vocabulary: Vocabulary) -> NDArray[np.int32]:
    """Returns the id of each text. Null is a missing value."""
    encoded = text.fill_null("").dictionary_encode()
    wanted = keys(encoded.dictionary).cast(pa.large_string())
    ids = np.full(len(wanted), UNSEEN, np.int32)
    if vocabulary.buckets:
        ids[:] = FIRST_VALUE + vocabulary.size + hashes(wanted) % vocabulary.buckets
    indices = _indices_of(vocabulary, wanted)
    if vocabulary.has_hashes:
        indices[indices < 0] = _indices_of(vocabulary, as_hashes(wanted.filter(indices < 0)))
    ids[indices >= 0] = FIRST_VALUE + indices[indices >= 0]
    ids[np.asarray(pc.equal(wanted, ""))] = MISSING
    return ids[np.asarray(encoded.indices)]


def is_unknown(vocabulary: Vocabulary, text: pa.Array) -> NDArray[np.bool_]:
    ids = lookup(text, vocabulary)
    return (ids == UNSEEN) | (ids >= FIRST_VALUE + vocabulary.size)


def lookup_in_graph(text: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Like `lookup`, for a tensor in which "" is a missing value."""
    wanted, index = _keys_in_graph(text), tf.lookup.TextFileIndex
    entries = tf.lookup.TextFileInitializer(  # An export copies the file into its assets.
        vocabulary.path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER, vocabulary.size
    )
    table = tf.lookup.StaticHashTable(entries, -1)
    indices, others = table.lookup(wanted), tf.constant(UNSEEN, tf.int64)
    if vocabulary.has_hashes:
        indices = retry_by_hash(indices, -1, wanted, table.lookup)
    if vocabulary.buckets:
        others = FIRST_VALUE + vocabulary.size + _hashes_in_graph(wanted) % vocabulary.buckets
    ids = tf.cast(tf.where(indices < 0, others, indices + FIRST_VALUE), tf.int32)
    return tf.where(tf.equal(wanted, ""), MISSING, ids)
