"""A file's rows as a signature's inputs: named ones, serialized `tf.Example`s, or both."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.columns.arrow import Shape, match_names, row_shape
from estrata.data.files.columnar import Columnar
from estrata.data.files.copyable import RECORD
from estrata.data.files.formats import Format, RawBatch
from estrata.data.files.reader import require_columns
from estrata.errors import DataError, ServingError
from estrata.prediction import examples
from estrata.prediction.saved_model import SavedModel
from estrata.prediction.sources import Serialized, columns_of
from estrata.prediction.values import Reading, Values, as_examples, values_of


def _fitted(found: Shape, wanted: Shape | None) -> Shape | None:
    """The shape to feed a cell in, if it fits. A flat list stands for any array of its size."""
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


def _misfit(place: str, found: Shape, wanted: Shape | None) -> DataError:
    if not math.prod(found):
        return DataError(f"{place} has no value, and the model needs one.")
    return DataError(f"{place} has the shape {found}, but the model takes {wanted}.")


def _place(file: Format, batch: RawBatch, name: str, row: int) -> str:
    return f"{file.path}, {batch.place(row)}: column {name!r}"


class Inputs:
    def __init__(self, model: SavedModel, name: str) -> None:
        self._name, self._inputs = name, dict(sorted(model.signatures[name].inputs.items()))
        self._parsed = examples.parsed_inputs(model.graph_def(), model.signatures[name])

    def _takes_records_as_they_are(self, file: Format, alias: str) -> bool:
        """From TFRecords, or from a column of bytes that is named as the input is."""
        return isinstance(file, Serialized) or (
            isinstance(file, Columnar)
            and alias in file.names
            and alias not in (self._parsed[alias] or {})
        )

    def check(self, file: Format, warn: Callable[[str], None]) -> None:
        """Raises if the file lacks what the signature needs."""
        if isinstance(file, Serialized) or not file.names:  # That is an empty file of records.
            return
        require_columns(file, [alias for alias in self._inputs if alias not in self._parsed])
        for alias, features in self._parsed.items():
            if self._takes_records_as_they_are(file, alias):
                continue
            if features is None:
                raise DataError(
                    f"{self._name} takes records, but its graph does not list their features as "
                    f"parse_example does. Give it TFRecords in place of {file.path}."
                )
            present = match_names(features, file.names)
            needed = [name for name, each in features.items() if each.is_required or not present]
            require_columns(file, sorted(needed))
            if absent := sorted(set(features) - set(present)):
                warn(f"{file.path} has no column for {absent}, which the model takes as missing.")

    def _values(
        self, file: Format, batch: RawBatch, wanted: Mapping[str, tuple[Any, Shape | None, bool]]
    ) -> Iterator[tuple[str, Values, Reading]]:
        """`wanted` has each column's type and shape, and whether to fill its gaps."""
        numbers = [name for name, (dtype, *_) in wanted.items() if dtype.kind != "O"]
        for name, column in columns_of(file, batch, list(wanted), numbers).items():
            place = functools.partial(_place, file, batch, name)
            reading = Reading(*wanted[name], place)
            try:
                values = values_of(column, reading)
            except ServingError as error:
                raise DataError(str(error)) from None
            yield name, values, reading

    def _records(self, file: Format, batch: RawBatch, alias: str) -> Sequence[bytes]:
        if self._takes_records_as_they_are(file, alias):
            column = batch.cells[RECORD if isinstance(file, Serialized) else alias]
            return [record or b"" for record in column.to_pylist()]
        features, columns = self._parsed[alias] or {}, {}
        # A file cannot tell empty text from none, and only the first would be accepted.
        wanted = {
            name: (f.dtype, f.shape, f.is_required and f.dtype.kind == "O")
            for name, f in features.items()
        }
        for name, values, reading in self._values(file, batch, wanted):
            columns[name] = values
            for found in dict.fromkeys(values.shapes):
                is_left_out = not math.prod(found) and not features[name].is_required
                if not is_left_out and _fitted(found, reading.shape) is None:
                    raise _misfit(reading.place(values.shapes.index(found)), found, reading.shape)
        return as_examples(columns, batch.cells.num_rows)

    def feeds(self, file: Format, batch: RawBatch) -> dict[str, Values]:
        """Each input's values, with the shape in which each row is fed."""
        rows, feeds = batch.cells.num_rows, {}
        for alias in self._parsed:
            shape = (1,) * len(row_shape(self._inputs[alias]) or ())
            records = np.array(self._records(file, batch, alias), object)
            feeds[alias] = Values(records, np.arange(rows + 1), [shape] * rows)
        wanted = {
            alias: (np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype), row_shape(info), True)
            for alias, info in self._inputs.items()
            if alias not in self._parsed
        }
        for alias, values, reading in self._values(file, batch, wanted):
            fitted = {}
            for found in dict.fromkeys(values.shapes):
                if (shape_fed := _fitted(found, reading.shape)) is None:
                    raise _misfit(reading.place(values.shapes.index(found)), found, reading.shape)
                fitted[found] = shape_fed
            feeds[alias] = values._replace(shapes=[fitted[found] for found in values.shapes])
        return feeds
