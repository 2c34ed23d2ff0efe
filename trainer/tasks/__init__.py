"""One class for each task, and the table of them."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.kinds import Column, Number, Timestamp
from estrata.columns.labels import numbers_are_classes
from estrata.errors import JobError
from trainer.tasks.classification import Classification
from trainer.tasks.deviance import Poisson, Tweedie
from trainer.tasks.regression import Regression
from trainer.tasks.task import Task

TASKS: dict[str, type[Task]] = {task.name: task for task in (Regression, Classification)}
LOSSES: dict[str, type[Task]] = {task.loss: task for task in (Regression, Poisson, Tweedie)}


def infer_task(labels: Sequence[Column], sample: pa.Array, kind_is_given: bool) -> type[Task]:
    """`sample` has the first label's first values."""
    label, *others = labels
    if others or (isinstance(label, Number) and kind_is_given):
        return Regression
    if isinstance(label, Timestamp):
        raise JobError(
            f"The label {label.name!r} is a time. Use a number, or set task: classification."
        )
    if not isinstance(label, Number):
        return Classification
    spellings = pc.unique(label.text(sample)).drop_null().to_pylist()
    return Classification if numbers_are_classes(spellings) else Regression
