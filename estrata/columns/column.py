"""The base class of columns. A kind of column, such as number or text, is one subclass."""

import abc
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.parsing import CellFormat, TextBatch
from estrata.columns.statistics import Statistics
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.types import Floats, Tensor
from estrata.validation import FrozenModel

# A column's form is the type of tensor that the model gets: floats, category ids, fixed-shape
# arrays or ragged ids. Each form is one field of the stored rows.
NUMBERS, CODES, ARRAYS, LISTS = "numbers", "codes", "arrays", "lists"
RowLocator = Callable[[int], str]  # Maps a row's index to its location, such as "a.csv, line 12".
# The formats of numbers and times, by column: a `DecimalMark`, or the date formats.
FormatMap = Mapping[str, Sequence[str]]
# Above this share of readable cells, the others are mistakes to report, not categories.
_MIN_READABLE_SHARE = 0.9


class FileSample(NamedTuple):
    """The first rows of some files, and the options for detecting number and date formats."""

    path: str
    samples: Mapping[str, pa.Array]  # Each column's first values.
    read_all: Callable[["Column"], Iterable[TextBatch]]  # For when `samples` are ambiguous.
    delimiter: str | None
    typed_numbers: Collection[str]  # The format stores these as numbers, though text may arrive.
    decimal: str | None  # The user's option, as is `date_format`.
    date_format: str | None
    unused: Callable[[], Iterable[pa.Array]]  # The first cells of a delimited file's other columns.

    def text(self, column: "Column") -> pa.Array:
        return column.text(self.samples[column.name])


class LabelRanks(NamedTuple):
    """The label's ranks in a sample. With a time split, `is_late` marks the later half."""

    ranks: Floats
    is_late: NDArray[np.bool_] | None


class ExampleFeature(NamedTuple):
    """One feature of a batch of `tf.Example` records. The mappings are by type, such as "int64"."""

    records: Tensor
    has: Mapping[str, Tensor]  # For list columns, which rows hold that type.
    counts: Mapping[str, Tensor]  # For scalar columns, each row's number of values.
    first: Mapping[str, Tensor]  # For scalar columns, each row's first value.
    names: Sequence[str]  # The columns' names. Several scalar columns' rows are concatenated.

    def checked(self, values: Tensor, is_valid: Tensor, kind: str) -> Tensor:
        """Returns `values`, after a check that names the first column with an invalid row."""
        by_column = tf.reshape(is_valid, [len(self.names), tf.size(self.records)])
        messages = [f"The feature {name} takes one {kind}." for name in self.names]
        message = tf.gather(messages, tf.argmin(tf.reduce_all(by_column, 1)))
        return checked(values, is_valid, message)


class RaggedIds(NamedTuple):
    """An encoded list column, in int32: all the rows' ids, and how many each row has (maybe 0)."""

    ids: Tensor
    lengths: Tensor

    def ragged(self) -> Tensor:
        return tf.RaggedTensor.from_row_lengths(self.ids, self.lengths, validate=False)

    def take(self, indices: Tensor) -> "RaggedIds":
        rows = tf.gather(self.ragged(), indices)
        return RaggedIds(rows.values, tf.gather(self.lengths, indices))


