"""Jobs from a notebook, on a pandas or Spark DataFrame or a Ray Dataset."""

import contextlib
import dataclasses
import html
import os
import re
import uuid
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from estrata import storage
from estrata.columns import array
from estrata.columns.arrow import from_frame, is_nested
from estrata.data.arrow_files import frame_as_file, read_parquet, write_parquet
from estrata.data.files import reader
from estrata.data.files.discovery import find_files
from estrata.data.files.formats import Split
from estrata.data.options import ReadOptions
from estrata.engines import Engine
from estrata.engines.layout import Layout
from estrata.errors import DataError, FolderInUseError, JobError
from estrata.logging import quiet
from estrata.process.extras import require
from estrata.sampling.randomness import mix
from trainer.commands import terminal
from trainer.commands.training_progress import show_training
from trainer.data.preparation.provenance import MANIFEST
from trainer.data.splitting import row_hashes
from trainer.job import validate
from trainer.runs.folder import JobFolder
from trainer.runs.ownership import owning
from trainer.runs.results import REPORT, SETTINGS, require_result, stored_json
from trainer.runs.run import run_job
from trainer.runs.unused_settings import reject_unused, unused_in_training
from trainer.runs.written_files import WrittenFiles
from trainer.settings import Job


def _engine_of(data: Any) -> str:
    return {"pyspark": "spark", "ray": "ray"}.get(type(data).__module__.partition(".")[0], "local")


def _write_ray_batch(batch: Mapping[str, np.ndarray], folder: str) -> dict[str, list[str]]:
    """Writes Parquet with Arrow's tensor type, not Ray's. Ragged arrays become lists."""
    columns = {}
    for name, values in batch.items():
        if values.dtype == object and any(isinstance(cell, np.ndarray) for cell in values):
            columns[name] = from_frame(pd.DataFrame({name: values}))[name]
        else:
            columns[name] = array.from_numpy(values)
    path = os.path.join(folder, f"{uuid.uuid4().hex}.parquet")
    write_parquet(path, pa.table(columns))
    return {"path": [path]}


def _write(data: Any, folder: str) -> None:
    if _engine_of(data) == "spark":
        data.write.parquet(folder if storage.is_remote(folder) else f"file://{folder}")
    elif _engine_of(data) == "ray":
        written = data.map_batches(_write_ray_batch, batch_size=None, fn_args=(folder,)).take_all()
        current = {os.path.basename(row["path"]) for row in written}
        for name in set(storage.list_folder(folder)) - current:  # From tasks that Ray ran again.
            storage.remove(os.path.join(folder, name))
    elif isinstance(data, pd.DataFrame):
        write_parquet(os.path.join(folder, "rows.parquet"), from_frame(data))
    else:
        raise DataError(
            f"Expected a Spark or pandas DataFrame or a Ray Dataset, not {type(data).__name__}."
        )


def _hashable(column: pa.Array) -> pa.Array:
    """Converts a column for hashing. Integers and times become text, to keep all their digits."""
    if is_nested(column.type):
        return pa.array([zlib.crc32(repr(cell).encode()) for cell in column.to_pylist()])
    if pa.types.is_floating(column.type):
        return column
    encoded = column.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, encoded.dictionary.cast(pa.string()))


def _digest(paths: Sequence[str]) -> str:
    """Hashes the files' rows, regardless of their order and of how they are split into files."""
    total = 0
    for path in paths:
        for batch, _ in reader.open_file(path, ReadOptions()).read(Split()):
            cells = pa.record_batch(list(map(_hashable, batch.columns)), batch.schema.names)
            total += int(mix(row_hashes.hash_columns(cells, cells.schema.names)).sum())
    return f"{total % 2**64:016x}"


def _stage(data: Any, written: WrittenFiles, role: str) -> list[str]:
    """Writes rows to the job folder, and returns their files.

    An engine may write the same rows in another order each time. So that a job can resume, the
    files of an earlier call are reused if they hold the same rows.
    """

    def files_of(name: object) -> list[str]:
        pattern = rf"input/{role}/{re.escape(str(name))}/.*\.parquet"
        return list(map(written.path, written.names(pattern)))

    rows_id = uuid.uuid4().hex
    with written.drafts() as drafts:
        _write(data, folder := os.path.join(drafts, "input", role, rows_id))
        digest = _digest(find_files([folder]))
        for pointer in written.names(rf"input/{role}/\w+\.json"):
            earlier = files_of(stored_json(written.folder, pointer))
            if earlier and _digest(earlier) == digest:
                return earlier
        storage.write_json(os.path.join(drafts, f"input/{role}/{digest}.json"), rows_id)
        written.publish(drafts)
    return files_of(rows_id)


def _drop_unused_rows(written: WrittenFiles) -> None:
    """Removes staged rows that the folder's run does not use.

    Rows are matched by their folder's name and not its path, since a job folder may be moved.
    """
    records = [
        path for path in map(written.path, (SETTINGS, MANIFEST)) if storage.is_plain_file(path)
    ]
    in_use = b"".join(map(storage.read_bytes, records)).decode(errors="replace")
    unused = []
    for name in written.names("input/.*"):
        is_pointer = name.count("/") == 2  # input/ROLE/DIGEST.json names a folder of rows.
        rows = stored_json(written.folder, name) if is_pointer else name.split("/")[2]
        if rows not in in_use:
            unused.append(name)
    written.remove_named(unused)


