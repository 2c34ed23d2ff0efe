"""A job's tasks: `labels` reads and checks their labels, and a `Head` trains and exports them.

What is measured for each is in `estrata.evaluation`.
"""

from trainer.tasks.labels import ClassLabels, LabelReader, NumericLabels
from trainer.tasks.regression import PoissonHead, RegressionHead, TweedieHead

TASKS: dict[str, type[LabelReader]] = {each.task: each for each in (NumericLabels, ClassLabels)}
LOSSES = {head.loss: head for head in (RegressionHead, PoissonHead, TweedieHead)}
