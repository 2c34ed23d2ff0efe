"""What a kind of column provides, from a file's cells to the served graph."""

import abc
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.spelling import Spelling, TextBatch
from estrata.columns.statistics import Statistics
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.types import Floats, Tensor
from estrata.validation import FrozenModel

# The forms in which a column reaches the model, each a field of the stored rows.
NUMBERS, CODES, ARRAYS, LISTS = "numbers", "codes", "arrays", "lists"
Place = Callable[[int], str]
# Above this share of readable cells, the others are mistakes to report, not categories.
_MOSTLY = 0.9


class FileSample(NamedTuple):
    """What some files show of how they spell their values."""

    path: str
    samples: Mapping[str, pa.Array]
    read_all: Callable[["Column"], Iterable[TextBatch]]
    delimiter: str | None
    typed_numbers: Collection[str]
    decimal: str | None
    date_format: str | None
    unused: Callable[[], Iterable[pa.Array]]  # The first cells of a text table's other columns.


class LabelRanks(NamedTuple):
    """Of a sample of the training rows. Under a time split, also which are in its later half."""

    ranks: Floats
    is_late: NDArray[np.bool_] | None


class ExampleFeature(NamedTuple):
    """A column of `tf.Example` records: by type, each row's count of values and its first one.

    Those are only for columns of single values, of which `names` may list several that are alike:
    their rows then follow one another. For `LISTS`, `has` says which rows have a type.
    """

    records: Tensor
    has: Mapping[str, Tensor]
    counts: Mapping[str, Tensor]
    first: Mapping[str, Tensor]
    names: Sequence[str]

    def checked(self, values: Tensor, is_valid: Tensor, kind: str) -> Tensor:
        by_column = tf.reshape(is_valid, [len(self.names), tf.size(self.records)])
        messages = [f"The feature {name} takes one {kind}." for name in self.names]
        message = tf.gather(messages, tf.argmin(tf.reduce_all(by_column, 1)))
        return checked(values, is_valid, message)


class Bag(NamedTuple):
    """A column of the form `LISTS`, in int32: the ids of every row in turn, and each row's count.

    A row may have none.
    """

    ids: Tensor
    lengths: Tensor

    def ragged(self) -> Tensor:
        return tf.RaggedTensor.from_row_lengths(self.ids, self.lengths, validate=False)

    def take(self, places: Tensor) -> "Bag":
        rows = tf.gather(self.ragged(), places)
        return Bag(rows.values, tf.gather(self.lengths, places))


