"""A SavedModel as an MLflow model, whose `predict` takes and returns a DataFrame."""

import os
from collections.abc import Mapping
from typing import Any

import mlflow
import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec
from mlflow.types.schema import AnyType

from cloudml import package
from estrata import storage
from estrata.columns.arrow import from_frame
from estrata.columns.list_cells import with_lists_as_text
from estrata.columns.parsing import parse_text_columns
from estrata.prediction.saved_model_predictor import SavedModelPredictor

_MLFLOW_TYPES = {"int64": "long", "bool": "boolean"}  # Where MLflow's name differs from Arrow's.


class _PyfuncModel:
    def __init__(self, path: str, model_config: Mapping[str, str] | None = None) -> None:
        self._predictor = SavedModelPredictor(path, (model_config or {}).get("signature"))
        _ = self._predictor.model  # Fails now if the model does not load.

    def predict(self, frame: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        if schema := self._predictor.schema:
            names = [column.name for column in (*schema.features, schema.key) if column]
            rows = parse_text_columns(from_frame(frame, names), schema.formats)
            rows = with_lists_as_text(rows, schema.list_names)
        else:
            rows = from_frame(frame)
        return self._predictor.predict_columns(rows).to_pandas().set_axis(frame.index)


_load_pyfunc = _PyfuncModel  # MLflow looks for this name.


def _signature(predictor: SavedModelPredictor) -> ModelSignature | None:
    """Returns the MLflow signature, or None if `estrata run` did not train the model."""
    schema, spec = predictor.schema, predictor.output_spec
    if not schema or not spec:
        return None
    # MLflow refuses an int64 column for a double input, and a bool or a time for a string. The
    # export accepts all of these, so the signature checks column names and not dtypes.
    inputs = [ColSpec(AnyType(), column.name) for column in schema.features]
    types = {field.name: str(field.type) for field in spec.schema}
    outputs = [ColSpec(_MLFLOW_TYPES.get(kind, kind), name) for name, kind in types.items()]
    if schema.key:  # MLflow drops a column that the signature does not name.
        inputs.append(ColSpec(AnyType(), schema.key.name, required=False))
        outputs.insert(0, ColSpec("string", schema.key.name, required=False))
    return ModelSignature(mlflow.types.Schema(inputs), mlflow.types.Schema(outputs))


def save(
    export_dir: str, folder: str, run_id: str, model_id: str, signature: str | None = None
) -> str:
    """Writes the MLflow model into a folder, and returns its path. It calls `signature`."""
    storage.copy_model(export_dir, os.path.join(folder, "saved_model"))
    path = os.path.join(folder, "model")
    mlflow.pyfunc.save_model(
        path,
        loader_module=__name__,
        data_path=os.path.join(folder, "saved_model"),
        signature=_signature(SavedModelPredictor(export_dir, signature)),
        model_config={"signature": signature} if signature else None,
        mlflow_model=mlflow.models.Model(run_id=run_id, model_id=model_id),
        # estrata is on no package index, so the model carries its source.
        code_paths=list(map(str, package.source_folders())),
        pip_requirements=[f"mlflow-skinny=={mlflow.__version__}", *package.requirements()],
    )
    return path
