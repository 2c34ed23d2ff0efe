"""Converts rows to a signature's inputs: named tensors or `tf.Example`s."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import columns_for, match_names, numpy_type, row_shape, unchunk
from estrata.data.files.formats import RECORD
from estrata.errors import DataError
from estrata.prediction.encoding import serialize
from estrata.prediction.examples import Features
from estrata.prediction.values import InputSpec, Values, fitted_values
from estrata.types import Rows


def as_examples(columns: Mapping[str, Values], rows: int) -> np.ndarray:
    """Returns a serialized `tf.Example` for each row. A feature with no value is left out."""
    features = {name: (values.flat, values.starts) for name, values in columns.items()}
    return np.asarray(serialize(features, rows).to_numpy(zero_copy_only=False))


def feature_values(rows: Rows, features: Features) -> dict[str, Values]:
    """Converts each feature's column. A feature with no column is missing in every row."""
    present, values = match_names(features, rows.schema.names), {}
    for name, feature in features.items():
        # Files store "" and a missing string alike, so give a required string feature "".
        fills_missing = feature.is_required and feature.dtype.kind == "O"
        spec = InputSpec(name, feature.dtype, feature.shape, fills_missing)
        column = rows.column(present[name]) if name in present else pa.nulls(rows.num_rows)
        values[name] = fitted_values(column, spec, feature.is_required)
    return values


class SignatureInputs:
    """Maps a table's columns to a signature's inputs.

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
        """Returns the column of serialized records for an input, or None if there is none."""
        if RECORD in names:
            return RECORD
        return alias if alias in names and alias not in (self.record_inputs[alias] or {}) else None

    def features(self, alias: str, source: str) -> Features:
        """Returns the features of an input's records. `source` names the table in errors."""
        if (features := self.record_inputs[alias]) is None:
            raise DataError(
                f"{self.signature_name} takes records, but its graph does not list their features "
                f"as parse_example does. Give it TFRecords in place of {source}."
            )
        return features

    def records(self, rows: Rows, alias: str) -> np.ndarray:
        if name := self.record_column(alias, rows.schema.names):
            records = unchunk(rows.column(name)).cast(pa.large_binary()).fill_null(b"")
            return np.asarray(records.to_numpy(zero_copy_only=False))
        return as_examples(feature_values(rows, self.features(alias, "a table")), rows.num_rows)

    def feeds(self, rows: Rows) -> dict[str, Values]:
        """Returns each input's values. Raises `RowError` for a cell that does not fit."""
        feeds = {}
        for alias in self.record_inputs:
            shape = (1,) * len(self._specs[alias].shape or ())
            starts, shape_ids = np.arange(rows.num_rows + 1), np.zeros(rows.num_rows, np.int64)
            feeds[alias] = Values(self.records(rows, alias), starts, [shape], shape_ids)
        for alias, column in columns_for(self.named, rows).items():
            feeds[alias] = fitted_values(column, self.named[alias])
        return feeds
