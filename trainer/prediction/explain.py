"""`estrata explain`: writes the Shapley values of each row of some files."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import decode_values
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import size_of
from estrata.errors import DataError, JobError
from estrata.prediction import output_files, shapley
from estrata.prediction.input_columns import input_columns, input_names
from estrata.prediction.input_files import InputBatch
from estrata.prediction.saved_model import read_record
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.prediction.targets import Target, choose_job_target, choose_target
from estrata.progress import Progress
from trainer.data.exports import export_schema
from trainer.prediction.predict import find_export
from trainer.prediction.typical_rows import typical_rows
from trainer.runs.outputs import column_names, require_replaceable

MAX_ROWS = 100_000
_ROWS_TO_CHOOSE_BY = 32
_MAX_NAMED, _MAX_THREADS = 10, 4


class Explained(NamedTuple):
    rows: int
    target: Target


def _inputs(predictor: SavedModelPredictor, batch: InputBatch) -> pa.Table:
    """Returns one column for each input, in a type that does not depend on the file."""
    batch.predict(predictor)  # Names the file and line of a row that the model refuses.
    if schema := predictor.schema:
        return pa.table({c.name: decode_values(batch.rows[c.name]) for c in schema.features})
    return input_columns(predictor.inputs, batch.rows)


def _take(batch: InputBatch, rows: np.ndarray) -> InputBatch:
    return InputBatch(batch.rows.take(rows), lambda row: batch.locate_row(int(rows[row])))


def _sample(predictor: SavedModelPredictor, batches: Iterable[InputBatch], inputs: int) -> pa.Table:
    """Returns the inputs of a uniform sample: the rows with the lowest random keys."""
    random, threshold, keys = np.random.default_rng(0), 1.0, np.empty(0)
    kept: list[pa.Table] = []
    for batch in batches:
        drawn = random.random(batch.rows.num_rows)
        limit = shapley.most_reference_rows(inputs, 1 + batch.rows.nbytes // len(drawn))
        if len(candidates := np.append(keys, drawn[drawn < threshold])) > limit:
            threshold = np.partition(candidates, limit)[limit]
        if len(chosen := np.flatnonzero(drawn < threshold)):
            kept.append(_inputs(predictor, _take(batch, chosen)))
            keys = np.append(keys, drawn[chosen])
            kept, keys = [pa.concat_tables(kept).filter(keys < threshold)], keys[keys < threshold]
    return kept[0]


def _count(batches: Iterable[InputBatch]) -> int:
    count = 0
    for batch in batches:
        if (count := count + batch.rows.num_rows) > MAX_ROWS:
            raise DataError(
                f"explain takes up to {MAX_ROWS:,} rows, since each needs thousands of "
                "predictions. Give it the rows that you want to look at."
            )
    return count


def _typical_rows(predictor: SavedModelPredictor, warn: Callable[[str], None]) -> pa.Table:
    rows, undescribed = typical_rows(predictor.path, export_schema(predictor.path))
    if undescribed:
        more = len(undescribed) - _MAX_NAMED
        names = ", ".join(undescribed[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
        warn(
            f"The export holds no typical values of {names}, so each is compared with a missing "
            "value. To compare with real rows, give --reference."
        )
    return rows


def _require_room(output: str, names: Sequence[str], key: str | None, data: Sequence[str]) -> None:
    """Raises unless `output` is new, or holds explanations with the same inputs."""

    def plain(columns: Iterable[str]) -> list[str]:  # CSV puts an apostrophe before a formula.
        return [name.lstrip("'") for name in columns]

    def is_earlier_output(path: str) -> bool:
        found = plain(column_names(path))
        others = found[: -len(names)]
        return found[-len(names) :] == plain(names) and set(others) <= {key, shapley.CLASS}

    if output != "-":
        require_replaceable(output, "a file of explanations", is_earlier_output, data)


def explain(
    model_path: str,
    data: Sequence[str],
    output: str,
    options: Mapping[str, Any],
    reference: Sequence[str] = (),
    output_name: str | None = None,
    signature: str | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Explained:
    """Writes `base` and each input's Shapley value, for each row of the files.

    Args:
        model_path: A SavedModel, a folder of versions, or a job folder.
        data: The rows to explain.
        output: A CSV or Parquet file, or - for standard output.
        options: Fields of `ReadOptions`, for `data` and `reference`.
        reference: The rows to compare with. A job's export needs none.
        output_name: The output or class to explain, if not the usual one.
        signature: The signature to call.
        warn: Shows a warning.

    Example:
        explain("models/fraud", ["odd.csv"], "why.csv", {}, reference=["train-*.tfrecord"])
    """
    predictor = SavedModelPredictor(find_export(model_path), signature)
    schema, spec = predictor.schema, predictor.output_spec
    if not reference and not schema:
        is_job = read_record(predictor.path) is not None
        raise JobError(
            "An explanation compares a row with typical rows. Name some with --reference, such as "
            "the training files" + (", or leave out --signature." if is_job else ".")
        )
    paths, reference_paths = find_files(data), find_files(reference) if reference else []
    with contextlib.closing(predictor):
        names = [c.name for c in schema.features] if schema else input_names(predictor.inputs)
        shapley.require_few_inputs(len(names))
        files = predictor.input_files(options)
        count = _count(files.read(paths, warn=warn))
        if spec:
            target = choose_job_target(spec, export_schema(predictor.path).positive, output_name)
        else:
            first = next(files.read(paths, warn=lambda text: None))
            few = first._replace(rows=first.rows[:_ROWS_TO_CHOOSE_BY])
            target = choose_target(few.predict(predictor), output_name)
        columns = shapley.column_names(names, target)
        key = spec.key if spec else None
        # The key keeps its name, unless an explanation has a column of that name.
        key_column = f"{key}_key" if key in columns else key
        from_base = columns[columns.index(shapley.BASE) :]
        _require_room(output, from_base, key_column, [*paths, *reference_paths])
        if reference:
            with Progress("Reading the reference", sum(map(size_of, reference_paths))) as reading:
                typical = _sample(predictor, files.read(reference_paths, reading, warn), len(names))
        else:
            typical = _typical_rows(predictor, warn)
        explainer = shapley.Explainer(predictor, typical, target, warn=warn)
        progress = Progress("Explaining", count)
        threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)

        def explanations() -> Iterator[pa.RecordBatch]:
            for batch in files.read(paths, warn=lambda text: None):
                values = explainer(_inputs(predictor, batch), progress, threads)
                keyed = spec.with_key(values, batch.rows) if spec else values
                has_key = keyed.num_columns > len(columns)
                yield keyed.rename_columns([key_column, *columns]) if has_key else keyed

        is_on_screen = output == "-" and sys.stdout.isatty()
        with contextlib.nullcontext() if is_on_screen else progress:
            return Explained(output_files.write_output(output, explanations()), target)
