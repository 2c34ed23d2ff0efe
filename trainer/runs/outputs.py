"""Checks that `-o` replaces only an earlier output of the same kind."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import yaml

from estrata import storage
from estrata.errors import JobError
from trainer.runs.written_files import read_head

_HEAD_BYTES = 1 << 20


def _real(path: str) -> str:
    path = path.removeprefix("file://")
    return path.rstrip("/") if storage.is_remote(path) else os.path.realpath(path)


def require_replaceable(
    output: str, kind: str, is_of_kind: Callable[[str], bool], data: Iterable[str] = ()
) -> None:
    """Raises JobError if `output` is among the `data`, or is an existing file not of `kind`."""
    target = _real(output)
    # Compare as folders, since an input such as a Zarr store may contain the output.
    if any(os.path.join(target, "").startswith(os.path.join(_real(path), "")) for path in data):
        raise JobError(f"The output {output} would overwrite the data.")
    if storage.is_folder(output):
        raise JobError(f"The output {output} is a folder. Name a file with -o.")
    is_file = storage.exists(output) if storage.is_remote(output) else os.path.isfile(output)
    if is_file and storage.stat(output).size and not is_of_kind(output):
        raise JobError(
            f"{output} exists and is not {kind}, so it is left alone. Name another file with -o."
        )


def _documents(path: str) -> list[dict[str, Any]]:
    try:
        documents = list(yaml.load_all(read_head(path, _HEAD_BYTES), yaml.BaseLoader))
    except yaml.YAMLError:
        return []
    return [document for document in documents if isinstance(document, dict)]


def is_job_file(path: str) -> bool:
    """Whether this is a job file, other than a job folder's own `settings.yaml`."""
    folder, name = os.path.split(path)
    if name == "settings.yaml" and storage.exists(os.path.join(folder, ".estrata")):
        return False
    if read_head(path, 64).startswith(b"# An estrata job."):
        return True
    sections = [document.get("data") for document in _documents(path)]
    return any(isinstance(data, dict) and {"train", "label"} & set(data) for data in sections)


def is_specification(path: str) -> bool:
    return any(
        document.get("kind") == "TFJob" or {"jobSpec", "trialJobSpec"} & set(document)
        for document in _documents(path)
    )


def column_names(path: str) -> list[str]:
    """Returns the column names of a CSV or Parquet file, or none if it cannot be read."""
    head = read_head(path, _HEAD_BYTES)
    try:
        if head.startswith(b"PAR1"):
            with storage.open_read(path) as file:
                return list(pyarrow.parquet.read_schema(file).names)
        return next(csv.reader(io.StringIO(head.decode(errors="replace"), newline="")))
    except (pa.ArrowException, csv.Error):
        return []


def _is_predictions(path: str) -> bool:
    names = column_names(path)
    # Any key and partition columns come first.
    predicted = [name for name in names if name.partition("_")[0] == "prediction"]
    return bool(predicted) and all(
        name in predicted or name.startswith(("probability_", "quantile_"))
        for name in names[names.index(predicted[0]) :]
    )


def check_output_path(output: str, data: Iterable[str], record: Mapping[str, Any]) -> None:
    """Raises an error unless predictions may be written to `output`.

    Training data with a label called `prediction` looks like predictions. The export's `record`
    lists the job's data files, so those are protected too.
    """

    def is_earlier_output(path: str) -> bool:
        identity = (os.path.basename(path), storage.stat(path).size)
        for sources in record.get("data", {}).values():
            if identity in [(source["file"], source["size"]) for source in sources]:
                return False
        return _is_predictions(path)

    if output != "-":
        require_replaceable(output, "a file of predictions", is_earlier_output, data)
