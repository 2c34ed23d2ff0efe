"""Large vocabularies, which are files: a value on each line, the commonest first.

A column that has one is stored twice: as its kind stores it, and as an id from here.

A vocabulary of any size holds a private value as its hash. A value that it lacks is then looked up
again, by its hash.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.columns import cells, personal_data
from estrata.columns.statistics import FIRST_VALUE, MISSING, UNSEEN, Vocabulary
from estrata.process.lazy import tf
from estrata.types import Tensor

# pandas writes the whole code 17 as 17.0 if another cell is empty.
_WITH_POINT = r"^(-?\d+)\.0$"
_BREAKS = cells.SPACES.replace("[", r"[\x00", 1)
_PRIME = 2**31 - 1
HASH_PREFIX = "hash:"
_SEARCHED_WHOLE = _HASHED_AT_ONCE = 200_000
_MULTIPLIERS = np.array([pow(48_271, place + 7, _PRIME) for place in range(256)], np.int64)


def keys(text: pa.Array) -> pa.Array:
    """One spelling for each value, which fits on a line."""
    # Most ids are plain, and matching is several times faster than replacing.
    if not pc.match_substring_regex(text, r"[^!-~]|\.0$").true_count:
        return text
    spaced = pc.utf8_trim(pc.replace_substring_regex(text, _BREAKS, " "), " ")
    return pc.replace_substring_regex(spaced, _WITH_POINT, r"\1")


def _served_keys(text: Tensor) -> Tensor:
    spaced = tf.strings.strip(tf.strings.regex_replace(text, _BREAKS, " "))
    return tf.strings.regex_replace(spaced, _WITH_POINT, r"\1")


def hashes(text: pa.Array) -> NDArray[np.int64]:
    """A weighted sum of the bytes, which TensorFlow's standard ops can repeat."""
    text = text.cast(pa.large_binary())
    offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :][: len(text) + 1]
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    places = np.arange(len(data)) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.append(0, np.cumsum(data * _MULTIPLIERS[places % len(_MULTIPLIERS)]))
    return np.diff(sums[offsets]) % _PRIME


def _served_hashes(text: Tensor) -> Tensor:
    characters = tf.strings.bytes_split(text)
    data = tf.io.decode_raw(tf.strings.reduce_join(text), tf.uint8)
    owners = characters.value_rowids()
    places = tf.range(tf.size(data, tf.int64)) - tf.gather(characters.row_starts(), owners)
    terms = tf.cast(data, tf.int64) * tf.gather(_MULTIPLIERS, places % len(_MULTIPLIERS))
    return tf.math.unsorted_segment_sum(terms, owners, tf.size(text)) % _PRIME


def as_hashes(text: pa.Array) -> pa.Array:
    """How a vocabulary would write each value, if it were private."""
    numbers = pa.array(hashes(personal_data.normalised(keys(text.cast(pa.string())))))
    written = pc.binary_join_element_wise(HASH_PREFIX, numbers.cast(pa.string()), "")
    return written.cast(text.type)


def by_served_hash(found: Tensor, absent: int, text: Tensor, look_up: Callable[..., Any]) -> Tensor:
    """What `look_up` found for the text, and where that is `absent`, for its hash."""
    places = tf.where(tf.equal(found, absent))
    numbers = _served_hashes(personal_data.normalised(_served_keys(tf.gather_nd(text, places))))
    again = look_up(HASH_PREFIX + tf.strings.as_string(numbers))
    return tf.tensor_scatter_nd_update(found, places, again)


def has_hashes(values: pa.Array) -> bool:
    return bool(pc.starts_with(values, HASH_PREFIX).true_count)


def hash_private(values: pa.Array, everything: bool = False) -> pa.Array:
    """With a hash in the place of each private value, or else of every value."""
    if everything:
        chosen = pc.invert(pc.starts_with(values, HASH_PREFIX))
    else:
        chosen = personal_data.is_private(values)
    if not chosen.true_count:
        return values
    return pc.replace_with_mask(values, chosen, as_hashes(values.filter(chosen)))


def without_repeats(values: pa.Array) -> pa.Array:
    """A repeated hash gives way to an entry that nothing matches, so that no id moves."""
    if not has_hashes(values):
        return values
    codes = values.dictionary_encode().indices.to_numpy()
    is_repeat = np.append(False, codes[1:] <= np.maximum.accumulate(codes)[:-1])
    fillers = [f"{HASH_PREFIX}-{place}" for place in np.flatnonzero(is_repeat)]
    return pc.replace_with_mask(values, pa.array(is_repeat), pa.array(fillers, values.type))


