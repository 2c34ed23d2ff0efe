"""What each column is, and what the job does with it."""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pydantic

from serving import cells
from serving.columns import is_text
from serving.spelling import Spelling
from trainer.job import Kind, ReadOptions, Section, Task
from trainer.kinds import array

# Above this share of readable cells, the others are mistakes to report, not categories.
_MOSTLY = 0.9
_NOT_A_QUANTITY = r"^(0\d+|[+-]?\d{16,})$"  # Leading zeros, or more digits than a double holds.
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid|index|no|nr)$)|[a-z]I[dD]$")
_TOKEN = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[\w+/=-]{6,}")  # Such as base 62 or 64.
_WHOLE_CODE = re.compile(r"(-?\d+)(\.0)?")


class Column(Section):
    name: str
    kind: Kind
    missing: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()  # Of one row's array.
    written_as: str | None = None  # The training data's decimal mark or date format.
    unit: str | None = None  # What followed each of its numbers.
    is_id: bool = False  # Ids that differ in letter case are different ids.
    is_key: bool = False  # Copied as it is, padding included.

    @property
    def spelling(self) -> Spelling:
        return Spelling(self.kind == "timestamp", self.written_as, self.missing, self.unit)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def arrow_type(self) -> pa.DataType:
        return {
            "number": pa.float64(),
            "category": pa.string(),
            "boolean": pa.bool_(),
            "timestamp": cells.TIMESTAMP,
            "array": pa.list_(pa.float32(), self.size),
        }[self.kind]


class Schema(Section):
    task: Task
    features: tuple[Column, ...]
    labels: tuple[Column, ...]
    key: Column | None = None
    extras: tuple[Column, ...] = ()  # Slice columns that are not features.
    classes: tuple[str, ...] = ()
    read_options: ReadOptions = ReadOptions()
    label_map: dict[str, str] = {}

    @pydantic.field_validator("key")
    @classmethod
    def _marked_as_key(cls, key: Column | None) -> Column | None:
        return key and key.model_copy(update={"is_key": True})

    @property
    def spellings(self) -> dict[str, Spelling]:
        return {column.name: column.spelling for column in self.of_kind("number", "timestamp")}

    @property
    def columns(self) -> tuple[Column, ...]:
        return (*self.features, *self.labels, *([self.key] if self.key else []), *self.extras)

    @property
    def outputs(self) -> int:
        """The width of the network's last layer: two classes need one logit."""
        if self.task == "regression":
            return len(self.labels)
        return 1 if len(self.classes) == 2 else len(self.classes)

    @property
    def cells_per_row(self) -> int:
        """Without slice columns, which must have no say in how the model is trained."""
        return sum(column.size for column in self.columns) - len(self.extras)

    def of_kind(self, *kinds: Kind) -> list[Column]:
        return [column for column in self.features if column.kind in kinds]


def _readable_share(parsed: pa.Array, text: pa.Array) -> float:
    return float((len(parsed) - parsed.null_count) / max(len(text) - text.null_count, 1))


def _mostly(parsed: pa.Array, text: pa.Array) -> bool:
    unreadable = pc.unique(text.filter(pc.and_(parsed.is_null(), text.is_valid())))
    share = _readable_share(parsed, text)
    # In a short file a single slip is a large share.
    return share >= _MOSTLY or (
        share > 0.6 and parsed.null_count - text.null_count == len(unreadable) == 1
    )


def infer_kind(sample: pa.Array, options: ReadOptions) -> Kind:
    kind = sample.type
    if array.holds_arrays(sample):
        return "array"
    if pa.types.is_boolean(kind):
        return "boolean"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return "timestamp"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    text = cells.as_text(sample, (*cells.MISSING_VALUE, *options.missing)).drop_null()
    distinct = pc.unique(text)
    if not len(text) or pc.any(pc.match_substring_regex(distinct, _NOT_A_QUANTITY)).as_py():
        return "category"
    if cells.common_unit(text[:5000]):
        return "number"
    if any(_mostly(cells.parse_numbers(text[:5000], mark), text[:5000]) for mark in ".,"):
        return "number"
    truths = cells.parse_booleans(distinct)
    if not truths.null_count and len(pc.unique(truths)) == 2:
        return "boolean"
    formats = [options.date_format] if options.date_format else []
    for date_format in formats + cells.date_formats(text[:5000]):
        if _mostly(cells.parse_times(text[:5000], date_format), text[:5000]):
            return "timestamp"
    return "category"


def other_spelling(code: str) -> str | None:
    """pandas writes the whole code 17 as 17.0 if another cell is empty."""
    if not (whole := _WHOLE_CODE.fullmatch(code)):
        return None
    return whole[1] if whole[2] else f"{whole[1]}.0"


def _holds_ids(name: str, values: Sequence[str]) -> bool:
    tokens = sum(bool(_TOKEN.fullmatch(value)) for value in values)
    return bool(ID_NAME.search(name)) or 2 * tokens > max(len(values), 20)


def describe(name: str, kind: Kind, sample: pa.Array, extra_missing: Sequence[str]) -> Column:
    """Settles which spellings mean "missing" in a column."""
    extra_missing = (*extra_missing, *filter(None, map(other_spelling, extra_missing)))
    if kind == "array":
        shape = array.first_shape(name, sample)
        return Column(name=name, kind=kind, shape=shape, missing=extra_missing)
    if kind != "category":
        missing = (*cells.MISSING_VALUE, *extra_missing)
        has_text = kind == "number" and is_text(sample.type)
        unit = cells.common_unit(cells.as_text(sample[:5000], missing)) if has_text else None
        return Column(name=name, kind=kind, missing=missing, unit=unit)
    missing = (*cells.MISSING_TEXT, *extra_missing)
    text = cells.as_text(sample, missing)
    others = [value for value in pc.unique(text).drop_null()[:1000].to_pylist() if value != "NA"]
    codes = sum(value.isalpha() and value.isupper() and len(value) <= 4 for value in others)
    # "NA" is a value among codes such as US and EMEA, or where blanks already mark the missing.
    has_both = text.null_count and pc.any(pc.equal(text, "NA")).as_py()
    if codes * 2 <= len(others) and not has_both:
        missing = (*missing, "NA")
    return Column(name=name, kind=kind, missing=missing, is_id=_holds_ids(name, others))
