"""A SavedModel's loss on each record, by which `estrata sample --model` makes its strata."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from estrata.data.files.delimited import Delimited, filled_rows
from estrata.data.files.formats import RawBatch, Split
from estrata.data.files.reader import keep_rows
from estrata.errors import JobError
from estrata.evaluation.classification import Classification, log_losses
from estrata.evaluation.task import Outcomes
from estrata.model_analysis.analysis import AnalysisOptions, Warn, read_tasks
from estrata.model_analysis.tasks import LabelledModel, open_model
from estrata.prediction.input_files import InputFiles
from estrata.sampling.labels import label_column, loss_column
from estrata.types import Floats, Rows


class _FilledRows(Delimited):
    """A CSV without its empty rows, which a sample skips. Whether one is empty goes by its text."""

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        self.likely_types = {}
        return (keep_rows(batch, filled_rows(batch.cells)) for batch in super().read_data(split))


def _losses(outcomes: Outcomes) -> Floats:
    if isinstance(outcomes.task, Classification):
        return log_losses(outcomes)
    return np.asarray(np.square(outcomes.truth - outcomes.predicted).mean(1))


@dataclasses.dataclass(frozen=True)
class SavedModelLosses:
    """Gives each record's log loss or squared error, as `estrata.sampling.labels.ModelLosses`."""

    model: LabelledModel
    files: InputFiles

    @property
    def path(self) -> str:
        return self.model.predictor.path

    @property
    def classes(self) -> dict[str, tuple[str, ...]]:
        return {task.name: getattr(task, "classes", ()) for task in self.model.tasks}

    def _score(self, rows: Rows) -> pa.RecordBatch:
        labelled, outputs, columns = self.model.with_labels(rows), self.model(rows), {}
        for task in self.model.tasks:
            labels = columns[label_column(task.name)] = labelled[task.name]
            losses = columns[loss_column(task.name)] = np.full(rows.num_rows, np.nan)
            if (is_known := np.asarray(labels.is_valid())).any():
                known = {name: values[is_known] for name, values in outputs.items()}
                losses[is_known] = _losses(
                    task.outcomes(pa.table({task.name: labels.drop_null()}), known)
                )
        return pa.record_batch(columns)

    def read(self, path: str, split: Split) -> Iterator[pa.RecordBatch]:
        table = self.files.open(path)
        if isinstance(file := table.file, Delimited):
            table.file = _FilledRows(file.path, file.options, file.compression)
        return (batch.predict(self._score) for batch in self.files.read_split(table, split))


@contextlib.contextmanager
def model_losses(
    model: str, paths: Sequence[str], options: AnalysisOptions, warn: Warn = warnings.warn
) -> Iterator[SavedModelLosses]:
    """Opens a SavedModel, and finds its task for each label as `estrata evaluate` does.

    Args:
        model: A SavedModel, a folder of versions, or a `model_dir`.
        paths: The labelled files.
        options: The labels and the signature. A job's export knows its own labels.
        warn: Is given each warning, such as one about an absent feature.

    Example:
        with model_losses("export", paths, AnalysisOptions(["digit"])) as losses:
            draw_sample(paths, "sample", SampleOptions(model=losses))
    """
    with contextlib.closing(open_model(model, options.signature, options.labels)) as predictor:
        if not options.labels:
            if not predictor.schema:
                raise JobError("--model needs the label's column or feature, as in --label sold.")
            options = dataclasses.replace(options, labels=[c.name for c in predictor.schema.labels])
        yield SavedModelLosses(*read_tasks(predictor, paths, options, warn)[:2])
