"""`eval.threshold`: from what probability the positive class is predicted.

It is chosen on validation rows, which neither train the model nor evaluate it.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from estrata.errors import JobError
from estrata.evaluation.jackknife import summed
from estrata.evaluation.ranks import from_the_top
from estrata.types import Floats
from trainer.data import stored
from trainer.data.manifest import Manifest, Prepared
from trainer.settings import Job, Target
from trainer.tasks.classification import positive_code

RARE_SHARE = 0.2
_FEWEST_OF_A_CLASS = 10
_FEWEST_SELECTED = 5  # A precision over fewer rows than this is luck.
_MOST_TRAINING_ROWS = 5_000
_MOST_TRAINING_BYTES = 16 << 20


def _just_under(scores: Floats, place: int) -> float:
    """Halfway to the next lower score, in float32, as the export compares."""
    own, lower = np.float32(scores[place]), np.float32(scores[place - 1] if place else 0)
    middle = np.float32(lower + (own - lower) / 2)
    return float(middle if middle > lower else own)


def choose(target: Target | None, chances: Floats, positives: Floats, weights: Floats) -> float:
    """For the best F1, unless there is a target. NaN if no threshold reaches that."""
    counts = weights > 0
    scores, places = np.unique(chances[counts], return_inverse=True)
    found = from_the_top(summed(places, (weights * positives)[counts]))
    selected = from_the_top(summed(places, weights[counts]))
    if target is None:
        return _just_under(scores, int(np.argmax(found / (selected + found[0]))))
    slack = 1 - 1e-9  # Nine of ten is 0.9, whatever the rounding.
    if target.recall:
        return _just_under(scores, np.flatnonzero(found >= target.recall * slack * found[0])[-1])
    assert target.precision
    is_enough = from_the_top(summed(places, np.ones(len(places)))) >= _FEWEST_SELECTED
    reached = np.flatnonzero((found >= target.precision * slack * selected) & is_enough)
    if not len(reached):
        return np.nan
    # Of those that find the most positives, the highest selects the fewest others.
    return _just_under(scores, reached[found[reached] == found[reached[0]]][-1])


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Chooses from a model's scores on `rows`.

    Where those are training rows, their labels would flatter the model. Then the F1 is the one
    that its own probabilities lead it to expect (Lipton, Elkan and Naryanaswamy, 2014).
    """

    target: Target | None
    positive: int
    rows: stored.Stored
    are_held_out: bool

    def __call__(self, scores: Floats) -> float:
        chances = scores[:, self.positive].astype(np.float64)
        records = self.rows.records
        positives = records["labels"][:, 0] == self.positive if self.are_held_out else chances
        weights = stored.weights_of(records).astype(np.float64)
        if not np.isfinite(chances).all() or not weights.any():
            return np.nan
        return choose(self.target, chances, positives, weights)


def _too_few(job: Job, manifest: Manifest, counts: NDArray[np.int64]) -> JobError:
    found = "model.model_fn trains on every training row"
    if not job.model.model_fn:
        found = f"they have {counts.min()} of {manifest.table.classes[counts.argmin()]!r}"
    return JobError(
        f"eval.threshold: a precision or a recall needs {_FEWEST_OF_A_CLASS} validation rows of "
        f"each class, but {found}. Set it to f1, or to a number."
    )


def rule_of(job: Job, prepared: Prepared, manifest: Manifest) -> Chooser | float | None:
    """None where the likeliest class, or a quantity, is predicted."""
    schema, wanted = manifest.table, job.eval.threshold
    if schema.positive is None:
        if wanted != "auto":
            raise JobError(f"eval.threshold needs two classes, but the task is: {schema.head}.")
        return None
    if isinstance(wanted, float):
        return wanted
    positive = positive_code(schema.head)
    if wanted == "auto" and manifest.statistics.baseline[positive] >= RARE_SHARE:
        return None
    target, dtype = wanted if isinstance(wanted, Target) else None, stored.record_type(schema)
    held = stored.Stored(np.zeros(0, dtype))
    if manifest.rows.validation:
        held = stored.Stored.read(prepared.shard(-1), dtype, 0, manifest.rows.validation)
    counts = schema.head.count_sides(held.records["labels"][stored.weights_of(held.records) > 0])
    if counts.min() >= _FEWEST_OF_A_CLASS:
        return Chooser(target, positive, held, are_held_out=True)
    if target:
        raise _too_few(job, manifest, counts)
    most = min(_MOST_TRAINING_ROWS, max(_MOST_TRAINING_BYTES // stored.row_bytes(schema), 1))
    rows = min(most, manifest.gradient_rows, manifest.shard_rows)
    trained_on = stored.Stored.read(prepared.shard(0), dtype, 0, rows)
    return Chooser(None, positive, trained_on, are_held_out=False)
