"""Compares a model's inputs and outputs on new rows with those on the rows that it trained on.

An evaluation takes a reference by `with_drift(evaluation, compare_files(...).changes)`.
"""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from estrata.columns.category import VocabularyColumn
from estrata.columns.statistics import Statistics
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import size_of
from estrata.errors import DataError, JobError, suggest
from estrata.evaluation import drift, findings
from estrata.evaluation.evaluate import Evaluation
from estrata.evaluation.profile import ColumnProfile, Profile, build_profile
from estrata.model_analysis.drift_columns import Compared, compared_columns
from estrata.prediction.predictor import RowError
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.progress import Progress
from estrata.sampling.stored import StoredSample
from estrata.types import Rows

# The smallest change that counts is 5% of the rows, which half this many rows show with ease.
_MAX_ROWS, _MAX_BYTES = 40_000, 64 << 20


class Drift(NamedTuple):
    """The changes, at most one for each input or output, and what was compared to find them."""

    changes: list[drift.ColumnDrift]
    columns: int
    compared_rows: int
    rows: int


def sample_files(
    model: SavedModelPredictor,
    files: Sequence[str],
    options: Mapping[str, Any] | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> drift.RandomRows:
    """Draws rows from all the files alike. TFRecords that the model parses stay unparsed."""
    sample, reader = drift.RandomRows(_MAX_ROWS, _MAX_BYTES), model.input_files(options)
    if stored := _stored_sample(files):  # Its strata were drawn at different rates.
        heaviest = max(file.weight for file in stored.files)
        for file in stored.files:
            for batch in reader.read_split(reader.open(file.path)):
                sample.add(batch.rows, file.weight / heaviest)
        sample.rows = stored.rows
        return sample
    paths = find_files(files)
    progress = Progress("Reading", sum(map(size_of, paths)))
    batches = reader.read(paths, progress, warn)
    with progress:
        for batch in batches:
            sample.add(batch.rows)
    return sample


def _stored_sample(files: Sequence[str]) -> StoredSample | None:
    folder = StoredSample.find(files) if len(files) == 1 else None
    return folder or StoredSample.find(find_files(files))


def _profile(compared: Sequence[Compared], rows: pa.Table) -> Profile:
    columns = [each.column for each in compared]
    statistics = Statistics(label_mean=(), label_scale=())
    for column in columns:
        if isinstance(column, VocabularyColumn):
            column.fit(rows[column.name], statistics, same_kind_count=1)
    stored = build_profile(columns, (), statistics, rows)
    profile = {name: ColumnProfile(**entry) for name, entry in stored.items()}
    times = [each.column.name for each in compared if each.is_time]
    return profile | {name: profile[name].without_end() for name in times}


def _without_ignored(compared: Sequence[Compared], ignored: Collection[str]) -> list[Compared]:
    sources = dict.fromkeys(each.source for each in compared)
    for name in set(ignored) - {*sources, *(each.column.name for each in compared)}:
        hint = suggest(name, sources, "inputs and outputs")
        raise JobError(f"The model has no input or output {name!r}. {hint}")
    dropped = {*ignored, *(each.source for each in compared if each.column.name in ignored)}
    return [each for each in compared if each.source not in dropped]


def compare(
    model: SavedModelPredictor,
    reference: Sequence[Rows],
    new: Sequence[Rows],
    ignored: Collection[str] = (),
    units: Any = None,
) -> Drift:
    """Tests each of the model's inputs and outputs for a change.

    Args:
        model: Any SavedModel.
        reference: Batches of random training rows, as `model.input_files` reads them.
        new: Batches of random new rows.
        ignored: Inputs or outputs that are expected to change.
        units: An id for each new row. Rows that share one are not independent.

    Example:
        compare(model, sample_files(model, ["train-*"]).batches, [rows]).changes
    """
    before, now = (sum(map(len, side)) for side in (reference, new))
    try:
        compared = _without_ignored(compared_columns(model, [*reference, *new], before), ignored)
    except RowError as error:
        raise DataError(f"In a row that was drawn to compare, {error.problem}") from None
    rows = pa.table({each.column.name: each.values for each in compared})
    if not (profile := _profile(compared, rows[:before])):
        raise JobError(f"{model.path} has no input or output left to compare.")
    weights = np.ones(now)
    observed = drift.observe([each.column for each in compared], profile, rows[before:], weights)
    sources = {each.column.name: (each.source, each.is_output) for each in compared}
    by_source = collections.defaultdict(list)
    for change in drift.one_per_column(drift.detect(observed, weights, units)):
        by_source[sources[change.column]].append(change)
    largest = [changes[0] for changes in by_source.values()]
    return Drift(largest, len({sources[name] for name in profile}), now, now)


def compare_files(
    model: SavedModelPredictor,
    data: Sequence[str],
    reference: Sequence[str],
    options: Mapping[str, Any] | None = None,
    ignored: Collection[str] = (),
    warn: Callable[[str], None] = warnings.warn,
) -> Drift:
    """Like `compare`, for files of any format and size. `options` are fields of `ReadOptions`.

    Example:
        compare_files(SavedModelPredictor("export/1"), ["new-*.tfrecord"], ["train-*.tfrecord"])
    """
    _stored_sample(reference)  # Fails before the data is read.
    new, before = (sample_files(model, files, options, warn) for files in (data, reference))
    batches, key = new.batches, model.schema and model.schema.key
    units = drift.key_units(key, pa.Table.from_batches(batches)) if key else None
    return compare(model, before.batches, batches, ignored, units=units)._replace(rows=new.rows)


def with_drift(evaluation: Evaluation, changes: Sequence[drift.ColumnDrift]) -> Evaluation:
    """Returns the evaluation with these changes in its result, findings and report."""
    result = evaluation.result | {
        "drift": drift.distances(changes),
        "findings": [*evaluation.result["findings"], *findings.of_drift(changes)],
    }
    return dataclasses.replace(evaluation, result=result, drifts=changes)