class Column(FrozenModel, abc.ABC):
    name: str
    kind: str
    missing: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # Of one row's value.
    written_as: str | None = None  # The training data's decimal mark or date format.
    unit: str | None = None  # What followed each of its numbers.
    is_id: bool = False  # Ids that differ in letter case are different ids.
    is_key: bool = False  # Copied as it is, padding included.

    form: ClassVar[str]
    is_amount: ClassVar[bool] = False  # A model can predict it as a number.
    takes_lists: ClassVar[bool] = False
    has_ordered_bins: ClassVar[bool] = False
    out_of_domain_word: ClassVar[str] = "unseen"  # For a value that is outside what is `domain`.
    served_as: ClassVar[np.dtype[Any]] = np.dtype(object)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def unnamed(self) -> "Column":
        return self.model_copy(update={"name": ""})

    def keep_kind_of(self, earlier: "Column") -> "Column":
        """This column, unless other rows have led to another kind: then the earlier one."""
        return self if self.kind == earlier.kind else earlier

    @property
    def is_scalar(self) -> bool:
        return self.form in (NUMBERS, CODES)

    @property
    @abc.abstractmethod
    def arrow_type(self) -> pa.DataType: ...

    @property
    def spelling(self) -> Spelling | None:
        """For a client, which must read this column's text as the training files were read."""
        return None

    @classmethod
    @abc.abstractmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        """Whether a column that begins with these values is of this kind."""

    def infer_settings(self, sample: pa.Array) -> "Column":
        """With what its first values show, such as the words that mean "missing"."""
        return self.model_copy(update={"missing": (*cells.MISSING_VALUE, *self.missing)})

    def looks_like_id(self, distinct: pa.Array) -> bool:
        """Asked if nearly every row has a value of its own."""
        return False

    @classmethod
    def detect_spellings(
        cls, columns: Sequence["Column"], files: FileSample
    ) -> dict[str, list[str]]:
        """For columns of this kind, the spellings that the files may be using."""
        return {}

    @classmethod
    def assume_spellings(
        cls, columns: Sequence["Column"], files: FileSample
    ) -> dict[str, list[str]]:
        """Spellings for many whole files at once.

        A cell that they can read must get the value that `detect_spellings` would give it.
        """
        return {}

    @classmethod
    def learn_spellings(cls, columns: Sequence["Column"], files: FileSample) -> list["Column"]:
        """Those of these columns whose spelling the training files show, with it."""
        found, learnt = cls.detect_spellings(columns, files), []
        for column in columns:
            if len(candidates := found.get(column.name, [])) == 1:
                text = pc.unique(column.text(files.samples[column.name])).drop_null()
                # Training files that disagree with each other say nothing about the next file.
                if not column.parse(text, candidates).null_count:
                    learnt.append(column.model_copy(update={"written_as": candidates[0]}))
        return learnt

    def can_cast(self, sample: pa.Array, spellings: Sequence[str]) -> bool:
        """Whether a format may parse the column as `arrow_type` itself, which is quicker."""
        return False

    def text(self, values: pa.Array) -> pa.Array:
        return cells.as_text(values, self.missing)

    def parse(self, text: pa.Array, spellings: Sequence[str]) -> pa.Array:
        """Null for a cell that cannot be read."""
        return text

    def parse_error(self, cell: str) -> str:
        return (
            f"{cell[:80]!r} in column {self.name!r} is not a {self.kind}. Correct it, list it in "
            "data.missing, or make the column a category in data.kinds."
        )

    def read(self, values: pa.Array, spellings: Sequence[str], place: Place) -> pa.Array:
        """A file's cells as `arrow_type`."""
        try:
            text = self.text(values)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"{place(0)}: column {self.name!r} holds {values.type}, not a {self.kind}."
            ) from None
        parsed = self.parse(text, spellings)
        if parsed.null_count > text.null_count:
            row = pc.index(pc.and_(parsed.is_null(), text.is_valid()), True).as_py()
            raise DataError(f"{place(row)}: {self.parse_error(text[row].as_py())}")
        return parsed

    def fit(self, values: pa.ChunkedArray, statistics: Statistics, of_its_kind: int) -> None:
        """Adds what the training rows show to the statistics."""

    @abc.abstractmethod
    def encode(self, values: pa.Array, statistics: Statistics) -> Any:
        """What `read` gave, in its form: a NumPy array, or Arrow lists of int32 for `LISTS`."""

    @abc.abstractmethod
    def encode_in_graph(self, raw: Tensor, statistics: Statistics) -> Tensor:
        """The same as `encode` gives, from a request's values and with standard ops.

        For `LISTS`, that is a `Bag`.
        """

    def serving_group(self, statistics: Statistics) -> Hashable:
        """Columns with equal keys are stacked, and share one call of `encode_in_graph`."""
        return self

    def id_count(self, statistics: Statistics) -> int:
        """For `CODES` and `LISTS`: every id is below this."""
        raise NotImplementedError

    def may_hold_ids(self, values: pa.ChunkedArray, labels: LabelRanks) -> bool:
        """Whether this sample calls for counting its values in every row."""
        return False

    def keeps_ids(self, size: int, coverage: float) -> bool:
        """Whether the `Vocabulary` that the count gave is worth a table."""
        return False

    def id_text(self, values: pa.Array) -> pa.Array:
        """What to count, with null for the missing."""
        raise NotImplementedError

    def row_id_text(self, values: pa.ChunkedArray) -> pa.Array:
        """One for each row, to measure drift in."""
        return self.id_text(values.combine_chunks())

    def lookup_text(self, values: pa.Array, stored: Any, statistics: Statistics) -> pa.Array:
        """What to look up in a large vocabulary, given what `encode` gave."""
        return self.id_text(values)

    def lookup_text_in_graph(self, raw: Tensor, served: Tensor, statistics: Statistics) -> Tensor:
        """The same, given what `encode_in_graph` gave, and with "" for the missing."""
        raise NotImplementedError

    def from_example(self, feature: ExampleFeature) -> Tensor:
        """A request's values. An absent or empty feature is a missing value."""
        whole = tf.strings.as_string(feature.first["int64"])
        text = tf.where(feature.counts["int64"] > 0, whole, feature.first["bytes"])
        is_valid = (sum(feature.counts.values()) <= 1) & tf.equal(feature.counts["float"], 0)
        return feature.checked(text, is_valid, self.kind)

    def parts(self, numbers: Any) -> dict[str, Any]:
        """More numeric inputs for the model, from stored numbers in an array or tensor alike."""
        return {}

    def relation(self, earlier: "Column", numbers: Mapping[str, Any]) -> dict[str, Any]:
        """The same, from this column and the previous one of its kind."""
        return {}

    def bin_edges(self, values: pa.ChunkedArray) -> list[Any] | None:
        """What parts the training rows into bins, to measure drift in."""
        return None

    def bin_indices(self, values: pa.ChunkedArray, cuts: list[Any]) -> NDArray[np.int64]:
        """From 0 to the number of cuts. It does not matter where a missing value goes."""
        raise NotImplementedError

    def domain(self, values: pa.ChunkedArray, statistics: Statistics) -> Any:
        """Which values training covered, as JSON. It ships in the export."""
        return None

    def exportable_edges(self, cuts: list[Any], known: Any) -> list[Any]:
        """Those of the cuts that may ship with it."""
        return cuts

    def is_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> NDArray[np.bool_]:
        raise NotImplementedError

    def expected_out_of_domain(self, values: pa.ChunkedArray, known: Any) -> float:
        """The share of strange values in new rows that are like these training rows."""
        raise NotImplementedError

    def levels(self, values: pa.Array) -> NDArray[np.int64]:
        """Equal for rows with about the same value."""
        return values.dictionary_encode(null_encoding="encode").indices.to_numpy().astype(np.int64)

    def amounts(self, values: pa.Array) -> Floats | None:
        """Values that could add up to a label."""
        return None


