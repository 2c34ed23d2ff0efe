"""Any signature as a `Predictor`, whether its model is loaded here or on a server."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estrata.columns.arrow import declared_shape, numpy_type, row_shape
from estrata.errors import JobError, suggest
from estrata.prediction.call_size import CALL_BYTES
from estrata.prediction.examples import Features
from estrata.prediction.inputs import SignatureInputs
from estrata.prediction.predictor import RowError
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel, cause_of
from estrata.prediction.values import Values, number_distinct
from estrata.process.lazy import tf
from estrata.types import Rows

Arrays = Mapping[str, np.ndarray]
Run = Callable[[Arrays], Arrays]


def outputs_without_rows(signature: Any) -> list[str]:
    """Returns the outputs that have no batch dimension, although every input has one."""
    inputs = [declared_shape(info) for info in signature.inputs.values()]
    if any(shape is not None and shape[:1] != (-1,) for shape in inputs):
        return []
    outputs = {name: declared_shape(info) for name, info in sorted(signature.outputs.items())}
    return [name for name, shape in outputs.items() if shape is not None and shape[:1] != (-1,)]


def _fixed_rows(signature: Any) -> int | None:
    """Returns the signature's fixed batch size, if any: 1 if a tensor has no batch dimension."""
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
    """Returns the outputs for zero rows, without calling the model."""
    return {
        name: np.empty((0, *(max(size, 0) for size in row_shape(info) or ())), numpy_type(info))
        for name, info in sorted(signature.outputs.items())
    }


class RowCalls:
    """Calls a signature in batches that it accepts, and gives every output a batch dimension."""

    def __init__(self, signature: Any, run: Run, max_rows: int) -> None:
        self._run = run
        self._fixed_rows = _fixed_rows(signature)
        self._batch_size = self._fixed_rows or max_rows
        self._is_verified = bool(self._fixed_rows)
        self._scalars = {n for n, info in signature.inputs.items() if declared_shape(info) == ()}

    def _call(self, inputs: Arrays, rows: np.ndarray | slice) -> Arrays:
        feeds = {name: array[rows] for name, array in inputs.items()}
        return self._run(feeds | {name: feeds[name].reshape(()) for name in self._scalars})

    def _has_row_axis(self, inputs: Arrays, count: int) -> bool:
        """Confirms the batch dimension with a second size: a constant can match one by chance."""
        other = 3 if count == 2 else 2
        outputs = self._call(inputs, np.zeros(other, int))
        return all(output.shape[:1] == (other,) for output in outputs.values())

    def _batch(self, inputs: Arrays, start: int, count: int) -> list[Arrays]:
        """Runs one batch. If an output has no batch dimension, runs each row by itself instead."""
        fed = self._fixed_rows or count
        padded = start + np.minimum(np.arange(fed), count - 1)  # Repeats the last row.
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
        """Returns the outputs of each call, in order. Every input needs at least one row."""
        total, parts = len(next(iter(inputs.values()))), []
        for start in range(0, total, self._batch_size):
            parts += self._batch(inputs, start, min(self._batch_size, total - start))
        return parts


def choose_signature(model: SavedModel, name: str | None) -> str:
    """Returns `name`, else the only signature, else `serving_default`. Raises if it is unusable."""
    if not (names := sorted(model.signatures)):
        raise JobError(f"{model.path} has no signature. Export it with one.")
    name = name or (names[0] if len(names) == 1 else DEFAULT_SIGNATURE)
    if name not in names:
        raise JobError(
            f"{model.path} has no signature {name!r}; choose one with --signature. "
            + suggest(name, names, "signatures")
        )
    signature = model.signatures[name]
    for alias, info in [*signature.inputs.items(), *signature.outputs.items()]:
        is_array = info.name and tf.as_dtype(info.dtype).is_numpy_compatible
        if not is_array or tf.as_dtype(info.dtype).is_complex:
            raise JobError(f"{alias!r} of {name} is not a dense tensor of numbers or text.")
    if not signature.inputs:
        raise JobError(f"{name} has no input, so it cannot be given rows.")
    return name


class SignaturePredictor:
    """Converts rows to a signature's inputs, and calls `run` on at most `batch_size` at a time.

    `record_inputs` is as `examples.parsed_inputs` returns it.
    """

    def __init__(
        self,
        name: str,
        signature: Any,
        run: Run,
        record_inputs: Mapping[str, Features | None],
        batch_size: int,
    ) -> None:
        self.signature, self._batch_size = signature, batch_size
        self.inputs = SignatureInputs(name, signature, record_inputs)
        self._calls = RowCalls(signature, run, batch_size)

    def _batches(self, feeds: Mapping[str, Values]) -> Iterator[np.ndarray]:
        """Groups rows of equal shapes, since padding could change the predictions."""
        groups = number_distinct([values.shape_ids for values in feeds.values()])
        order = np.argsort(groups, kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(groups))[:-1]):
            row_bytes = sum(values.stacked(rows[:1]).nbytes for values in feeds.values())
            size = min(max(CALL_BYTES // max(row_bytes, 1), 1), self._batch_size)
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _call(self, feeds: Mapping[str, Values], rows: np.ndarray) -> list[Arrays]:
        """Halves a batch that the model refuses, down to the first row that it refuses alone."""
        try:
            return self._calls.outputs({name: each.stacked(rows) for name, each in feeds.items()})
        except tf.errors.OpError as error:
            if len(rows) == 1:
                problem = f"the model refuses this row: {cause_of(error)}"
                raise RowError(int(rows[0]), problem) from None
        return [part for half in np.array_split(rows, 2) for part in self._call(feeds, half)]

    def __call__(self, rows: Rows) -> dict[str, np.ndarray]:
        feeds = self.inputs.feeds(rows)
        if not rows.num_rows:
            return empty_outputs(self.signature)
        batches, parts = list(self._batches(feeds)), []
        refused: RowError | None = None
        for batch in batches:
            if refused is None or batch[0] < refused.row:  # Another shape may have an earlier one.
                try:
                    parts += self._call(feeds, batch)
                except RowError as error:
                    refused = refused if refused and refused.row < error.row else error
        if refused:
            raise refused
        positions = np.argsort(np.concatenate(batches), kind="stable")
        return {name: values.take(positions, 0) for name, values in concatenate(parts).items()}