class Column(FrozenModel, abc.ABC):
    """A column's name, kind and settings. Jobs store these fields, so their names must stay."""

    name: str
    kind: str
    missing: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # The shape of one row's value.
    written_as: str | None = None  # The training data's decimal mark or date format.
    unit: str | None = None  # Such as the "kg" of "1.25 kg".
    is_id: bool = False  # Ids that differ in letter case are different ids.
    is_key: bool = False  # Copied as it is, padding included.

    form: ClassVar[str]
    arrow_type: ClassVar[pa.DataType] = pa.string()
    is_amount: ClassVar[bool] = False  # A plain number, unlike a time or a category.
    takes_lists: ClassVar[bool] = False
    has_ordered_bins: ClassVar[bool] = False
    out_of_domain_word: ClassVar[str] = "unseen"  # What reports call a value outside `domain`.
    served_as: ClassVar[np.dtype[Any]] = np.dtype(object)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def unnamed(self) -> "Column":
        return self.model_copy(update={"name": ""})

    def keep_kind_of(self, earlier: "Column") -> "Column":
        """Returns this column, or the earlier run's if that was of another kind."""
        return self if self.kind == earlier.kind else earlier

    @property
    def is_scalar(self) -> bool:
        return self.form in (NUMBERS, CODES)

    @property
    def cell_format(self) -> CellFormat | None:
        """How the training files wrote this column's numbers or times. The export carries it."""
        return None

    @classmethod
    @abc.abstractmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        """Whether a column whose first values are `sample` is of this kind."""

    def infer_settings(self, sample: pa.Array) -> "Column":
        """Returns a copy with settings inferred from `sample`, such as its words for "missing"."""
        return self.model_copy(update={"missing": (*cells.MISSING_VALUE, *self.missing)})

    def looks_like_id(self, distinct: pa.Array) -> bool:
        """Whether a column whose values are nearly all distinct is a row id."""
        return False

    @classmethod
    def detect_formats(cls, columns: Sequence["Column"], files: FileSample) -> FormatMap:
        """Detects which decimal marks or date formats fit these files, for columns of this kind."""
        return {}

    @classmethod
    def assume_formats(cls, columns: Sequence["Column"], files: FileSample) -> FormatMap:
        """Returns formats that are safe for many files at once, without inspecting each file.

        Any cell that they can read must get the value that `detect_formats` would give it.
        """
        return {}

    @classmethod
    def learn_formats(cls, columns: Sequence["Column"], files: FileSample) -> list["Column"]:
        """Returns the columns whose format the training files prove, with `written_as` set."""
        detected, learnt = cls.detect_formats(columns, files), []
        for column in columns:
            if len(candidates := detected.get(column.name, [])) == 1:
                text = pc.unique(files.text(column)).drop_null()
                # Training files that disagree with each other say nothing about the next file.
                if not column.parse(text, candidates).null_count:
                    learnt.append(column.model_copy(update={"written_as": candidates[0]}))
        return learnt

    def can_cast(self, sample: pa.Array, formats: Sequence[str]) -> bool:
        """Whether the file's parser may produce `arrow_type` itself, which is quicker."""
        return False

    def text(self, values: pa.Array) -> pa.Array:
        return cells.as_text(values, self.missing)

    def parse(self, text: pa.Array, formats: Sequence[str]) -> pa.Array:
        """Converts text to `arrow_type`, with null for a cell that cannot be read."""
        return text

    def parse_error(self, cell: str) -> str:
        return (
            f"{cell[:80]!r} in column {self.name!r} is not a {self.kind}. Correct it, list it in "
            "data.missing, or make the column a category in data.kinds."
        )

    def read(self, values: pa.Array, formats: Sequence[str], locate_row: RowLocator) -> pa.Array:
        """Converts a file's cells to `arrow_type`. Raises `DataError` for an unreadable one."""
        try:
            text = self.text(values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"{locate_row(0)}: column {self.name!r} holds {values.type}, not a {self.kind}."
            ) from None
        parsed = self.parse(text, formats)
        if parsed.null_count > text.null_count:
            row = pc.index(pc.and_(parsed.is_null(), text.is_valid()), True).as_py()
            raise DataError(f"{locate_row(row)}: {self.parse_error(text[row].as_py())}")
        return parsed

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, same_kind_count: int) -> None:
        """Fits this column's statistics on training values, and adds them to `statistics`."""

    @abc.abstractmethod
    def encode(self, values: pa.Array, statistics: Statistics) -> Any:
        """Encodes what `read` returned: as a NumPy array, or as Arrow int32 lists for `LISTS`."""

    @abc.abstractmethod
    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        """Like `encode`, for a request's tensor, with standard ops. `LISTS` give `RaggedIds`."""

    def serving_group(self, statistics: Statistics) -> Hashable:
        """Returns a key. Columns with equal keys are stacked for one call of `encode_in_graph`."""
        return self

    def id_count(self, statistics: Statistics) -> int:
        """The number of ids, for `CODES` and `LISTS`."""
        raise NotImplementedError

    def may_hold_ids(self, values: pa.ChunkedArray, labels: LabelRanks) -> bool:
        """Whether this sample suggests many ids, so that every row should be counted."""
        return False

    def keeps_ids(self, size: int, coverage: float) -> bool:
        """Whether a large vocabulary of this size and coverage is worth an embedding table."""
        return False

    def id_text(self, values: pa.Array) -> pa.Array:
        """Returns the values to count for a large vocabulary, as text with null for missing."""
        raise NotImplementedError

    def row_id_text(self, values: pa.ChunkedArray) -> pa.Array:
        """Like `id_text`, with exactly one value for each row. Drift is measured on these."""
        return self.id_text(values.combine_chunks())

    def lookup_text(self, values: pa.Array, encoded: Any, statistics: Statistics) -> pa.Array:
        """Returns the text to look up in a large vocabulary. `encoded` is from `encode`."""
        return self.id_text(values)

    def lookup_text_in_graph(self, raw: Tensor, encoded: Tensor, statistics: Statistics) -> Tensor:
        """Like `lookup_text`, for tensors, and with "" for a missing value."""
        raise NotImplementedError

    def from_example(self, feature: ExampleFeature) -> Tensor:
        """Returns this column's values from `tf.Example`s. An absent feature is missing."""
        integers = tf.strings.as_string(feature.first["int64"])
        text = tf.where(feature.counts["int64"] > 0, integers, feature.first["bytes"])
        is_valid = (sum(feature.counts.values()) <= 1) & tf.equal(feature.counts["float"], 0)
        return feature.checked(text, is_valid, self.kind)

    def derived_inputs(self, numbers: Any) -> dict[str, Any]:
        """Returns more numeric inputs, such as a time's hour, from an array or a tensor."""
        return {}

    def relative_inputs(self, earlier: "Column", numbers: Mapping[str, Any]) -> dict[str, Any]:
        """Returns numeric inputs that compare this column with the previous one of its kind."""
        return {}

    def bin_edges(self, values: pa.ChunkedArray) -> list[Any] | None:
        """Returns the edges or values that cut the training rows into bins, to measure drift."""
        return None

    def bin_indices(self, values: pa.ChunkedArray, edges: list[Any]) -> NDArray[np.int64]:
        """Returns each value's bin, from 0 to `len(edges)`. A missing value may get any."""
        raise NotImplementedError

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        """Returns the range or the values that training covered, as JSON for the export."""
        return None

    def exportable_edges(self, edges: list[Any], domain: Any) -> list[Any]:
        """Returns the edges that reveal no private value, and so may be exported."""
        return edges

    def is_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> NDArray[np.bool_]:
        raise NotImplementedError

    def expected_out_of_domain(self, values: pa.ChunkedArray, domain: Any) -> float:
        """Estimates the share of values outside the domain, in new rows like these."""
        raise NotImplementedError

    def levels(self, values: pa.Array) -> NDArray[np.int64]:
        """Returns a number for each row, which is equal for rows with about the same value."""
        return values.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)


