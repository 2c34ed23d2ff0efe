"""Sends rows to a served model as `tf.Example`s, learning feature types from its errors."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import as_inputs, is_text, match_names, numpy_type, row_shape
from estrata.errors import ServingError
from estrata.prediction.inputs import as_examples
from estrata.prediction.predictor import RowError
from estrata.prediction.signatures import Arrays, RowCalls, Run, concatenate, empty_outputs
from estrata.prediction.values import InputSpec, Values, column_values
from serving.errors import RequestError

_TYPES: dict[str, np.dtype[Any]] = {
    "float": np.dtype(np.float32),
    "int64": np.dtype(np.int64),
    "string": np.dtype(object),
}
_EXAMPLES_NAME = re.compile(r"examples|example_tensor|tf_example")
# How TensorFlow's parser says that a feature has the wrong type, or lacks a value.
_WRONG_TYPE = re.compile(
    r"Key: (.*?), Index: \d+\.\s+Data types don't match\..*?[Ee]xpected type: (float|int64|string)"
)
_NEEDS_TEXT = re.compile(r"Feature: (.*?) \(data type: string\) is required")


def example_input(signatures: Mapping[str, Any], name: str) -> str | None:
    """Returns the input that takes serialized examples, judging by TensorFlow's usual names."""
    for alias, info in sorted(signatures[name].inputs.items()):
        names = [info.name]
        for signature in signatures.values():
            names += [other for other, each in signature.inputs.items() if each.name == info.name]
        if numpy_type(info).kind == "O" and any(map(_EXAMPLES_NAME.search, names)):
            return str(alias)
    return None


class ExampleRequests:
    """Sends numeric columns as floats and the rest as text, until the server asks otherwise."""

    def __init__(self, alias: str, signature: Any, run: Run, batch_size: int) -> None:
        self._alias, self._signature, self._batch_size = alias, signature, batch_size
        self._calls = RowCalls(signature, run, batch_size)
        self._types: dict[str, np.dtype[Any]] = {}
        self._required_text: set[str] = set()
        self._is_confirmed = False

    def _values(self, name: str, column: pa.Array) -> Values:
        if is_text(column.type):  # A text file cannot tell an empty cell from a missing one.
            column = column.cast(pa.string())
            column = pc.if_else(pc.equal(column, ""), None, column)

        def read(dtype: np.dtype[Any]) -> Values:
            return column_values(column, InputSpec(name, dtype, None, name in self._required_text))

        if name in self._types:
            return read(self._types[name])
        try:
            as_floats = read(_TYPES["float"])
        except RowError:
            return read(_TYPES["string"])
        # A word such as NA means missing among numbers, but may be a real value of a text feature.
        is_only_words = is_text(column.type) and not as_floats.flat.size
        return read(_TYPES["string"]) if is_only_words else as_floats

    def _learn(self, message: str) -> bool:
        """Records a feature's type from a server's error. Returns whether that was new."""
        if (match := _WRONG_TYPE.search(message)) and match[1] not in self._types:
            self._types[match[1]] = _TYPES[match[2]]
            return True
        if (match := _NEEDS_TEXT.search(message)) and match[1] not in self._required_text:
            self._types[match[1]] = _TYPES["string"]
            self._required_text.add(match[1])
            return True
        return False

    def _confirm(self, inputs: Arrays) -> None:
        """Sends an invalid record, and raises if that is accepted: the input takes plain text."""
        one_row = {name: array[:1] for name, array in inputs.items()}
        one_row[self._alias] = np.full_like(one_row[self._alias], b"no record")
        try:
            self._calls.outputs(one_row)
        except RequestError as error:
            if error.code != "INVALID_ARGUMENT":
                raise
            self._is_confirmed = True
        else:
            raise ServingError(f"The model needs the column {self._alias!r}, which the data lacks.")

    def _send(self, rows: pa.Table) -> list[Arrays]:
        """Sends one batch. A column named after the input is sent as is, as serialized examples."""
        inputs = dict(self._signature.inputs)
        if match_names([self._alias], rows.column_names):
            return self._calls.outputs(as_inputs(rows, inputs))
        shape = (-1, *[1] * len(row_shape(inputs.pop(self._alias)) or ()))
        while True:
            features = {
                name: self._values(name, column.combine_chunks())
                for name, column in zip(rows.column_names, rows.columns, strict=True)
                if not pa.types.is_struct(column.type)  # Its fields are columns too.
            }
            records = as_examples(features, rows.num_rows).reshape(shape)
            feeds = as_inputs(rows, inputs) | {self._alias: records}
            try:
                outputs = self._calls.outputs(feeds)
                break
            except RequestError as error:
                if not self._learn(str(error)):
                    raise
                self._is_confirmed = True
        if not self._is_confirmed:
            self._confirm(feeds)
        return outputs

    def outputs(self, rows: pa.Table) -> Arrays:
        parts = []
        for start in range(0, rows.num_rows, self._batch_size):
            try:
                parts += self._send(rows[start : start + self._batch_size])
            except RowError as error:
                raise RowError(start + error.row, error.problem) from None
        return concatenate(parts) if parts else empty_outputs(self._signature)
