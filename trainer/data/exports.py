"""Reads the metadata of a model that `estrata run` exported, and predicts with the model."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.errors import JobError
from estrata.evaluation.task import Outcomes
from estrata.prediction.outputs import quantile_name
from estrata.prediction.predictor import Outputs, Predictor
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.types import Rows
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


def _reordered(
    predictor: Predictor, names: Collection[str], order: Sequence[int], rows: Rows
) -> dict[str, np.ndarray]:
    return {
        name: values.reshape(rows.num_rows, -1)[:, order] if name in names else values
        for name, values in predictor(rows).items()
    }


@contextlib.contextmanager
def aligned_predictor(export_dir: str, schema: Schema) -> Iterator[Predictor]:
    """Opens an export as a predictor whose labels or classes are in the order of `schema`."""
    theirs, ours = export_schema(export_dir).eval_task.score_names, schema.eval_task.score_names
    if set(theirs) != set(ours):
        raise JobError(
            f"{export_dir} predicts {list(theirs[:10])}, but this job predicts {list(ours[:10])}."
        )
    names = {schema.head.scores_output, *map(quantile_name, schema.quantiles)}
    with contextlib.closing(SavedModelPredictor(export_dir)) as predictor:
        yield functools.partial(_reordered, predictor, names, list(map(theirs.index, ours)))


def outputs_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outputs:
    with aligned_predictor(export_dir, schema) as predictor:
        return predictor(rows)


def outcomes_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outcomes:
    return schema.eval_task.outcomes(rows, outputs_of(export_dir, schema, rows))
