"""Calls any model's signature on rows, so that each row gets its own answer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import declared_shape, row_shape
from estrata.prediction.outputs import as_column

Arrays = Mapping[str, np.ndarray]
Run = Callable[[Arrays], Arrays]


def outputs_without_rows(signature: Any) -> list[str]:
    """Those that are declared with no axis for rows, though every input has one."""
    inputs = [declared_shape(info) for info in signature.inputs.values()]
    if any(shape is not None and shape[:1] != (-1,) for shape in inputs):
        return []
    outputs = {name: declared_shape(info) for name, info in sorted(signature.outputs.items())}
    return [name for name, shape in outputs.items() if shape is not None and shape[:1] != (-1,)]


def _fixed_rows(signature: Any) -> int | None:
    """How many rows a call must have: one, if an input or an output has no axis for rows."""
    shapes = map(declared_shape, signature.inputs.values())
    fixed = {shape[:1] for shape in shapes if shape is not None} - {(-1,)}
    if len(fixed) == 1 and () not in fixed:
        return fixed.pop()[0]
    return 1 if fixed or outputs_without_rows(signature) else None


class RowCalls:
    """`run` calls the signature, here or on a server, with at most `most_rows` rows."""

    def __init__(self, signature: Any, run: Run, most_rows: int) -> None:
        self._signature, self._run, self._most_rows = signature, run, most_rows
        self._fixed_rows = _fixed_rows(signature)
        self._is_checked = bool(self._fixed_rows)

    def _call(self, inputs: Arrays, rows: np.ndarray | slice) -> Arrays:
        feeds = {}
        for name, array in inputs.items():
            is_scalar = declared_shape(self._signature.inputs[name]) == ()
            feeds[name] = array[rows].reshape(()) if is_scalar else array[rows]
        return self._run(feeds)

    def _follows_rows(self, inputs: Arrays, count: int) -> bool:
        """A constant can be as long as one batch by chance, but not as long as two."""
        other = 3 if count == 2 else 2
        outputs = self._call(inputs, np.zeros(other, int))
        return all(output.shape[:1] == (other,) for output in outputs.values())

    def _batch(self, inputs: Arrays, start: int, count: int) -> list[pa.RecordBatch]:
        fed = self._fixed_rows or count
        rows = slice(start, start + count)
        padded = start + np.minimum(np.arange(fed), count - 1)
        outputs = self._call(inputs, rows if fed == count else padded)
        has_rows = {name: output.shape[:1] == (fed,) for name, output in outputs.items()}
        if count > 1:
            is_by_row = all(has_rows.values())
            if is_by_row and not self._is_checked:
                is_by_row = self._is_checked = self._follows_rows(inputs, count)
            if not is_by_row:
                return [self._batch(inputs, row, 1)[0] for row in range(start, start + count)]
        takes_rows = any(declared_shape(info) != () for info in self._signature.inputs.values())
        columns = {}
        for name, output in sorted(outputs.items()):
            by_row = output[:count] if takes_rows and has_rows[name] else output[None]
            columns[name] = as_column(name, by_row, row_shape(self._signature.outputs[name]))
        return [pa.record_batch(columns)]

    def columns(self, inputs: Arrays) -> pa.Table:
        """A column for each output. Every input has at least one row, along its first axis."""
        total, size = len(next(iter(inputs.values()))), self._fixed_rows or self._most_rows
        batches = []
        for start in range(0, total, size):
            batches += self._batch(inputs, start, min(size, total - start))
        return pa.Table.from_batches(batches)