@quiet()
def fit(
    data: Any,
    label: str | Sequence[str],
    job_dir: str,
    evaluation: Any = None,
    workers: int = 0,
    ps: int = 0,
    settings: Mapping[str, Any] | None = None,
    restart: bool = False,
    trials: int = 0,
) -> dict[str, Any]:
    """Trains, evaluates and exports a model, as `estrata run` does. The same call resumes.

    Args:
        data: A pandas or Spark DataFrame, or a Ray Dataset. The job runs on that engine.
        label: The column to predict, or several for a regression.
        job_dir: The job folder. The rows are written there, so every node must reach it.
        evaluation: Rows to evaluate on. By default, some rows of `data` are held out.
        workers: The number of workers, besides the chief.
        ps: The number of parameter servers. With none, workers use all-reduce.
        settings: The sections of a job file, as a dict.
        restart: Whether to discard the run that `job_dir` holds.
        trials: The number of tuning trials before the run. Needs the `search` extra.

    Returns:
        The contents of `result.json`.

    Example:
        >>> result = fit(homes, "price", "runs/homes", settings={"eval": {"slices": ["town"]}})
        >>> rmse = result["metrics"]["rmse"]["value"]
    """
    job_dir = storage.absolute(os.fspath(job_dir))
    settings = dict(settings or {})
    if trials:
        require("optuna", "search")
        settings["search"] = {**settings.get("search", {}), "trials": trials}

    def make_job(paths: Mapping[str, Any]) -> Job:
        section = {**settings.get("data", {}), "label": label, **paths}
        return validate(settings | {"data": section}, "settings")

    frames = {"train": data} | ({} if evaluation is None else {"eval": evaluation})
    job = make_job(dict.fromkeys(frames, job_dir))  # Validates before any row is written.
    reject_unused(job, unused_in_training(job))
    try:
        with owning(job_dir, "run") as written:
            paths = {role: _stage(rows, written, role) for role, rows in frames.items()}
        if trials:
            from trainer.search.tuning import tune

            folder, restart = tune(make_job(paths), job_dir, terminal.say, restart), False
        else:
            folder = JobFolder(make_job(paths), job_dir, terminal.say)
        engine = Engine(_engine_of(data))
        result = run_job(folder, Layout(workers, ps), engine, restart, show_training)
    finally:
        # If the folder cannot be locked, the code above has raised that error already.
        with (
            contextlib.suppress(FolderInUseError, JobError, OSError),
            owning(job_dir, "run") as written,
        ):
            _drop_unused_rows(written)
    terminal.show_result(result)
    return result


@quiet()
def predict(model: str, frame: pd.DataFrame) -> pd.DataFrame:
    """Predicts every row of a DataFrame.

    Args:
        model: An export, a folder of versions, or a job folder.
        frame: The rows. They need no label.

    Returns:
        The columns of `estrata predict` except the key, with the frame's index.

    Example:
        >>> homes.join(predict("runs/homes", homes))
    """
    from estrata.prediction.saved_model_predictor import SavedModelPredictor
    from trainer.prediction import predict as file_prediction

    model = os.fspath(model)
    with frame_as_file(frame) as path:
        if frame.empty:
            no_rows = SavedModelPredictor(file_prediction.find_export(model)).empty_columns()
            return no_rows.to_pandas().set_axis(frame.index)
        output = os.path.join(os.path.dirname(path), "predictions.parquet")
        file_prediction.predict(model, [path], output, {}, terminal.warn, copies_keys=False)
        return read_parquet(output).to_pandas().set_axis(frame.index)


@quiet()
def evaluate(job_dir: str, frame: pd.DataFrame | None = None) -> pd.DataFrame:
    """Returns a finished job's metrics.

    Args:
        job_dir: The job folder.
        frame: Labelled rows to score. By default, the job's stored result is returned.

    Returns:
        A row for each metric, with its `value`, its 95% interval from `new_data_low` to
        `new_data_high`, and the `baseline` that a constant prediction scores.

    Example:
        >>> rmse = evaluate("runs/homes", new_homes).loc["rmse", "value"]
    """
    from trainer.runs.finished import FinishedRun

    run = FinishedRun(storage.absolute(os.fspath(job_dir)))
    result = run.result
    if frame is not None:
        with frame_as_file(frame) as path:
            result = run.evaluate_files([path])
    table = pd.DataFrame(result["metrics"]).T.filter(["value", "new_data_low", "new_data_high"])
    return table.assign(baseline=pd.DataFrame(result["baseline"]["metrics"]).loc["value"])


@dataclasses.dataclass(frozen=True)
class Page:
    """An HTML page. A notebook shows it in an iframe, so that its styles affect nothing else."""

    path: str
    text: str = dataclasses.field(repr=False)

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 80vh; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.text)}"></iframe>'


def report(job_dir: str) -> Page:
    """Returns a finished job's report, which a notebook shows inline.

    Args:
        job_dir: The job folder.

    Example:
        >>> report("runs/homes")
    """
    require_result(job_dir := storage.absolute(os.fspath(job_dir)))
    path = os.path.join(job_dir, REPORT)
    return Page(path, storage.read_bytes(path).decode())
