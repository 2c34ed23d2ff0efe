"""Reads labelled files, and scores their rows with a model or with two."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import is_text
from estrata.columns.labels import fit_classes
from estrata.columns.statistics import as_floats
from estrata.data.files.reader import nan_as_null
from estrata.data.reserved import ROW_ID
from estrata.data.side_by_side import side_by_side
from estrata.errors import DataError
from estrata.evaluation.classification import Classification
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.scored_rows import AGAINST, MODEL
from estrata.evaluation.task import Task
from estrata.model_analysis.labels import as_numbers, plain_values
from estrata.model_analysis.tasks import LabelledModel
from estrata.prediction.input_files import InputBatch, InputFiles
from estrata.prediction.predictor import RowError
from estrata.sampling.bins import MAX_UNBINNED, fit_edges
from estrata.types import Floats, Rows

# Reads the rows to evaluate through one model's reader.
Read = Callable[[InputFiles], Iterable[InputBatch]]
_MAX_CODES = 100  # Whole numbers, such as stores or ages, keep a slice each up to this many.


def _needs_bins(values: pa.Array | pa.ChunkedArray) -> bool:
    """Whether a slice column has too many distinct numbers or times for a slice each."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        numbers = pc.unique(values).drop_null().to_numpy()
        return len(numbers) > (MAX_UNBINNED if (numbers % 1).any() else _MAX_CODES)
    return pa.types.is_timestamp(values.type) and pc.count_distinct(values).as_py() > MAX_UNBINNED


def _converted(values: pa.Array, name: str, wanted: pa.DataType) -> pa.Array:
    if pa.types.is_nested(values.type):
        raise DataError(f"The column {name!r} holds lists, so rows cannot be grouped by it.")
    if wanted == pa.string():
        return cells.as_text(values, cells.MISSING_TEXT)
    if wanted == pa.float64():
        return as_numbers(values, name)
    if wanted == cells.TIMESTAMP and is_text(values.type):
        text = cells.as_text(values, cells.MISSING_VALUE)
        times = cells.parse_times(text, cells.ISO)
        if (row := pc.index(pc.and_(text.is_valid(), times.is_null()), True).as_py()) >= 0:
            raise RowError(row, f"column {name!r} holds {text[row].as_py()[:80]!r}, not a time.")
        return times
    try:
        values = cells.as_text(values, cells.MISSING_VALUE) if is_text(values.type) else values
        return nan_as_null(values).cast(wanted, safe=wanted != cells.TIMESTAMP)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise DataError(
            f"The column {name!r} holds {values.type} here, and {wanted} elsewhere."
        ) from None


def _slice_type(values: pa.Array, name: str) -> pa.DataType:
    """Text stays as it is written, unless it spells so many numbers or times as to need bins."""
    if pa.types.is_timestamp(values.type):
        return cells.TIMESTAMP
    if pa.types.is_integer(values.type):
        return pa.int64()
    if pa.types.is_floating(values.type):
        return values.type
    if is_text(values.type) and not pc.match_substring_regex(values, r"^\s*0\d+$").true_count:
        for wanted in (pa.float64(), cells.TIMESTAMP):
            try:
                if _needs_bins(_converted(pc.unique(values), name, wanted)):
                    return wanted
            except DataError:
                continue
    return pa.string()


def column_types(config: EvalConfig, first_rows: Rows) -> dict[str, pa.DataType]:
    """Chooses one type, for all files, for each slice, group and weight column."""
    types = {
        name: _slice_type(plain_values(first_rows, name), name)
        for columns in config.slice_columns.values()
        for name in columns
    }
    if config.group:
        is_integer = pa.types.is_integer(first_rows.schema.field(config.group).type)
        types.setdefault(config.group, pa.int64() if is_integer else pa.string())
    if config.weight:
        types[config.weight] = pa.float64()
    return {name: each for name, each in types.items() if name not in config.labels}