def grouped(columns: Iterable[Column], key: Callable[[Column], Hashable]) -> list[list[Column]]:
    """Groups columns by `key`. Handling each group at once keeps a wide table's graph small."""
    groups: dict[Hashable, list[Column]] = {}
    for column in columns:
        groups.setdefault(key(column), []).append(column)
    return list(groups.values())


def filled_text(sample: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Returns the non-missing cells. Returns no cells if any is an identifier such as 007."""
    text = cells.as_text(sample, (*cells.MISSING_VALUE, *missing)).drop_null()
    # Leading zeros, or more digits than a double holds.
    is_identifier = pc.match_substring_regex(pc.unique(text), r"^(0\d+|[+-]?\d{16,})$")
    return text[:0] if is_identifier.true_count else text


def is_mostly_read(parsed: pa.Array, text: pa.Array) -> bool:
    share = 1 - parsed.null_count / len(text)
    # In a short file a single typo is a large share.
    return bool(share >= _MIN_READABLE_SHARE or (share > 0.6 and parsed.null_count == 1))


def checked(values: Tensor, is_valid: Tensor, message: Any, shown: Tensor = None) -> Tensor:
    """Returns `values`, after an assertion that shows the first invalid row of `shown`."""
    data = [message] if shown is None else [message, tf.boolean_mask(shown, ~is_valid)]
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_valid), data, summarize=1)]):
        return tf.identity(values)
