"""Which files a path, glob or folder stands for, and the format that each name implies."""

import contextlib
import glob
import os
import zipfile
from collections.abc import Iterable

from estrata import storage
from trainer.data.delimited import Delimited
from trainer.data.formats import Format, zip_member
from trainer.data.gridded import Gridded, NumpyArchive
from trainer.data.records import JsonLines, Parquet, TFRecord
from trainer.errors import DataError
from trainer.job import ReadOptions

_FORMATS: dict[str, type[Format]] = {
    **dict.fromkeys(("csv", "tsv", "tab"), Delimited),
    **dict.fromkeys(("parquet", "pq"), Parquet),
    **dict.fromkeys(("jsonl", "ndjson", "json"), JsonLines),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfr"), TFRecord),
    **dict.fromkeys(("zarr", "nc", "nc4"), Gridded),
    "npz": NumpyArchive,
}
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def format_of(name: str) -> type[Format] | None:
    # Sharded names such as data.csv-00000-of-00004 keep their format.
    suffixes = [part.partition("-")[0] for part in os.path.basename(name).lower().split(".")[1:]]
    return next((_FORMATS[suffix] for suffix in reversed(suffixes) if suffix in _FORMATS), None)


def open_file(path: str, options: ReadOptions) -> Format:
    name = path
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise DataError(f"{path} is a spreadsheet; save it as CSV.")
    if path.lower().endswith(".zip"):
        with contextlib.suppress(zipfile.BadZipFile), storage.open_read(path) as stream:
            name = zip_member(zipfile.ZipFile(stream), path)
    return (format_of(name) or Delimited)(path, options)


def find_files(patterns: Iterable[str]) -> list[str]:
    """Expands paths, globs and folders, in a fixed order."""
    files = []
    for pattern in patterns:
        matches = [pattern] if storage.exists(pattern) else []
        if not matches and glob.has_magic(pattern):
            # A folder called "data [old]" is meant as it is written.
            folder = pattern
            while folder and not storage.exists(folder) and not storage.is_remote(pattern):
                folder = os.path.dirname(folder)
            literal = "" if storage.is_remote(pattern) else folder
            matches = storage.glob(glob.escape(literal) + pattern[len(literal) :])
        if not matches:
            raise DataError(f"No such file: {pattern}")
        for match in matches:
            is_store = match.rstrip("/").endswith(".zarr")
            files += (
                _tables_in(match)
                if storage.is_folder(match) and not is_store
                else [match.rstrip("/")]
            )
    return list(dict.fromkeys(files))


def _is_left_over(name: str) -> bool:
    """Such as `_SUCCESS`, a failed Spark task's `_temporary`, or Excel's lock file."""
    return any(part.startswith(("_", "~$")) and "=" not in part for part in name.split("/"))


def _tables_in(folder: str) -> list[str]:
    for log, kind in _TABLE_LOGS.items():
        if storage.exists(os.path.join(folder, log)):
            raise DataError(
                f"{folder} is a {kind} table, whose files also hold deleted and replaced rows. "
                "Write the current rows to plain Parquet, or pass a Spark DataFrame to fit()."
            )
    names = [name for name in storage.files_under(folder) if not _is_left_over(name)]
    tables = [name for name in names if format_of(name) or name.endswith(".zip")]
    if not tables:
        raise DataError(f"{folder} holds no {', '.join('.' + s for s in _FORMATS)} file.")
    return [os.path.join(folder, name) for name in tables]
