"""Reads labelled files, and scores their rows with a model or with two."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import is_text
from estrata.columns.labels import fit_classes
from estrata.data.files.reader import nan_as_null
from estrata.data.reserved import ROW_ID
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


def _in_step(ours: Iterable[pa.Table], theirs: Iterable[pa.Table]) -> Iterator[tuple[Any, Any]]:
    """Cuts `theirs` into tables of the same lengths as `ours`, and pairs them."""
    held, theirs = None, iter(theirs)
    for rows in itertools.chain(ours, [None]):
        while held is None or rows is None or len(held) < len(rows):
            if (more := next(theirs, None)) is None:
                break
            held = more if held is None else pa.concat_tables([held, more])
        if rows is None and not held:
            return
        if rows is None or held is None or len(held) < len(rows):
            raise DataError("The two models' readers find different rows in these files.")
        yield rows, held[: len(rows)]
        held = held[len(rows) :]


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

    def _labels(self, model: LabelledModel, rows: Rows) -> tuple[pa.Table, np.ndarray]:
        """Returns the labels' columns, and which rows have any label."""
        labels = pa.table(model.with_labels(rows)).select(self.config.labels)
        return labels, np.any([np.asarray(each.is_valid()) for each in labels.columns], 0)

    def _check_weights(self, rows: pa.Table, is_labelled: np.ndarray) -> None:
        if name := self.config.weight:
            weights = np.asarray(rows[name])
            for row in np.flatnonzero(is_labelled & ~(np.isfinite(weights) & (weights >= 0)))[:1]:
                value = "missing" if np.isnan(weights[row]) else f"{weights[row]:g}"
                raise RowError(row, f"the weight {name!r} is {value}, not 0 or more.")

    def _score(self, rows: Rows) -> pa.Table:
        kept, is_labelled = self._labels(self.model, rows)
        for name, wanted in self.types.items():
            kept = kept.append_column(name, _converted(plain_values(rows, name), name, wanted))
        self._check_weights(kept, is_labelled)
        scored = MODEL.attach(kept, self.model(rows))
        return scored if is_labelled.all() else scored.filter(is_labelled)

    def _score_against(self, model: LabelledModel, rows: Rows) -> pa.Table:
        labels, is_labelled = self._labels(model, rows)
        scored = AGAINST.attach(labels, model(rows)).drop_columns(labels.schema.names)
        return scored.filter(is_labelled)

    def score(
        self,
        read: Read,
        first_id: int = 0,
        on_unlabelled: Callable[[int], None] = lambda rows: None,
    ) -> Iterator[pa.Table]:
        """Yields the labelled rows with their outputs, and ids that count from `first_id`."""

        def ours() -> Iterator[pa.Table]:
            next_id = first_id
            for batch in read(self.files):
                rows = batch.predict(self._score)
                on_unlabelled(batch.rows.num_rows - rows.num_rows)
                yield rows.append_column(ROW_ID, pa.array(np.arange(len(rows)) + next_id))
                next_id += batch.rows.num_rows

        if not self.against:
            yield from ours()
            return
        model, files = self.against
        theirs = (b.predict(lambda rows: self._score_against(model, rows)) for b in read(files))
        for rows, old in _in_step(filter(len, ours()), theirs):
            names = [*rows.schema.names, *old.schema.names]
            yield pa.table([*rows.columns, *old.columns], names)
