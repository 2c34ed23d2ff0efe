"""Converts a model's outputs to columns, for every command and client that predicts."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.arrow import cast_to_text, decode_values, match_names, row_shape, unchunk
from estrata.types import Rows

OUTPUT_SPEC = "output_spec"  # Holds the spec, as JSON, in the export's metadata signature.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.0|\.[0-9]{0,14}[1-9])?")


def quantile_name(level: float) -> str:
    return f"quantile_{np.format_float_positional(level)}"


@dataclasses.dataclass(frozen=True)
class OutputSpec:
    """The labels, classes and quantiles that the outputs of an estrata export stand for.

    `label_is_text` says that the training data stored the label as strings, so that a class such
    as "1" is not converted to a number.
    """

    labels: tuple[str, ...]
    classes: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    key: str | None = None
    label_is_text: bool = False

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any]) -> "OutputSpec":
        """Builds the spec from the job's schema, as recorded in an export."""
        return cls(
            tuple(label["name"] for label in schema["labels"]),
            tuple(schema.get("classes", ())),
            tuple(schema.get("quantiles", ())),
            schema["key"]["name"] if schema.get("key") else None,
            schema.get("label_is_text", False),
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "OutputSpec":
        stored = json.loads(text)
        labels, classes, quantiles = (tuple(stored[n]) for n in ("labels", "classes", "quantiles"))
        return cls(labels, classes, quantiles, stored["key"], stored["label_is_text"])

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @functools.cached_property
    def class_values(self) -> pa.Array:
        """The classes in the label's type: booleans, numbers or text. A class like 007 is text."""
        text = pa.array(self.classes, pa.string())
        if self.label_is_text:
            return text
        if sorted(name.lower() for name in self.classes) == ["false", "true"]:
            return pc.equal(pc.utf8_lower(text), "true")
        for pattern, dtype in ((_INTEGER, pa.int64()), (_DECIMAL, pa.float64())):
            if all(map(pattern.fullmatch, self.classes)):
                return text.cast(dtype)
        return text

    @property
    def _per_label(self) -> list[str]:
        """The outputs that have a value for each label."""
        return ["prediction", *map(quantile_name, self.quantiles)]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """The columns' names and types, without the key."""
        if self.classes:
            probabilities = {f"probability_{name}": pa.float32() for name in self.classes}
            return pa.schema({"prediction": self.class_values.type, **probabilities})
        names = self._per_label
        if len(self.labels) > 1:
            names = [f"{name}_{label}" for name in names for label in self.labels]
        return pa.schema(dict.fromkeys(names, pa.float64()))

    def columns(self, outputs: Mapping[str, np.ndarray]) -> pa.RecordBatch:
        """Turns the outputs of the default signature into columns."""
        if self.classes:
            predicted = pa.array(outputs["prediction"], pa.binary())
            indices = pc.index_in(predicted, pa.array(self.classes, pa.binary()))
            columns = [self.class_values.take(indices), *outputs["probabilities"].T]
        else:
            by_label = [outputs[name].reshape(-1, len(self.labels)).T for name in self._per_label]
            columns = list(np.concatenate(by_label))
        return pa.record_batch(columns, self.schema)

    def with_key(self, columns: Rows, rows: Rows) -> Rows:
        """Adds the key column of `rows`, if they have one, as the first column and as text."""
        if not self.key or not (in_rows := match_names([self.key], rows.schema.names)):
            return columns
        text = cast_to_text(decode_values(unchunk(rows.column(in_rows[self.key]))))
        return columns.add_column(0, self.key, pc.if_else(pc.equal(text, ""), None, text))


def _as_column(name: str, values: np.ndarray, declared: tuple[int, ...] | None) -> pa.Array:
    """Converts an output to a column. `declared` is its shape per row in the signature.

    As in TF Serving, an output whose name ends in `_bytes` is binary rather than text.
    """
    if values.dtype == object and values.size and isinstance(values.flat[0], np.ndarray):
        return pa.concat_arrays([_as_column(name, row[None], declared) for row in values])
    if values.shape[1:] == (1,) and -1 not in (declared or ()):
        values = values[:, 0]
    if values.dtype != object:
        is_narrow_float = values.dtype.kind not in "biu" and values.itemsize <= 2
        column = pa.array((values.astype("f") if is_narrow_float else values).ravel())
    elif name.endswith("_bytes"):
        column = pa.array(values.ravel(), pa.binary())
    else:
        encoded = pa.array(values.ravel(), pa.binary()).dictionary_encode()
        texts = [
            value.decode(errors="backslashreplace") for value in encoded.dictionary.to_pylist()
        ]
        column = pa.array(texts, pa.string()).take(encoded.indices)
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        column = pa.ListArray.from_arrays(offsets.astype(np.int32), column)
    return column


def as_columns(outputs: Mapping[str, np.ndarray], signature: Any) -> pa.RecordBatch:
    """Returns one column per output of any signature, sorted by name."""
    shapes = {name: row_shape(info) for name, info in sorted(signature.outputs.items())}
    return pa.record_batch({name: _as_column(name, outputs[name], shapes[name]) for name in shapes})
