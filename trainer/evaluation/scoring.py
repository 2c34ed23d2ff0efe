"""Runs exports on evaluation rows, so that what is measured is what is served."""

import pyarrow as pa

from trainer.data.manifest import STRATUM, WEIGHT
from trainer.data.schema import Schema
from trainer.errors import JobError
from trainer.evaluation.estimates import Estimate, Sample
from trainer.evaluation.metrics import METRICS
from trainer.tasks.task import Outcomes


def design_of(sample: pa.Table) -> Sample:
    return Sample(sample[STRATUM].to_numpy(), sample[WEIGHT].to_numpy())


def export_schema(export_dir: str) -> Schema:
    from serving.saved_model import read_record

    if (record := read_record(export_dir)) is None:
        raise JobError(
            f"{export_dir} was not exported by an estrata job, so its columns are unknown."
        )
    return Schema.model_validate(record["schema"])


def outcomes_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outcomes:
    """Any export that predicts the same labels, or the same classes, as `schema`."""
    from serving.saved_model import SavedModel

    theirs, ours = export_schema(export_dir).head.score_names, schema.head.score_names
    if set(theirs) != set(ours):
        raise JobError(
            f"{export_dir} predicts {list(theirs[:10])}, but this job predicts {list(ours[:10])}."
        )
    model = SavedModel(export_dir)
    try:
        outcomes = schema.head.outcomes(rows, model.run_rows(rows))
    finally:
        model.close()
    return outcomes._replace(predicted=outcomes.predicted[:, [theirs.index(name) for name in ours]])


def verdict(metric: str, change: Estimate) -> str:
    if change.low <= 0 <= change.high:
        return "no clear difference"
    return "better" if (change.value < 0) == METRICS[metric].lower_is_better else "worse"
