"""The base class of list and text columns: a cell is split into items, which are categories."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells, ids, strings
from estrata.columns.arrow import unchunk
from estrata.columns.category import Category, VocabularyColumn
from estrata.columns.column import LISTS, ExampleFeature, LabelRanks, RaggedIds, checked
from estrata.columns.limits import MAX_CELL_BYTES, MAX_ROW_IDS
from estrata.columns.list_cells import BLANKS, ITEM_SEPARATOR
from estrata.columns.statistics import MISSING, Statistics
from estrata.process.lazy import tf
from estrata.types import Tensor

_STRIDE = 2**32  # A key, row * _STRIDE + id, sorts by row and then by id.
_INSPECTED_ROWS = 5000
_INSPECTED_BYTES = 1 << 20


class Items(NamedTuple):
    """All the rows' items, and the row of each. They are Arrow and NumPy arrays, or tensors."""

    values: Any
    rows: Any

    def unique_by_row(self) -> "Items":
        encoded = self.values.dictionary_encode()
        keys = np.unique(self.rows * _STRIDE + encoded.indices.to_numpy())
        return Items(encoded.dictionary.take(keys % _STRIDE), keys // _STRIDE)


def split(text: Any, separator: str = ITEM_SEPARATOR) -> Items:
    """Splits cells into trimmed items, and drops the empty ones."""
    if isinstance(text, pa.Array):
        parts = pc.split_pattern(text, separator)
        values, rows = strings.strip(parts.flatten()), pc.list_parent_indices(parts).to_numpy()
        is_filled = np.asarray(pc.not_equal(values, ""))
        return Items(values.filter(is_filled), rows[is_filled].astype(np.int64))
    indices, values, _ = tf.raw_ops.StringSplitV2(input=text, sep=separator)
    values = strings.strip(values)
    filled = tf.where(tf.not_equal(values, ""))[:, 0]
    return Items(tf.gather(values, filled), tf.gather(indices[:, 0], filled))


def first_cells(text: pa.Array) -> pa.Array:
    """Returns as many of the first cells as are cheap to split."""
    sizes = np.cumsum(pc.binary_length(text[:_INSPECTED_ROWS]).fill_null(0).to_numpy())
    return text[: min(max(int(np.searchsorted(sizes, _INSPECTED_BYTES)), 50), len(sizes))]


def _is_kept(position: Any, count: Any) -> Any:
    """Marks evenly spaced positions in a long row's sorted ids, so each id keeps its share."""
    return (position + 1) * MAX_ROW_IDS // count > position * MAX_ROW_IDS // count


class BagColumn(VocabularyColumn):
    """Encodes a row as its sorted ids. A row with no items gets the one id `MISSING`."""

    usual_length: int = 1

    form = LISTS
    keeps_repeats: ClassVar[bool]

    @property
    def size(self) -> int:
        return self.usual_length

    @property
    @abc.abstractmethod
    def item(self) -> Category:
        """The category column that learns the vocabulary and looks up the items."""

    @abc.abstractmethod
    def mark_items(self, text: Any) -> Any:
        """Returns the text with `ITEM_SEPARATOR` between its items."""

    def _single_items(self, text: Any) -> Items:
        if isinstance(text, pa.Array):
            text = text.fill_null("")
        text = strings.strip(strings.replace(text, BLANKS, " "))
        missing = cells.fold_text(pa.array(["", *self.missing]), ignore_case=False)
        return split(self.mark_items(strings.where(strings.is_one_of(text, missing), "", text)))

    def items(self, text: Any) -> Items:
        return self._single_items(text)

    def id_text(self, values: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Returns each item once for each row that has it."""
        items = self.items(unchunk(values)).unique_by_row().values
        return self.item.text(items).drop_null()

    def with_typical_length(self, text: pa.Array) -> "BagColumn":
        lengths = np.bincount(self.items(first_cells(text.drop_null())).rows, minlength=1)
        usual = math.ceil(np.clip(lengths, 1, MAX_ROW_IDS).mean())
        return self.model_copy(update={"usual_length": usual})

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        self.item.fit(pa.chunked_array([self.id_text(values)]), statistics, same_kind_count)

    def id_count(self, statistics: Statistics) -> int:
        large = statistics.large.get(self.name)
        return large.id_count if large else self.item.id_count(statistics)

    def may_hold_ids(self, values: pa.ChunkedArray, labels: LabelRanks) -> bool:
        return self.item.may_hold_ids(pa.chunked_array([self.id_text(values)]), labels)

    def encode(self, values: pa.Array, statistics: Statistics) -> pa.Array:
        items, rows = self.items(values)
        item_ids: Any = self.item.encode(items, statistics)
        if large := statistics.large.get(self.name):
            item_ids = ids.lookup(self.item.lookup_text(items, item_ids, statistics), large)
        keys = (rows * _STRIDE + item_ids)[item_ids != MISSING]
        empty = np.flatnonzero(np.bincount(keys // _STRIDE, minlength=len(values)) == 0)
        keys = np.concatenate([keys, empty * _STRIDE + MISSING])
        keys = np.sort(keys) if self.keeps_repeats else np.unique(keys)
        rows = keys // _STRIDE
        counts = np.bincount(rows, minlength=len(values))
        if counts.max(initial=0) > MAX_ROW_IDS:
            positions = np.arange(len(keys)) - (np.cumsum(counts) - counts)[rows]
            keys = keys[_is_kept(positions, counts[rows])]
        offsets = np.append(0, np.cumsum(np.minimum(counts, MAX_ROW_IDS))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, (keys % _STRIDE).astype(np.int32))

    def request_cells(self, raw: Tensor) -> Tensor:
        """Returns one string per row. A row that was sent as a padded list is joined."""
        raw = tf.compat.v1.placeholder_with_default(raw, None)  # Hides the shape from optimisers.
        shape = tf.shape(raw)
        raw = tf.reshape(raw, [shape[0], tf.reduce_prod(shape[1:])])
        text = tf.strings.reduce_join(raw, 1, separator=ITEM_SEPARATOR)
        text = tf.strings.regex_replace(text, f"{ITEM_SEPARATOR}+$", "")
        return checked(text, tf.strings.length(text) <= MAX_CELL_BYTES, self.parse_error(""))

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> RaggedIds:
        text = self.request_cells(raw)
        items, rows = self.items(text)
        item_ids = self.item.encode_in_graph(items, statistics)
        if large := statistics.large.get(self.name):
            lookup_text = self.item.lookup_text_in_graph(items, item_ids, statistics)
            item_ids = ids.lookup_in_graph(lookup_text, large)
        item_ids = tf.cast(item_ids, tf.int64)

        def count_by_row(keys: Tensor) -> Tensor:
            return tf.math.unsorted_segment_sum(tf.ones_like(keys), keys // _STRIDE, tf.size(text))

        filled = tf.where(tf.not_equal(item_ids, MISSING))[:, 0]
        keys = tf.gather(rows * _STRIDE + item_ids, filled)
        empty = tf.where(tf.equal(count_by_row(keys), 0))[:, 0]
        keys = tf.concat([keys, empty * _STRIDE + MISSING], 0)
        keys = keys if self.keeps_repeats else tf.unique(keys).y
        keys = -tf.math.top_k(-keys, tf.size(keys)).values
        rows, counts = keys // _STRIDE, count_by_row(keys)
        starts = tf.gather(tf.cumsum(counts, exclusive=True), rows)
        is_kept = _is_kept(tf.range(tf.size(keys, tf.int64)) - starts, tf.gather(counts, rows))
        kept_ids = tf.gather(keys % _STRIDE, tf.where(is_kept)[:, 0])
        lengths = tf.minimum(counts, MAX_ROW_IDS)
        return RaggedIds(tf.cast(kept_ids, tf.int32), tf.cast(lengths, tf.int32))

    def from_example(self, feature: ExampleFeature) -> Tensor:
        def joined(type_name: str, dtype: Any) -> Tensor:
            records = tf.where(feature.has[type_name], feature.records, "")
            spec = {self.name: tf.io.VarLenFeature(dtype)}
            parsed = tf.io.parse_example(records, spec)[self.name]
            items = parsed.values if dtype == tf.string else tf.strings.as_string(parsed.values)
            return tf.strings.unsorted_segment_join(
                items, parsed.indices[:, 0], tf.size(records), ITEM_SEPARATOR
            )

        text = joined("bytes", tf.string) + joined("int64", tf.int64)
        message = f"The feature {self.name} takes text or whole numbers."
        return checked(text, ~feature.has["float"], message)

    def _random_item(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Picks one item from each row, since drift's tests need independent values."""
        items, rows = self._single_items(unchunk(values)).unique_by_row()
        counts = np.bincount(rows, minlength=len(values))
        indices = np.cumsum(counts) - 1 - np.random.default_rng(0).integers(np.maximum(counts, 1))
        return pa.chunked_array([items.take(pa.array(indices, mask=counts == 0))])

    def row_id_text(self, values: pa.ChunkedArray) -> pa.Array:
        return unchunk(self._random_item(values))

    def bin_edges(self, values: pa.ChunkedArray) -> list[str]:
        return self.item.bin_edges(self._random_item(values))

    def bin_indices(self, values: pa.ChunkedArray, edges: list[Any]) -> NDArray[np.int64]:
        return self.item.bin_indices(self._random_item(values), edges)

    def is_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> NDArray[np.bool_]:
        return self.item.is_out_of_domain(self._random_item(values), domain)

    def expected_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> float:
        items, rows = self._single_items(unchunk(values)).unique_by_row()
        if not len(items):
            return 0.0
        item_share = self.item.expected_out_of_domain(pa.chunked_array([items]), domain)
        return item_share * len(np.unique(rows)) / len(values)
