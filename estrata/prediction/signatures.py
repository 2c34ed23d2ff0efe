"""Any signature as a `Predictor`, whether its model is loaded here or on a server."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from estrata.errors import JobError, suggest
from estrata.prediction.examples import Features
from estrata.prediction.inputs import SignatureInputs
from estrata.prediction.predictor import RowError
from estrata.prediction.row_calls import Arrays, RowCalls, Run, concatenate, empty_outputs
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel, cause_of
from estrata.prediction.values import Values
from estrata.process.lazy import tf
from estrata.types import Rows

_BATCH_SIZE = 256  # Small enough for a model of images.


def choose_signature(model: SavedModel, name: str | None) -> str:
    """By default the only one, or else `serving_default`. Raises if it cannot be given rows."""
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
        batch_size: int = _BATCH_SIZE,
    ) -> None:
        self.signature, self._batch_size = signature, batch_size
        self.inputs = SignatureInputs(name, signature, record_inputs)
        self._calls = RowCalls(signature, run, batch_size)

    def _batches(self, feeds: Mapping[str, Values]) -> Iterator[range]:
        """Consecutive rows of equal shapes, since padding could change what a model answers."""
        start = 0
        for _, alike in itertools.groupby(zip(*(v.shapes for v in feeds.values()), strict=True)):
            end = start + len(list(alike))
            for first in range(start, end, self._batch_size):
                yield range(first, min(first + self._batch_size, end))
            start = end

    def _call(self, feeds: Mapping[str, Values], rows: range) -> list[Arrays]:
        inputs = {}
        for alias, values in feeds.items():
            shape = (len(rows), *values.shapes[rows.start])
            inputs[alias] = values.slice_rows(rows.start, rows.stop).reshape(shape)
        try:
            return self._calls.outputs(inputs)
        except tf.errors.OpError as error:
            if len(rows) > 1:
                for row in rows:  # Raises for the first row that the model refuses by itself.
                    self._call(feeds, range(row, row + 1))
            raise RowError(rows.start, f"the model refuses this row: {cause_of(error)}") from None

    def __call__(self, rows: Rows) -> dict[str, np.ndarray]:
        feeds = self.inputs.feeds(rows)
        parts = [part for batch in self._batches(feeds) for part in self._call(feeds, batch)]
        return concatenate(parts) if parts else empty_outputs(self.signature)
