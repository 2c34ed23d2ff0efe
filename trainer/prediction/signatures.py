"""Rows through one signature of any SavedModel, and its outputs as columns."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from serving.saved_model import DEFAULT_SIGNATURE, SavedModel
from trainer.data.files.formats import Format, Split
from trainer.errors import DataError, JobError, suggest
from trainer.prediction.inputs import Inputs, declared_shape, row_shape
from trainer.prediction.pace import advancing
from trainer.prediction.values import Values
from trainer.progress import Progress

_MOST_ROWS_A_CALL = 256  # Few enough for a model of images.


def _as_column(name: str, values: np.ndarray, info: Any) -> pa.Array:
    """One cell a row. As for TF Serving, a name that ends in `_bytes` marks what is not text."""
    if values.shape[1:] == (1,) and -1 not in (row_shape(info) or ()):
        values = values[:, 0]
    if values.dtype != object:
        flat = values.ravel()
        column = pa.array(
            flat if flat.dtype.kind in "biu" or flat.itemsize > 2 else flat.astype("f")
        )
    elif name.endswith("_bytes"):
        column = pa.array(values.ravel(), pa.binary())
    else:
        column = pa.array([v.decode(errors="backslashreplace") for v in values.flat], pa.string())
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        column = pa.ListArray.from_arrays(offsets.astype(np.int32), column)
    return column


class SignatureCall:
    def __init__(self, model: SavedModel, name: str | None) -> None:
        names = sorted(model.signatures)
        self._name = name or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
        if not names:
            raise JobError(f"{model.path} has no signature. Export it with one.")
        if self._name not in names:
            raise JobError(
                f"{model.path} has no signature {self._name!r}; choose one with --signature. "
                + suggest(self._name, names, "signatures")
            )
        self._model, self._signature = model, model.signatures[self._name]
        self.outputs = sorted(self._signature.outputs)
        for alias, info in [*self._signature.inputs.items(), *self._signature.outputs.items()]:
            is_array = info.name and tf.as_dtype(info.dtype).is_numpy_compatible
            if not is_array or tf.as_dtype(info.dtype).is_complex:
                raise JobError(
                    f"{alias!r} of {self._name} is not a dense tensor of numbers or text."
                )
        if not self._signature.inputs:
            raise JobError(f"{self._name} has no input, so it cannot be given rows.")
        self.inputs = Inputs(model, self._name)
        self._fixed_rows = self._rows_that_a_call_must_have()

    def _rows_that_a_call_must_have(self) -> int | None:
        """One, if an input or an output has no axis for rows."""
        inputs = {
            shape[:1]
            for shape in map(declared_shape, self._signature.inputs.values())
            if shape is not None
        }
        outputs = map(declared_shape, self._signature.outputs.values())
        fixed = inputs - {(-1,)}
        if len(fixed) == 1 and () not in fixed:
            return fixed.pop()[0]
        return 1 if fixed or any(s is not None and s[:1] != (-1,) for s in outputs) else None

    def _run(self, feeds: dict[str, Values], start: int, end: int) -> pa.RecordBatch:
        rows, arrays = end - start, {}
        fed_rows = self._fixed_rows or rows
        for alias, values in feeds.items():
            array = values.of_rows(start, end).reshape(rows, *values.shapes[start])
            if fed_rows > rows:
                array = array[np.minimum(np.arange(fed_rows), rows - 1)]
            arrays[alias] = (
                array.reshape(()) if declared_shape(self._signature.inputs[alias]) == () else array
            )
        has_rows_axis = any(array.ndim for array in arrays.values())
        columns = {}
        for name, output in self._model.run(self._name, arrays).items():
            info = self._signature.outputs[name]
            if fed_rows == 1 == self._fixed_rows and not (
                has_rows_axis and output.shape[:1] == (1,)
            ):
                output = output[None]
            if output.shape[:1] != (fed_rows,):
                raise DataError(
                    f"The output {name!r} has the shape {output.shape} for {fed_rows} rows, so it "
                    "is not one value a row. Choose another --signature."
                )
            columns[name] = _as_column(name, output[:rows], info)
        return pa.record_batch(columns)

    def _calls(self, feeds: dict[str, Values]) -> Iterator[tuple[int, int]]:
        """Runs of rows with the same shapes, since padding could change what a model answers."""
        start, most = 0, self._fixed_rows or _MOST_ROWS_A_CALL
        for _, run in itertools.groupby(zip(*(v.shapes for v in feeds.values()), strict=True)):
            end = start + len(list(run))
            for first in range(start, end, most):
                yield first, min(first + most, end)
            start = end

    def _refusal(self, feeds: dict[str, Values], start: int, end: int) -> tuple[int, str]:
        """The first row that the model refuses by itself, and why."""
        for row in range(start, end):
            try:
                self._run(feeds, row, row + 1)
            except tf.errors.OpError as error:
                return row, error.message
        return start, ""

    def on_split(self, file: Format, split: Split = Split()) -> Iterator[pa.RecordBatch]:
        for batch in file.read(split):
            if not batch.cells.num_rows:
                continue
            feeds, answers = self.inputs.feeds(file, batch), []
            for start, end in self._calls(feeds):
                try:
                    answers.append(self._run(feeds, start, end))
                except tf.errors.OpError as error:
                    row, why = self._refusal(feeds, start, end)
                    cause = (why or error.message).partition("\n\t [[")[0].strip()
                    raise DataError(
                        f"{file.path}, {batch.place(row)}: the model refuses this row: {cause}"
                    ) from None
            yield from pa.Table.from_batches(answers).combine_chunks().to_batches()

    def on_files(self, files: Sequence[Format], progress: Progress) -> Iterator[pa.RecordBatch]:
        is_empty = True
        for file in files:
            for answers in advancing(progress, self.on_split(file), file):
                is_empty = False
                yield answers
        if is_empty:
            raise DataError(f"{files[0].path} has no rows.")