def grouped(columns: Iterable[Column], key: Callable[[Column], Hashable]) -> list[list[Column]]:
    """A graph that treats each group at once does not grow with the width of a table."""
    groups: dict[Hashable, list[Column]] = {}
    for column in columns:
        groups.setdefault(key(column), []).append(column)
    return list(groups.values())


def filled_text(sample: pa.Array, missing: Sequence[str]) -> pa.Array:
    """The cells that may be values of a quantity: none, if any of them is a code."""
    text = cells.as_text(sample, (*cells.MISSING_VALUE, *missing)).drop_null()
    # Leading zeros, or more digits than a double holds.
    codes = pc.match_substring_regex(pc.unique(text), r"^(0\d+|[+-]?\d{16,})$")
    return text[:0] if codes.true_count else text


def is_mostly_read(parsed: pa.Array, text: pa.Array) -> bool:
    share = 1 - parsed.null_count / len(text)
    # In a short file a single slip is a large share.
    return bool(share >= _MOSTLY or (share > 0.6 and parsed.null_count == 1))


def is_one_of(text: Tensor, words: Sequence[str]) -> Tensor:
    """Comparing would copy every cell once for each word."""
    if not words:
        return tf.zeros_like(text, tf.bool)
    return tf.strings.regex_full_match(text, "|".join(map(re.escape, words)))


def checked(values: Tensor, is_valid: Tensor, message: Any, shown: Tensor = None) -> Tensor:
    """Fails the request unless every row is valid, showing the first that is not."""
    data = [message] if shown is None else [message, tf.boolean_mask(shown, ~is_valid)]
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_valid), data, summarize=1)]):
        return tf.identity(values)
