"""Prediction as a step in a Beam pipeline."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata.columns.arrow import as_inputs
from estrata.prediction.row_calls import RowCalls

if TYPE_CHECKING:
    from estrata.prediction.saved_model import SavedModel

_MOST_ROWS_A_CALL = 4096
_lock = threading.Lock()
_loaded: dict[str, "SavedModel"] = {}


def load_once(path: str) -> "SavedModel":
    """One copy of a model for all the threads and bundles of a worker process."""
    from estrata.prediction.saved_model import SavedModel

    with _lock:
        if path not in _loaded:
            _loaded[path] = SavedModel(path)
        return _loaded[path]


Finish = Callable[[pa.RecordBatch, dict[str, np.ndarray]], Any]


def _with_outputs(model: "SavedModel", name: str, rows: pa.RecordBatch) -> pa.RecordBatch:
    signature = model.signatures[name]
    calls = RowCalls(signature, functools.partial(model.run, name), _MOST_ROWS_A_CALL)
    outputs = calls.columns(as_inputs(rows, signature.inputs))
    for output, column in zip(outputs.column_names, outputs.columns, strict=True):
        rows = rows.append_column(output, column.combine_chunks())
    return rows


class Predict(beam.PTransform):
    """Runs a SavedModel on Arrow record batches, whose columns are named as its inputs are.

    Each batch comes out with the model's outputs as further columns, or as whatever `finish`
    makes of the batch and the outputs.
    """

    def __init__(
        self, path: str, signature: str = "serving_default", finish: Finish | None = None
    ) -> None:
        super().__init__()
        self._path, self._signature, self._finish = path, signature, finish

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        path, signature, finish = self._path, self._signature, self._finish

        def predict(rows: Any) -> Iterator[Any]:
            if rows.num_rows and finish:
                yield finish(rows, load_once(path).run_rows(rows, signature))
            elif rows.num_rows:
                yield _with_outputs(load_once(path), signature, rows)

        return batches | beam.FlatMap(predict).with_output_types(Any)