def _baseline(task: Task, rows: pa.Table, weights: Floats) -> tuple[float, ...]:
    """Returns the best constant prediction: class shares, or the mean and any quantiles."""
    truth = task.truth(rows)[:, 0]
    truth, weights = truth[np.isfinite(truth)], weights[np.isfinite(truth)]
    if not weights.any():
        return ()
    weights = weights / weights.mean()
    if isinstance(task, Classification):
        return tuple(fit_classes(truth[:, None], weights, len(task.classes)).label_mean)
    order = np.argsort(truth)
    levels = np.multiply(getattr(task, "quantiles", ()), weights.sum())
    quantiles = truth[order][np.searchsorted(np.cumsum(weights[order]), levels)]
    return float(np.average(truth, weights=weights)), *quantiles.tolist()


def complete_config(config: EvalConfig, sample: pa.Table) -> EvalConfig:
    """Adds the baselines, and bins for slices of numbers or times, from a sample of the rows."""
    design = config.design(sample)
    tasks = [
        dataclasses.replace(task, baseline=_baseline(task, sample, design.full_weights))
        for task in config.tasks
    ]
    sliced = {name for columns in config.slice_columns.values() for name in columns}
    edges = {n: fit_edges(sample[n], design.weights) for n in sliced if _needs_bins(sample[n])}
    return dataclasses.replace(config, tasks=tasks, bin_edges=edges)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Turns files into rows for `FullPass`. It can be pickled to a Beam worker.

    Each model reads the files for itself, since two models may take other inputs or parse them
    in other ways.
    """

    config: EvalConfig
    types: Mapping[str, pa.DataType]
    model: LabelledModel
    files: InputFiles
    against: tuple[LabelledModel, InputFiles] | None = None

    def _labelled(self, model: LabelledModel, batch: InputBatch) -> tuple[InputBatch, Rows]:
        """Returns the rows that have any label, and their labels' columns."""
        labels = batch.predict(model.with_labels).select(self.config.labels)
        is_labelled = np.any([np.asarray(each.is_valid()) for each in labels.columns], 0)
        return batch.where(is_labelled), labels.filter(is_labelled)

    def _other_columns(self, rows: Rows) -> dict[str, pa.Array]:
        columns = {n: _converted(plain_values(rows, n), n, each) for n, each in self.types.items()}
        if name := self.config.weight:
            weights = as_floats(columns[name] if name in columns else rows.column(name))
            for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
                value = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
                raise RowError(row, f"the weight {name!r} is {value}, not 0 or more.")
        return columns

    def _scored(
        self, read: Read, first_id: int, on_unlabelled: Callable[[int], None]
    ) -> Iterator[pa.RecordBatch]:
        for whole in read(self.files):
            batch, rows = self._labelled(self.model, whole)
            on_unlabelled(whole.rows.num_rows - rows.num_rows)
            if rows.num_rows:
                ids = {ROW_ID: pa.array(np.arange(rows.num_rows) + first_id)}
                for name, values in (batch.predict(self._other_columns) | ids).items():
                    rows = rows.append_column(name, values)
                yield MODEL.attach(rows, batch.predict(self.model))
            first_id += rows.num_rows

    def _scored_against(
        self, read: Read, model: LabelledModel, files: InputFiles
    ) -> Iterator[pa.RecordBatch]:
        for whole in read(files):
            batch, labels = self._labelled(model, whole)
            if labels.num_rows:
                yield AGAINST.attach(labels, batch.predict(model)).drop_columns(labels.schema.names)

    def score(
        self, read: Read, first_id: int, on_unlabelled: Callable[[int], None]
    ) -> Iterator[pa.Table]:
        """Yields the labelled rows with their outputs, and ids that count from `first_id`."""
        scored = self._scored(read, first_id, on_unlabelled)
        if self.against:
            mismatch = DataError("The two models' readers find different rows in these files.")
            scored = side_by_side(scored, self._scored_against(read, *self.against), mismatch)
        return map(pa.table, scored)
