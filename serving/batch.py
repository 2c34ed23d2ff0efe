"""Prediction as a step in a Beam pipeline."""

import functools
import threading
from typing import TYPE_CHECKING

import apache_beam as beam
import pyarrow as pa

from estrata.columns.arrow import as_inputs
from estrata.prediction.row_calls import RowCalls
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.prediction.transform import predict_batches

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


def _output_columns(predictor: SavedModelPredictor, name: str, rows: pa.RecordBatch) -> pa.Table:
    signature = predictor.model.signatures[name]
    calls = RowCalls(signature, functools.partial(predictor.model.run, name), _MOST_ROWS_A_CALL)
    return calls.columns(as_inputs(rows, signature.inputs))


def _append_columns(rows: pa.RecordBatch, outputs: pa.Table) -> pa.RecordBatch:
    for output, column in zip(outputs.column_names, outputs.columns, strict=True):
        rows = rows.append_column(output, column.combine_chunks())
    return rows


class Predict(beam.PTransform):
    """Runs a SavedModel on Arrow record batches, whose columns are named as its inputs are.

    Each batch comes out with the model's outputs as further columns.
    """

    def __init__(self, path: str, signature: str = "serving_default") -> None:
        super().__init__()
        self._predict = functools.partial(_output_columns, SavedModelPredictor(path), signature)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        return batches | predict_batches(self._predict, _append_columns)
