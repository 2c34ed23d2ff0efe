"""Keeps a model's call within a request's memory, by splitting its rows where that is safe."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel
from estrata.prediction.signatures import Arrays
from serving import memory

_PIECE_ROWS, _PIECE_BYTES = 1024, 32 << 20  # The limits of one call, when a request is split.
# An op's input and output, and one tensor that is kept for later.
_LIVE_TENSORS = 3
_USUAL_FEATURE_BYTES = 128
# Every other byte may begin a word, which is then copied, paired, looked up and sorted.
_SPLIT_TEXT_COPIES = 160


def _widest_row(graph: Any) -> int:
    """Returns the most values per row of any tensor, counting each unknown dimension as 1."""
    widest = 1
    for node in itertools.chain(graph.node, *(each.node_def for each in graph.library.function)):
        if "_output_shapes" in node.attr:
            for shape in node.attr["_output_shapes"].list.shape:
                sizes = [dim.size for dim in shape.dim]
                if -1 in sizes:
                    widest = max(widest, abs(math.prod(sizes)))
    return widest


def _row_values(info: Any) -> int | None:
    row = [dim.size for dim in info.tensor_shape.dim[1:]]
    return None if info.tensor_shape.unknown_rank or min(row, default=1) < 1 else math.prod(row)


def _effective_rows(array: np.ndarray, row_values: int | None) -> int:
    """Returns the rows to reserve for. A server feeds any shape, so one row may be oversized."""
    rows = len(array) if array.ndim else 1
    return max(rows, array.size // row_values) if row_values else rows


class RequestSplitter:
    """Splits large requests to estrata's exports only: in other models, rows may interact."""

    def __init__(self, model: SavedModel) -> None:
        self._model = model
        graph = model.graph_def(add_shapes=True)
        self._row_bytes = _LIVE_TENSORS * 4 * _widest_row(graph)
        self._is_job_export = DEFAULT_SIGNATURE in model.signatures and model.is_job_export
        self._row_values = {
            name: {alias: _row_values(info) for alias, info in signature.inputs.items()}
            for name, signature in model.signatures.items()
        }
        # An export trims, folds and matches text, and each of those ops makes a copy.
        self._text_copies = 24 if self._is_job_export else 6
        self._splits_text = self._is_job_export and any(n.op == "StringSplitV2" for n in graph.node)

    def run(self, signature: str, inputs: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        method = self._model.signatures[signature].method_name
        takes_records = self._is_job_export and method != tf.saved_model.PREDICT_METHOD_NAME
        sizes = self._row_values[signature]
        rows_sent = max((_effective_rows(x, sizes[name]) for name, x in inputs.items()), default=1)
        memory.reserve(8 * rows_sent)  # A shape such as [2**40, 0] has rows, but no value.
        memory.reserve_arrays(inputs.values(), each_value=24, each_text_byte=self._text_copies)
        has_rows = {array.shape[:1] for array in inputs.values()} == {(rows_sent,)}
        if not (self._is_job_export and has_rows):
            memory.reserve(rows_sent * self._row_bytes + self._split_bytes(inputs.values()))
            if takes_records and rows_sent:
                memory.reserve(rows_sent * self._padded_bytes(inputs["inputs"]))
            return self._call(signature, inputs, outputs)
        records = inputs["inputs"] if takes_records else None
        pieces = [
            self._call(signature, {name: array[rows] for name, array in inputs.items()}, outputs)
            for rows in self._slices(rows_sent, records, inputs)
        ]
        if len(pieces) == 1:
            return pieces[0]
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def _call(self, signature: str, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        # Sorted, since the model keeps a compiled call for each list of outputs.
        results = self._model.run(signature, inputs, sorted(outputs))
        memory.reserve_arrays(results.values(), each_value=16, each_text_byte=1)
        return results

    def _padded_bytes(self, records: np.ndarray) -> int:
        """The bytes of a parsed row. The export pads each feature to the batch's longest list."""
        features = len(self._model.signatures[DEFAULT_SIGNATURE].inputs)
        longest = max(map(len, records.flat), default=0)
        worst = 16 * (features + 4) * longest
        # A wide table's ordinary record is long because it has many features, not one long list.
        return min(worst, _PIECE_BYTES) if longest < _USUAL_FEATURE_BYTES * features else worst

    def _split_bytes(self, arrays: Iterable[np.ndarray]) -> int:
        """The bytes that splitting lists and text into items may need."""
        if not self._splits_text:
            return 0
        texts = [array for array in arrays if array.dtype == object]
        return _SPLIT_TEXT_COPIES * sum(sum(map(len, text.flat)) for text in texts)

    def _slices(self, count: int, records: np.ndarray | None, inputs: Arrays) -> Iterator[slice]:
        """Yields each call's rows. Calls run one at a time, so only the largest is reserved."""
        start = reserved = 0
        while True:
            rows = min(_PIECE_ROWS, count - start)
            while True:
                size = rows * self._row_bytes
                size += self._split_bytes(array[start : start + rows] for array in inputs.values())
                if records is not None:
                    size += rows * self._padded_bytes(records[start : start + rows])
                if size <= _PIECE_BYTES or rows == 1:
                    break
                rows //= 2
            memory.reserve(max(size - reserved, 0))
            reserved = max(size, reserved)
            yield slice(start, start + rows)
            start += rows
            if start == count:
                return
