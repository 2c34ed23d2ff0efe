"""One signature of a SavedModel as a `Predictor`."""

import copy
import functools
import threading
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.data.options import ReadOptions
from estrata.data.table_schema import TableSchema
from estrata.logging import quiet
from estrata.prediction.call_size import rows_per_call
from estrata.prediction.examples import parsed_inputs
from estrata.prediction.input_files import InputFiles, SchemaFiles, SignatureFiles
from estrata.prediction.inputs import SignatureInputs
from estrata.prediction.kept_columns import require_no_clash, with_kept
from estrata.prediction.outputs import OutputSpec, as_columns
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel, read_record
from estrata.prediction.signatures import SignaturePredictor, choose_signature, empty_outputs
from estrata.types import Rows

_lock = threading.Lock()
# Beam unpickles a predictor once for each of a worker's threads. Those copies share one model.
_loaded: "weakref.WeakValueDictionary[str, SavedModel]" = weakref.WeakValueDictionary()


class SavedModelPredictor:
    """Calls a signature on rows. It loads the model on first use, and can be pickled to a worker.

    Args:
        path: The folder of any SavedModel.
        signature: The signature's name. The default is the only one, or else `serving_default`.
            If a name is given, the schema that `estrata run` recorded is not used.

    Attributes:
        schema: The training columns of a model from `estrata run`. None for any other model.
        output_spec: The meaning of that model's outputs. None for any other model.

    Example:
        with contextlib.closing(SavedModelPredictor("export/1")) as predictor:
            files = predictor.input_files(other_columns=["label", "country"])
            for batch in files.read(find_files(["eval-*.tfrecord"])):
                labels, outputs = batch.rows["label"], batch.predict(predictor)
    """

    def __init__(self, path: str, signature: str | None = None) -> None:
        self.path, self._signature_name = path, signature
        record = None if signature else read_record(path)
        self.schema = TableSchema.from_job_schema(record["schema"]) if record else None
        self.output_spec = OutputSpec.from_schema(record["schema"]) if record else None
        self._id = uuid.uuid4().hex
        self._outputs: tuple[str, ...] = ()
        self._model: SavedModel | None = None
        self._call: SignaturePredictor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_call": None}

    def with_signature(self, name: str) -> "SavedModelPredictor":
        """Returns a predictor of another signature, which shares this one's loaded model."""
        other = SavedModelPredictor(self.path, name)
        other._id, other._model = self._id, self._model
        return other

    def with_outputs(self, names: Sequence[str]) -> "SavedModelPredictor":
        """Returns a predictor that computes only these outputs. A job's export computes all."""
        other = copy.copy(self)
        other._outputs, other._model = tuple(names), self._model
        return other

    @property
    def model(self) -> SavedModel:
        with _lock:
            self._model = self._model or _loaded.get(self._id)
            if self._model is None:
                with quiet(native=False):  # TensorFlow calls loading into a session deprecated.
                    self._model = _loaded[self._id] = SavedModel(self.path)
            return self._model

    @property
    def _signature_predictor(self) -> SignaturePredictor:
        if self._call is None:
            name = choose_signature(model := self.model, self._signature_name)
            signature = model.signatures[name]
            run = functools.partial(model.run, name, outputs=self._outputs)
            graph = model.graph_def(add_shapes=True)
            record_inputs = parsed_inputs(graph, signature)
            self._call = SignaturePredictor(
                name, signature, run, record_inputs, rows_per_call(graph)
            )
        return self._call

    @property
    def signature(self) -> Any:
        if self.schema:
            return self.model.signatures[DEFAULT_SIGNATURE]
        return self._signature_predictor.signature

    @property
    def inputs(self) -> SignatureInputs:
        """How the signature takes a table's columns, for a model that has no `schema`."""
        return self._signature_predictor.inputs

    def __call__(self, rows: Rows) -> dict[str, np.ndarray]:
        return self.model.run_rows(rows) if self.schema else self._signature_predictor(rows)

    def predict_columns(self, rows: Rows) -> pa.RecordBatch:
        """Returns the columns that `estrata predict` writes for these rows."""
        if spec := self.output_spec:
            return with_kept(spec.with_key(spec.columns(self(rows)), rows), rows, len(spec.schema))
        return with_kept(as_columns(self(rows), self.signature), rows, len(self.signature.outputs))

    def empty_columns(self) -> pa.Table:
        """Returns an empty table with the columns of `predict_columns`, without the key."""
        if self.output_spec:
            return self.output_spec.schema.empty_table()
        return pa.table(as_columns(empty_outputs(self.signature), self.signature))

    def input_files(
        self,
        options: Mapping[str, Any] | None = None,
        other_columns: Sequence[str] = (),
        keep: Sequence[str] = (),
    ) -> InputFiles:
        """Returns a reader of files in any format, whose batches this predictor takes.

        Args:
            options: Fields of `ReadOptions`. They override any that the model was trained with.
            other_columns: Columns or `tf.Example` features to read too, such as labels and slices.
            keep: Columns or features that `predict_columns` copies to its result, as written.
        """
        if keep:
            require_no_clash(keep, self.empty_columns().column_names)
        if self.schema:
            return SchemaFiles(self.schema, options or {}, other_columns, keep)
        return SignatureFiles(self.inputs, ReadOptions(**options or {}), other_columns, keep)

    def close(self) -> None:
        """Frees the model's memory now. A later call would load it again."""
        with _lock:
            if model := _loaded.pop(self._id, None):
                model.close()
            self._model = self._call = None
