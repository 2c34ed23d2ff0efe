"""Calls any model's signature on rows, so that each row gets its own answer."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estrata.columns.arrow import declared_shape, numpy_type, row_shape

Arrays = Mapping[str, np.ndarray]
Run = Callable[[Arrays], Arrays]


def outputs_without_rows(signature: Any) -> list[str]:
    """The outputs that are declared with no axis for rows, though every input has one."""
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


def concatenate(parts: Sequence[Arrays]) -> dict[str, np.ndarray]:
    """Joins the outputs of several calls. Rows of unequal shapes become an array of arrays."""
    joined = {}
    for name in sorted(parts[0]):
        arrays = [part[name] for part in parts]
        if len({array.shape[1:] for array in arrays}) == 1:
            joined[name] = np.concatenate(arrays)
        else:
            joined[name] = np.fromiter(itertools.chain.from_iterable(arrays), object)
    return joined


def empty_outputs(signature: Any) -> dict[str, np.ndarray]:
    """The outputs for no rows, without a call."""
    return {
        name: np.empty((0, *(max(size, 0) for size in row_shape(info) or ())), numpy_type(info))
        for name, info in sorted(signature.outputs.items())
    }


class RowCalls:
    """`run` calls the signature, here or on a server, with at most `most_rows` rows."""

    def __init__(self, signature: Any, run: Run, most_rows: int) -> None:
        self._signature, self._run = signature, run
        self._fixed_rows = _fixed_rows(signature)
        self._batch_size = self._fixed_rows or most_rows
        self._is_verified = bool(self._fixed_rows)
        self._scalars = {n for n, info in signature.inputs.items() if declared_shape(info) == ()}

    def _call(self, inputs: Arrays, rows: np.ndarray | slice) -> Arrays:
        feeds = {name: array[rows] for name, array in inputs.items()}
        return self._run(feeds | {name: feeds[name].reshape(()) for name in self._scalars})

    def _has_row_axis(self, inputs: Arrays, count: int) -> bool:
        """Tries another batch size, since a constant output can match one size by chance."""
        other = 3 if count == 2 else 2
        outputs = self._call(inputs, np.zeros(other, int))
        return all(output.shape[:1] == (other,) for output in outputs.values())

    def _batch(self, inputs: Arrays, start: int, count: int) -> list[Arrays]:
        """The outputs of one call; or of a call for each row, if an output has no axis for rows."""
        fed = self._fixed_rows or count
        padded = start + np.minimum(np.arange(fed), count - 1)
        outputs = self._call(inputs, slice(start, start + count) if fed == count else padded)
        has_rows = {name: output.shape[:1] == (fed,) for name, output in outputs.items()}
        if count > 1:
            is_by_row = all(has_rows.values())
            if is_by_row and not self._is_verified:
                is_by_row = self._is_verified = self._has_row_axis(inputs, count)
            if not is_by_row:
                return [self._batch(inputs, row, 1)[0] for row in range(start, start + count)]
        takes_rows = len(self._scalars) < len(inputs)
        by_row = {
            name: output[:count] if takes_rows and has_rows[name] else output[None]
            for name, output in outputs.items()
        }
        return [by_row]

    def outputs(self, inputs: Arrays) -> list[Arrays]:
        """The outputs of each call in turn. Every input needs at least one row."""
        total, parts = len(next(iter(inputs.values()))), []
        for start in range(0, total, self._batch_size):
            parts += self._batch(inputs, start, min(self._batch_size, total - start))
        return parts
