"""Rows as a signature's inputs: named tensors, serialized `tf.Example`s, or both."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import Shape, columns_for, match_names, numpy_type, row_shape
from estrata.data.files.formats import RECORD
from estrata.errors import DataError
from estrata.prediction.examples import Features
from estrata.prediction.values import InputSpec, Values, as_examples, column_values
from estrata.types import Rows


def _shape_to_feed(found: Shape, wanted: Shape | None) -> Shape | None:
    """None if a cell does not fit the input. A flat list fits any array of its size."""
    if wanted is None:
        return () if found == (1,) else found
    if len(found) == len(wanted) and all(w in (-1, f) for f, w in zip(found, wanted, strict=True)):
        return found
    if len(found) > 1:
        return None
    try:
        return np.empty(math.prod(found), bool).reshape(wanted).shape
    except ValueError:
        return None


def _fitted_values(column: pa.Array, spec: InputSpec, is_required: bool = True) -> Values:
    """A column's values, with the shape in which each row is fed."""
    values, fed = column_values(column, spec), {}
    for found in dict.fromkeys(values.shapes):
        is_missing = not math.prod(found)
        shape = found if is_missing and not is_required else _shape_to_feed(found, spec.shape)
        if shape is None:
            row = values.shapes.index(found)
            if is_missing:
                raise spec.error(row, "has no value, and the model needs one.")
            raise spec.error(row, f"has the shape {found}, but the model takes {spec.shape}.")
        fed[found] = shape
    return values._replace(shapes=[fed[found] for found in values.shapes])


def _as_examples(rows: Rows, features: Features) -> list[bytes]:
    """A feature with no column is missing in every row."""
    present, values = match_names(features, rows.schema.names), {}
    for name, feature in features.items():
        # A file cannot tell empty text from no text, and a required feature accepts only the first.
        fills_missing = feature.is_required and feature.dtype.kind == "O"
        spec = InputSpec(name, feature.dtype, feature.shape, fills_missing)
        column = rows.column(present[name]) if name in present else pa.nulls(rows.num_rows)
        values[name] = _fitted_values(column, spec, feature.is_required)
    return as_examples(values, rows.num_rows)


class SignatureInputs:
    """What a signature takes from a table.

    Attributes:
        named: The inputs that take the column of the same name.
        record_inputs: The features of each input that takes serialized records. They are None if
            the graph does not list them.
    """

    def __init__(
        self, name: str, signature: Any, record_inputs: Mapping[str, Features | None]
    ) -> None:
        self.signature_name, self.record_inputs = name, record_inputs
        self._specs = {
            alias: InputSpec(alias, numpy_type(info), row_shape(info), fills_missing=True)
            for alias, info in sorted(signature.inputs.items())
        }
        self.named = {name: spec for name, spec in self._specs.items() if name not in record_inputs}

    def record_column(self, alias: str, names: Collection[str]) -> str | None:
        """The column that already holds an input's records: a TFRecord file's, or its namesake."""
        if RECORD in names:
            return RECORD
        return alias if alias in names and alias not in (self.record_inputs[alias] or {}) else None

    def features(self, alias: str, source: str) -> Features:
        """The features from which to make an input's records. `source` names the table."""
        if (features := self.record_inputs[alias]) is None:
            raise DataError(
                f"{self.signature_name} takes records, but its graph does not list their features "
                f"as parse_example does. Give it TFRecords in place of {source}."
            )
        return features

    def _records(self, rows: Rows, alias: str) -> Sequence[bytes]:
        if name := self.record_column(alias, rows.schema.names):
            return [record or b"" for record in rows.column(name).to_pylist()]
        return _as_examples(rows, self.features(alias, "a table"))

    def feeds(self, rows: Rows) -> dict[str, Values]:
        """Each input's values. Raises `RowError` for a cell that does not fit."""
        feeds = {}
        for alias in self.record_inputs:
            shape = (1,) * len(self._specs[alias].shape or ())
            records = np.array(self._records(rows, alias), object)
            feeds[alias] = Values(records, np.arange(len(records) + 1), [shape] * len(records))
        for alias, column in columns_for(self.named, rows).items():
            feeds[alias] = _fitted_values(column, self.named[alias])
        return feeds
