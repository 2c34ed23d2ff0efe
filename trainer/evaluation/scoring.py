"""Runs exports on evaluation rows, so that what is measured is what is served."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from trainer.data.manifest import STRATUM, WEIGHT, Prepared, read_parquet
from trainer.data.schema import Schema
from trainer.data.stored import label_matrix
from trainer.errors import JobError
from trainer.evaluation.estimates import Estimate, Sample
from trainer.evaluation.metrics import LOWER_IS_BETTER, Outcomes


def as_outcomes(
    schema: Schema, rows: pa.Table | pa.RecordBatch, outputs: Mapping[str, np.ndarray]
) -> Outcomes:
    predicted = outputs["probabilities" if schema.classes else "prediction"].astype(np.float64)
    return Outcomes(
        label_matrix(schema, rows), predicted.reshape(rows.num_rows, -1), bool(schema.classes)
    )


def design_of(sample: pa.Table) -> Sample:
    return Sample(sample[STRATUM].to_numpy(), sample[WEIGHT].to_numpy())


def outcomes_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outcomes:
    """Any export that predicts the same labels, or the same classes, as `schema`."""
    from serving.saved_model import SavedModel, read_record

    if (record := read_record(export_dir)) is None:
        raise JobError(
            f"{export_dir} was not exported by an estrata job, so its outputs are unknown."
        )
    theirs, ours = (
        s.classes or tuple(label.name for label in s.labels)
        for s in (Schema(**record["schema"]), schema)
    )
    if set(theirs) != set(ours):
        raise JobError(
            f"{export_dir} predicts {list(theirs[:10])}, but this job predicts {list(ours[:10])}."
        )
    model = SavedModel(export_dir)
    try:
        outcomes = as_outcomes(schema, rows, model.run_rows(rows))
    finally:
        model.close()
    return outcomes._replace(predicted=outcomes.predicted[:, [theirs.index(name) for name in ours]])


def compare(job_dir: str, reference: str, candidate: str) -> dict[str, Estimate]:
    """The candidate's metrics minus the reference's, on the job's sample, with paired intervals."""
    prepared = Prepared(job_dir)
    schema = prepared.require_manifest().table
    sample = read_parquet(prepared.sample_path(final=True))
    first, second = (outcomes_of(export, schema, sample) for export in (reference, candidate))
    return design_of(sample).difference(first, second)


def verdict(metric: str, change: Estimate) -> str:
    if change.low <= 0 <= change.high:
        return "no clear difference"
    return "better" if (change.value < 0) == (metric in LOWER_IS_BETTER) else "worse"
