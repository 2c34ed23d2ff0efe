"""Reads the metadata of a model that `estrata run` exported, and predicts with the model."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.errors import JobError
from estrata.evaluation.task import Outcomes
from estrata.prediction.outputs import quantile_name
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from trainer.data.schema import Schema


def export_record(export_dir: str) -> dict[str, Any]:
    from estrata.prediction.saved_model import read_record

    if (record := read_record(export_dir)) is None:
        raise JobError(
            f"{export_dir} was not exported by an estrata job, so its columns are unknown."
        )
    return record


def export_schema(export_dir: str) -> Schema:
    return Schema.model_validate(export_record(export_dir)["schema"])


def outputs_of(export_dir: str, schema: Schema, rows: pa.Table) -> dict[str, np.ndarray]:
    """Predicts `rows`, and reorders the labels or classes to match `schema`."""
    theirs, ours = export_schema(export_dir).eval_task.score_names, schema.eval_task.score_names
    if set(theirs) != set(ours):
        raise JobError(
            f"{export_dir} predicts {list(theirs[:10])}, but this job predicts {list(ours[:10])}."
        )
    with contextlib.closing(SavedModelPredictor(export_dir)) as predictor:
        outputs = dict(predictor(rows))
    order = [theirs.index(name) for name in ours]
    for name in {schema.head.scores_output, *map(quantile_name, schema.quantiles)} & set(outputs):
        outputs[name] = outputs[name].reshape(rows.num_rows, -1)[:, order]
    return outputs


def outcomes_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outcomes:
    return schema.eval_task.outcomes(rows, outputs_of(export_dir, schema, rows))
