"""Runs exports on evaluation rows, so that what is measured is what is served."""

from typing import Any

import pyarrow as pa

from estrata.data.reserved import PART_WEIGHT, STRATUM, WEIGHT
from estrata.errors import JobError
from estrata.evaluation.estimates import Estimate, Sample
from estrata.evaluation.jackknife import units_of
from estrata.evaluation.metrics import METRICS
from trainer.data.schema import Schema
from trainer.tasks.quantiles import output_name
from trainer.tasks.task import Outcomes


def design_of(sample: pa.Table, schema: Schema) -> Sample:
    strata, weights = sample[STRATUM].to_numpy(), sample[WEIGHT].to_numpy()
    of_part = sample[PART_WEIGHT].to_numpy() if PART_WEIGHT in sample.schema.names else 1.0
    return Sample(strata, weights, schema.row_weights(sample), units_of(sample), of_part)


def export_record(export_dir: str) -> dict[str, Any]:
    from estrata.prediction.saved_model import read_record

    if (record := read_record(export_dir)) is None:
        raise JobError(
            f"{export_dir} was not exported by an estrata job, so its columns are unknown."
        )
    return record


def export_schema(export_dir: str) -> Schema:
    return Schema.model_validate(export_record(export_dir)["schema"])


def threshold_of(export_dir: str) -> float | None:
    """The positive class's least probability, if there are two classes."""
    schema = export_schema(export_dir)
    if len(schema.classes) != 2:
        return None
    return 0.5 if schema.threshold is None else schema.threshold


def outcomes_of(export_dir: str, schema: Schema, rows: pa.Table) -> Outcomes:
    """Any export that predicts the same labels, or the same classes, as `schema`."""
    from estrata.prediction.saved_model import SavedModel

    theirs, ours = export_schema(export_dir).head.score_names, schema.head.score_names
    if set(theirs) != set(ours):
        raise JobError(
            f"{export_dir} predicts {list(theirs[:10])}, but this job predicts {list(ours[:10])}."
        )
    model = SavedModel(export_dir)
    try:
        outputs = dict(model.run_rows(rows))
    finally:
        model.close()
    order = [theirs.index(name) for name in ours]
    for name in {schema.head.scores_output, *map(output_name, schema.quantiles)} & set(outputs):
        outputs[name] = outputs[name].reshape(rows.num_rows, -1)[:, order]
    return schema.head.outcomes(rows, outputs)


def verdict(metric: str, change: Estimate) -> str:
    """Every judgement of a difference: it must hold on new data, not just on these rows."""
    if change.new_data_low <= 0 <= change.new_data_high:
        return "no clear difference"
    if METRICS[metric].goal == "neither":
        return "lower" if change.value < 0 else "higher"
    return "better" if (change.value < 0) == METRICS[metric].lower_is_better else "worse"
