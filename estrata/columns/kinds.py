"""The kinds (types) of column, such as number or text, and how a column's kind is inferred."""

from collections.abc import Sequence
from typing import Annotated, Any

import pyarrow as pa
from pydantic import BeforeValidator, SerializeAsAny

from estrata.columns import cells, ids, personal_data
from estrata.columns.array import Array
from estrata.columns.category import Boolean, Category, with_variants
from estrata.columns.column import LISTS, Column
from estrata.columns.lists import List
from estrata.columns.number import Number
from estrata.columns.statistics import as_floats
from estrata.columns.text import Text
from estrata.columns.timestamp import Timestamp
from estrata.validation import one_of

# From general to specific. Inference picks the last kind that matches a column's values.
KINDS: dict[str, type[Column]] = {
    "category": Category,
    "text": Text,
    "timestamp": Timestamp,
    "boolean": Boolean,
    "number": Number,
    "array": Array,
    "list": List,
}


def _load_column(stored: Any) -> Any:
    if isinstance(stored, dict):
        return KINDS[one_of(KINDS, stored.get("kind"))](**stored)
    return stored


AnyColumn = Annotated[Column, BeforeValidator(_load_column), SerializeAsAny()]


def hashed(column: Column, values: pa.Array) -> pa.Array:
    """Returns a vocabulary's values as an export may hold them, with private ones hashed."""
    is_all_private = isinstance(column, Text) and not column.has_placeholders
    return ids.hash_private(values, everything=is_all_private)


def hashed_vocabulary(column: Column, values: Sequence[str]) -> tuple[str, ...]:
    return tuple(ids.without_repeats(hashed(column, pa.array(values, pa.string()))).to_pylist())


def _has_recurring_cards(sample: pa.Array, missing: Sequence[str]) -> bool:
    """Whether the values are recurring card numbers, which rounding as numbers would merge."""
    text = cells.as_text(sample[:100], (*cells.MISSING_VALUE, *missing)).drop_null()
    is_card = personal_data.are_cards(as_floats(cells.parse_numbers(text, ".")))
    filled = sample.drop_null()
    return bool(is_card.sum() > 0.9 * len(is_card) and 2 * len(filled.unique()) <= len(filled))


def infer_column(
    name: str,
    sample: pa.Array,
    kind: str | None = None,
    missing: Sequence[str] = (),
    date_format: str | None = None,
    is_feature: bool = False,
) -> Column:
    """Infers a column from its first values. `missing` has extra words for a missing value.

    Only a feature can be inferred as a list or as text. As a label, `Action|Comedy` is one class.
    """
    kinds = [k for k in reversed(KINDS) if is_feature or KINDS[k].form != LISTS]
    if not kind:
        kind = next(k for k in kinds if KINDS[k].matches(sample, missing, date_format))
        if kind == "number" and is_feature and _has_recurring_cards(sample, missing):
            kind = "category"
    column = KINDS[kind](name=name, kind=kind, missing=with_variants(missing))
    return column.infer_settings(sample)
