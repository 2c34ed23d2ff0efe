"""`eval.threshold`: the lowest probability at which a job's export predicts the positive class.

It is chosen on validation rows if there are enough, and never on evaluation rows.
"""

import dataclasses

import numpy as np

from estrata.errors import JobError
from estrata.evaluation.thresholds import choose_threshold
from estrata.types import Floats
from trainer.data import stored
from trainer.data.manifest import Manifest, Prepared
from trainer.settings import Job, ThresholdTarget

RARE_SHARE = 0.2
_MIN_OF_A_CLASS = 10
_MAX_TRAINING_ROWS = 5_000
_MAX_TRAINING_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class ThresholdTuner:
    """Chooses a threshold from a model's scores on `rows`.

    The labels of training rows would make the model look too good. So unless the rows are held
    out, this maximises the F1 expected from the probabilities alone (Lipton et al., 2014).
    """

    target: ThresholdTarget | None
    positive: int
    rows: stored.EncodedRows
    are_held_out: bool

    def __call__(self, scores: Floats) -> float:
        probabilities = scores[:, self.positive].astype(np.float64)
        records = self.rows.records
        positives = records["labels"][:, 0] == self.positive if self.are_held_out else probabilities
        weights = stored.record_weights(records).astype(np.float64)
        if not np.isfinite(probabilities).all() or not weights.any():
            return np.nan
        target = self.target.model_dump() if self.target else {}
        return choose_threshold(probabilities, positives, weights, **target)


def threshold_rule(
    job: Job, prepared: Prepared, manifest: Manifest
) -> ThresholdTuner | float | None:
    """Returns a fixed threshold, a `ThresholdTuner`, or None if the job needs no threshold."""
    schema, wanted = manifest.table, job.eval.threshold
    if schema.positive is None:
        if wanted != "auto":
            raise JobError(
                f"eval.threshold needs two classes, but the task is: {schema.eval_task}."
            )
        return None
    if isinstance(wanted, float):
        return wanted
    positive = schema.classes.index(schema.positive)
    if wanted == "auto" and manifest.statistics.baseline[positive] >= RARE_SHARE:
        return None
    target = wanted if isinstance(wanted, ThresholdTarget) else None
    dtype = stored.record_type(schema)
    validation = stored.EncodedRows(np.zeros(0, dtype))
    if manifest.rows.validation:
        validation = stored.EncodedRows.read(prepared.shard(-1), dtype, 0, manifest.rows.validation)
    has_weight = stored.record_weights(validation.records) > 0
    counts = schema.eval_task.class_counts(validation.records["labels"][has_weight])
    if counts.min() >= _MIN_OF_A_CLASS:
        return ThresholdTuner(target, positive, validation, are_held_out=True)
    if target:
        reason = "model.model_fn trains on every training row"
        if not job.model.model_fn:
            reason = f"they have {counts.min()} of {schema.classes[counts.argmin()]!r}"
        raise JobError(
            f"eval.threshold: a precision or a recall needs {_MIN_OF_A_CLASS} validation rows "
            f"of each class, but {reason}. Set it to f1, or to a number."
        )
    max_rows = min(_MAX_TRAINING_ROWS, max(_MAX_TRAINING_BYTES // stored.row_bytes(schema), 1))
    rows = min(max_rows, manifest.gradient_rows, manifest.shard_rows)
    trained_on = stored.EncodedRows.read(prepared.shard(0), dtype, 0, rows)
    return ThresholdTuner(None, positive, trained_on, are_held_out=False)
