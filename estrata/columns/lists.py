"""Columns in which a row holds any number of values, in no order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells, list_cells, strings
from estrata.columns.arrow import is_list, is_text
from estrata.columns.bag import BagColumn, first_cells, split
from estrata.columns.category import Category
from estrata.columns.column import Column, checked
from estrata.columns.list_cells import BLANKS, BRACKETED, HAS_ESCAPE, ITEM_SEPARATOR
from estrata.columns.number import Number
from estrata.columns.text import Text
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.types import Tensor

_SEPARATORS = (ITEM_SEPARATOR, "|", ";", ",")
_QUOTED = rf""""({list_cells.DOUBLE_QUOTED})"|'({list_cells.SINGLE_QUOTED})'"""
_PART = rf"""{_QUOTED}|None|([^ ,\[\]"']+)|[ ,\[\]]+"""
_MIN_CELLS = 5


def _without_brackets(text: Any) -> Any:
    is_bracketed = strings.matches(text, BRACKETED)
    bracketed = strings.where(is_bracketed, text, "")
    parts = strings.replace(bracketed, _PART, rf"\1\2\3{ITEM_SEPARATOR}")
    return strings.where(is_bracketed, strings.replace(parts, r"\\(.)", r"\1"), text)


def _filled_cells(sample: pa.Array, missing: Sequence[str]) -> pa.Array:
    text = cells.as_text(list_cells.to_text(sample), (*cells.MISSING_TEXT, *missing)).drop_null()
    return strings.replace(text, BLANKS, " ")


def _are_ids(items: pa.Array, lengths: np.ndarray) -> bool:
    """Whether the items are integers, and the rows are not mostly arrays of one size."""
    if strings.matches(items, r"^(-?\d+(\.0*)?|null|nan|NaN)$").false_count:
        return False
    sizes = np.bincount(lengths, minlength=1)
    is_array = sizes.argmax() > 2 and sizes.max() > 0.98 * len(lengths)
    return int(np.count_nonzero(sizes)) > 1 and not is_array


def _mixes_freely(distinct: pa.Array, separator: str) -> bool:
    """Whether items recur at varying positions, unlike the parts of an address or a path."""
    items, rows = split(distinct, separator)
    lengths = np.bincount(rows, minlength=1)
    if np.count_nonzero(lengths > 1) < _MIN_CELLS or np.ptp(lengths) == 0:
        return False
    item_ids = items.dictionary_encode().indices.to_numpy().astype(np.int64)
    from_start = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]

    def varies(positions: np.ndarray) -> np.ndarray:
        taken = np.unique(item_ids * (len(rows) + 1) + positions)
        return np.bincount(taken // (len(rows) + 1))[item_ids] > 1

    recurs = np.bincount(item_ids)[item_ids] > 1
    moves = varies(from_start) & varies(lengths[rows] - from_start)
    return bool(recurs.mean() >= 0.25 and moves[recurs].mean() >= 0.3)


def _separator(text: pa.Array) -> str | None:
    distinct = first_cells(pc.unique(text))
    return next((each for each in _SEPARATORS if _mixes_freely(distinct, each)), None)


class List(BagColumn):
    kind: str = "list"
    separator: str | None = "|"

    keeps_repeats = True
    takes_lists = True

    @property
    def item(self) -> Category:
        return Category(name=self.name, missing=self.missing, is_id=self.is_id)

    @classmethod
    def matches(cls, sample: pa.Array, missing: Sequence[str], date_format: str | None) -> bool:
        if is_list(sample.type):
            return cls._holds_lists(sample.drop_null())
        if not is_text(sample.type):
            return False
        if not strings.matches(sample, rf"[\[{''.join(_SEPARATORS)}]").true_count:
            return False
        text = _filled_cells(sample, missing)
        is_bracketed = strings.matches(text, BRACKETED)
        if is_bracketed.true_count:
            # A tf.Example feature that has one value is read as that value, without brackets.
            bare = text.filter(pc.invert(is_bracketed))
            text = pa.concat_arrays([first_cells(text.filter(is_bracketed)), first_cells(bare)])
            items, rows = split(_without_brackets(text))
            if strings.matches(text, r"""^\[.*["']""").true_count:
                return is_bracketed.true_count > len(bare) or not Text.matches(bare, missing, None)
            return _are_ids(items, np.bincount(rows, minlength=len(text)))
        separator = _separator(text)
        if separator == ",":  # A comma also separates thousands, and clauses.
            items = split(first_cells(text), separator).values
            if Number.matches(sample, missing, date_format) or Text.matches(items, missing, None):
                return False
        return separator is not None

    @staticmethod
    def _holds_lists(sample: pa.Array) -> bool:
        item_type = sample.type.value_type
        if is_text(item_type) or item_type in (pa.string_view(), pa.binary(), pa.large_binary()):
            return True
        lengths = pc.list_value_length(sample).to_numpy()
        is_numeric = pa.types.is_integer(item_type) or pa.types.is_floating(item_type)
        if not is_numeric or len(np.unique(lengths)) < 2:
            return False
        return _are_ids(cells.as_text(sample.flatten()[:100_000], ()), lengths)

    def infer_settings(self, sample: pa.Array) -> Column:
        try:
            text = _filled_cells(sample, self.missing)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            raise DataError(
                f"Column {self.name!r} holds {sample.type}, not lists of text or whole numbers. "
                "List it in data.ignore."
            ) from None
        separator: str | None
        if is_list(sample.type) or strings.matches(text, BRACKETED).true_count:
            separator = None if pc.match_substring(text, "|").true_count else "|"
        else:
            present = (each for each in _SEPARATORS if pc.match_substring(text, each).true_count)
            separator = _separator(text) or next(present, "|")
        separated = self.model_copy(update={"separator": separator})
        item = self.item.infer_settings(separated.items(first_cells(text)).values)
        learnt = separated.model_copy(update={"missing": item.missing, "is_id": item.is_id})
        return learnt.with_typical_length(text)

    def text(self, values: pa.Array) -> pa.Array:
        return cells.as_text(list_cells.to_text(values), ("[]", *self.missing))

    def mark_items(self, text: Any) -> Any:
        text = _without_brackets(text)
        if not self.separator:
            return text
        return strings.replace(text, f"[{self.separator}]", ITEM_SEPARATOR)

    def request_cells(self, raw: Tensor) -> Tensor:
        text = tf.strings.regex_replace(super().request_cells(raw), BLANKS, " ")
        has_escape = strings.matches(text, BRACKETED) & strings.matches(text, HAS_ESCAPE)
        message = f"{self.name} takes the characters themselves, not escapes such as \\u00e9:"
        return checked(text, ~has_escape, message, text)
