"""What lists and text share: a cell is one string, and its items are looked up as categories."""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells, column, ids, strings
from estrata.columns.category import MISSING, Category
from estrata.columns.limits import MAX_CELL_BYTES, MAX_ROW_IDS
from estrata.columns.list_cells import BETWEEN, BLANKS
from estrata.columns.statistics import Statistics
from estrata.process.lazy import tf
from estrata.types import Tensor

_ROW = 2**32  # A row's number times this, plus an id, sorts by row and then by id.
_LOOKED_AT_ROWS, _LOOKED_AT_BYTES = 5000, 1 << 20


class Items(NamedTuple):
    """Every row's items in turn, and the row of each: in Arrow and NumPy, or as tensors."""

    values: Any
    rows: Any

    def once_a_row(self) -> "Items":
        coded = self.values.dictionary_encode()
        keys = np.unique(self.rows * _ROW + coded.indices.to_numpy())
        return Items(coded.dictionary.take(keys % _ROW), keys // _ROW)


def split(text: Any, separator: str = BETWEEN) -> Items:
    """Trimmed, and without the empty ones."""
    if isinstance(text, pa.Array):
        parts = pc.split_pattern(text, separator)
        values, rows = strings.trimmed(parts.flatten()), pc.list_parent_indices(parts).to_numpy()
        is_filled = np.asarray(pc.not_equal(values, ""))
        return Items(values.filter(is_filled), rows[is_filled].astype(np.int64))
    places, values, _ = tf.raw_ops.StringSplitV2(input=text, sep=separator)
    values = strings.trimmed(values)
    filled = tf.where(tf.not_equal(values, ""))[:, 0]
    return Items(tf.gather(values, filled), tf.gather(places[:, 0], filled))


def beginning(text: pa.Array) -> pa.Array:
    """As many of the first cells as are cheap to take apart."""
    sizes = np.cumsum(pc.binary_length(text[:_LOOKED_AT_ROWS]).fill_null(0).to_numpy())
    return text[: min(max(int(np.searchsorted(sizes, _LOOKED_AT_BYTES)), 50), len(sizes))]


def _is_kept(place: Any, count: Any) -> Any:
    """Of too many sorted ids, evenly spaced ones: the items' order has no say, and shares hold."""
    return (place + 1) * MAX_ROW_IDS // count > place * MAX_ROW_IDS // count


def _whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


class BagColumn(column.Column):
    """A row's ids are sorted. A row that has no item has the one id `MISSING`."""

    usual_length: int = 1

    form = column.LISTS
    keeps_repeats: ClassVar[bool]

    @property
    def size(self) -> int:
        return self.usual_length

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.string()

    @property
    @abc.abstractmethod
    def item(self) -> Category:
        """Learns the vocabulary and looks items up, under this column's name."""

    @abc.abstractmethod
    def parted(self, text: Any) -> Any:
        """With `BETWEEN` between the items."""

    def _singles(self, text: Any) -> Items:
        if isinstance(text, pa.Array):
            text = text.fill_null("")
        text = strings.trimmed(strings.replaced(text, BLANKS, " "))
        missing = cells.fold_text(pa.array(["", *self.missing]), ignore_case=False)
        return split(self.parted(strings.where(strings.is_one_of(text, missing), "", text)))

    def items(self, text: Any) -> Items:
        return self._singles(text)

    def id_text(self, values: pa.Array | pa.ChunkedArray) -> pa.Array:
        """What the vocabulary is learnt from: each item, once for each row that has it."""
        found = self.items(_whole(values)).once_a_row().values
        return self.item.text(found).drop_null()

    def measured(self, text: pa.Array) -> "BagColumn":
        lengths = np.bincount(self.items(beginning(text.drop_null())).rows, minlength=1)
        usual = math.ceil(np.clip(lengths, 1, MAX_ROW_IDS).mean())
        return self.model_copy(update={"usual_length": usual})

    def parse(self, text: pa.Array, spellings: Sequence[str]) -> pa.Array:
        return self.item.parse(text, spellings)

    def parse_error(self, cell: str) -> str:
        return self.item.parse_error(cell)

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, of_its_kind: int) -> None:
        self.item.fit(pa.chunked_array([self.id_text(values)]), statistics, of_its_kind)

    def id_count(self, statistics: Statistics) -> int:
        large = statistics.large.get(self.name)
        return large.id_count if large else self.item.id_count(statistics)

    def may_hold_ids(self, values: pa.ChunkedArray, labels: column.LabelRanks) -> bool:
        return self.item.may_hold_ids(pa.chunked_array([self.id_text(values)]), labels)

    def keeps_ids(self, size: int, coverage: float) -> bool:
        return self.item.keeps_ids(size, coverage)

    def _stored_ids(self, items: pa.Array, statistics: Statistics) -> Any:
        codes = self.item.encode(items, statistics)
        if not (large := statistics.large.get(self.name)):
            return codes
        return ids.lookup(self.item.lookup_text(items, codes, statistics), large)

    def _served_ids(self, items: Tensor, statistics: Statistics) -> Tensor:
        codes = self.item.encode_in_graph(items, statistics)
        if not (large := statistics.large.get(self.name)):
            return codes
        return ids.lookup_in_graph(self.item.lookup_text_in_graph(items, codes, statistics), large)

    def encode(self, values: pa.Array, statistics: Statistics) -> pa.Array:
        items, rows = self.items(values)
        found = self._stored_ids(items, statistics)
        keys = (rows * _ROW + found)[found != MISSING]
        empty = np.flatnonzero(np.bincount(keys // _ROW, minlength=len(values)) == 0)
        keys = np.concatenate([keys, empty * _ROW + MISSING])
        keys = np.sort(keys) if self.keeps_repeats else np.unique(keys)
        rows = keys // _ROW
        counts = np.bincount(rows, minlength=len(values))
        if counts.max(initial=0) > MAX_ROW_IDS:
            places = np.arange(len(keys)) - (np.cumsum(counts) - counts)[rows]
            keys = keys[_is_kept(places, counts[rows])]
        offsets = np.append(0, np.cumsum(np.minimum(counts, MAX_ROW_IDS))).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, (keys % _ROW).astype(np.int32))

    def request_cells(self, raw: Tensor) -> Tensor:
        """One string a row. A server feeds any shape, so a row may also be a padded list."""
        raw = tf.compat.v1.placeholder_with_default(raw, None)  # Hides the shape from optimisers.
        shape = tf.shape(raw)
        raw = tf.reshape(raw, [shape[0], tf.reduce_prod(shape[1:])])
        text = tf.strings.reduce_join(raw, 1, separator=BETWEEN)
        text = tf.strings.regex_replace(text, f"{BETWEEN}+$", "")
        return column.checked(text, tf.strings.length(text) <= MAX_CELL_BYTES, self.parse_error(""))

    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> column.Bag:
        text = self.request_cells(raw)
        items, rows = self.items(text)
        found = tf.cast(self._served_ids(items, statistics), tf.int64)

        def count_by_row(keys: Tensor) -> Tensor:
            return tf.math.unsorted_segment_sum(tf.ones_like(keys), keys // _ROW, tf.size(text))

        keys = tf.gather(rows * _ROW + found, tf.where(tf.not_equal(found, MISSING))[:, 0])
        empty = tf.where(tf.equal(count_by_row(keys), 0))[:, 0]
        keys = tf.concat([keys, empty * _ROW + MISSING], 0)
        keys = keys if self.keeps_repeats else tf.unique(keys).y
        keys = -tf.math.top_k(-keys, tf.size(keys)).values
        rows, counts = keys // _ROW, count_by_row(keys)
        starts = tf.gather(tf.cumsum(counts, exclusive=True), rows)
        is_kept = _is_kept(tf.range(tf.size(keys, tf.int64)) - starts, tf.gather(counts, rows))
        kept = tf.gather(keys % _ROW, tf.where(is_kept)[:, 0])
        lengths = tf.minimum(counts, MAX_ROW_IDS)
        return column.Bag(tf.cast(kept, tf.int32), tf.cast(lengths, tf.int32))

    def from_example(self, feature: column.ExampleFeature) -> Tensor:
        def joined(held: str, dtype: Any) -> Tensor:
            records = tf.where(feature.has[held], feature.records, "")
            found = tf.io.parse_example(records, {self.name: tf.io.VarLenFeature(dtype)})[self.name]
            items = found.values if dtype == tf.string else tf.strings.as_string(found.values)
            return tf.strings.unsorted_segment_join(
                items, found.indices[:, 0], tf.size(records), BETWEEN
            )

        text = joined("bytes", tf.string) + joined("int64", tf.int64)
        message = f"The feature {self.name} takes text or whole numbers."
        return column.checked(text, ~feature.has["float"], message)

    def _drawn(self, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """One item of each row, at random. Drift counts rows, which are independent."""
        items, rows = self._singles(_whole(values)).once_a_row()
        counts = np.bincount(rows, minlength=len(values))
        places = np.cumsum(counts) - 1 - np.random.default_rng(0).integers(np.maximum(counts, 1))
        return pa.chunked_array([items.take(pa.array(places, mask=counts == 0))])

    def row_id_text(self, values: pa.ChunkedArray) -> pa.Array:
        return _whole(self._drawn(values))

    def bin_edges(self, values: pa.ChunkedArray) -> list[str]:
        return self.item.bin_edges(self._drawn(values))

    def bin_indices(self, values: pa.ChunkedArray, cuts: list[Any]) -> NDArray[np.int64]:
        return self.item.bin_indices(self._drawn(values), cuts)

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        return self.item.domain(values, statistics)

    def exportable_edges(self, cuts: list[Any], known: Any) -> list[Any]:
        return self.item.exportable_edges(cuts, known)

    def is_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> NDArray[np.bool_]:
        return self.item.is_out_of_domain(self._drawn(values), known)

    def expected_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> float:
        items, rows = self._singles(_whole(values)).once_a_row()
        if not len(items):
            return 0.0
        of_items = self.item.expected_out_of_domain(pa.chunked_array([items]), known)
        return of_items * len(np.unique(rows)) / len(values)
