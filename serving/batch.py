"""Prediction as a step in a Beam pipeline."""

import apache_beam as beam
import pyarrow as pa

from estrata.prediction.outputs import as_columns
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.prediction.transform import predict_batches


def _append_columns(rows: pa.RecordBatch, outputs: pa.RecordBatch) -> pa.RecordBatch:
    for name, column in zip(outputs.schema.names, outputs.columns, strict=True):
        rows = rows.append_column(name, column)
    return rows


class Predict(beam.PTransform):
    """Runs a SavedModel on Arrow record batches, and appends a column for each of its outputs.

    Args:
        path: The SavedModel's folder. The batches' columns are named as its inputs are, or as the
            features of the `tf.Example`s that it takes.
        signature: The signature's name. By default the only one, or else `serving_default`.

    Example:
        with beam.Pipeline("FnApiRunner") as pipeline:
            scored = pipeline | ReadTable("trips-*.csv") | Predict("models/fares/1")
    """

    def __init__(self, path: str, signature: str | None = None) -> None:
        super().__init__()
        self._predictor = SavedModelPredictor(path, signature)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        predictor = self._predictor
        return batches | predict_batches(
            lambda rows: as_columns(predictor(rows), predictor.signature), _append_columns
        )