def as_lines(values: pa.Array) -> bytes:
    text = values.cast(pa.large_string())
    line_break, nothing = (pa.scalar(end, text.type) for end in ("\n", ""))
    lines = pc.binary_join_element_wise(text, nothing, line_break)
    size = pc.sum(pc.binary_length(lines)).as_py()
    return bytes(lines.buffers()[2][:size])


@functools.lru_cache(64)
def read_vocabulary(vocabulary: Vocabulary) -> pa.Array:
    """The value at place `i` has the id `FIRST_VALUE + i`."""
    whole = pa.array([storage.read_bytes(vocabulary.path)], pa.large_string())
    values = pc.split_pattern(whole, "\n").flatten()[:-1]
    if len(values) != vocabulary.size:
        raise OSError(f"{vocabulary.path} is cut short.")
    return values


@functools.lru_cache(64)
def _by_hash(vocabulary: Vocabulary) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The values' hashes in order, and the place of each."""
    values = read_vocabulary(vocabulary)
    starts = range(0, len(values), _HASHED_AT_ONCE)
    found = np.concatenate([hashes(values[i : i + _HASHED_AT_ONCE]) for i in starts])
    order = np.argsort(found)
    return found[order].astype(np.int32), order.astype(np.int32)


def _to_search(vocabulary: Vocabulary, wanted: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """Values and their places. The wanted are among them, so a batch need not pay for every id."""
    if vocabulary.size <= max(_SEARCHED_WHOLE, 10 * len(wanted)):
        return read_vocabulary(vocabulary), np.arange(vocabulary.size)
    ordered, places = _by_hash(vocabulary)
    own = np.unique(hashes(wanted)).astype(np.int32)
    starts = np.searchsorted(ordered, own)
    counts = np.searchsorted(ordered, own, "right") - starts
    found = places[np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())]
    return read_vocabulary(vocabulary).take(found), found


def _places(vocabulary: Vocabulary, wanted: pa.Array) -> NDArray[np.int64]:
    """With -1 for a value that the vocabulary lacks."""
    distinct = wanted.dictionary_encode()
    values, searched = _to_search(vocabulary, distinct.dictionary)
    # This way round, Arrow builds its hash table of the few values and not of the many.
    matches = np.asarray(pc.index_in(values, distinct.dictionary).fill_null(-1))
    places = np.full(len(distinct.dictionary), -1)
    places[matches[matches >= 0]] = searched[matches >= 0]
    return places[np.asarray(distinct.indices)]


def lookup(text: pa.Array, vocabulary: Vocabulary) -> NDArray[np.int32]:
    """From text, in which null is a missing value."""
    coded = text.fill_null("").dictionary_encode()
    wanted = keys(coded.dictionary).cast(pa.large_string())
    ids = np.full(len(wanted), UNSEEN, np.int32)
    if vocabulary.buckets:
        ids[:] = FIRST_VALUE + vocabulary.size + hashes(wanted) % vocabulary.buckets
    places = _places(vocabulary, wanted)
    if vocabulary.has_hashes:
        places[places < 0] = _places(vocabulary, as_hashes(wanted.filter(places < 0)))
    ids[places >= 0] = FIRST_VALUE + places[places >= 0]
    ids[np.asarray(pc.equal(wanted, ""))] = MISSING
    return ids[np.asarray(coded.indices)]


def is_unknown(vocabulary: Vocabulary, text: pa.Array) -> NDArray[np.bool_]:
    found = lookup(text, vocabulary)
    return (found == UNSEEN) | (found >= FIRST_VALUE + vocabulary.size)


def _table(vocabulary: Vocabulary) -> Any:
    """An export copies the file into its assets."""
    index = tf.lookup.TextFileIndex
    entries = tf.lookup.TextFileInitializer(
        vocabulary.path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER, vocabulary.size
    )
    return tf.lookup.StaticHashTable(entries, -1)


def lookup_in_graph(text: Tensor, vocabulary: Vocabulary) -> Tensor:
    """The same as `lookup` gives, from text in which "" is a missing value."""
    wanted, table = _served_keys(text), _table(vocabulary)
    places, others = table.lookup(wanted), tf.constant(UNSEEN, tf.int64)
    if vocabulary.has_hashes:
        places = by_served_hash(places, -1, wanted, table.lookup)
    if vocabulary.buckets:
        others = FIRST_VALUE + vocabulary.size + _served_hashes(wanted) % vocabulary.buckets
    ids = tf.cast(tf.where(places < 0, others, places + FIRST_VALUE), tf.int32)
    return tf.where(tf.equal(wanted, ""), MISSING, ids)
