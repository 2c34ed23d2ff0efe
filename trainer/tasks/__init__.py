"""A job's tasks: `labels` checks the labels, and a `Head` defines the loss and predictions.

Each task's metrics are in `estrata.evaluation`.
"""

from trainer.tasks.labels import ClassLabels, LabelReader, NumericLabels
from trainer.tasks.regression import PoissonHead, RegressionHead, TweedieHead

TASKS: dict[str, type[LabelReader]] = {each.task: each for each in (NumericLabels, ClassLabels)}
LOSSES = {head.loss: head for head in (RegressionHead, PoissonHead, TweedieHead)}
