"""Table formats whose data files also hold rows that have since been deleted or replaced."""

import contextlib
import os
import re
from collections.abc import Iterable

from estrata import storage
from estrata.data.files.remote import for_each_file
from estrata.errors import DataError

_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_ICEBERG_VERSION = re.compile(r"(v\d+|\d+-[\da-f-]{36})(\.gz)?\.metadata\.json")
_HIVE_TRANSACTION = re.compile(r"(delete_)?delta_\d{7,}_\d{7,}.*")


def _kind_of(folder: str) -> str | None:
    if _HIVE_TRANSACTION.fullmatch(os.path.basename(folder)):
        return "a transactional Hive"
    with contextlib.suppress(OSError):  # A user may be allowed to read only the files.
        for log, kind in _LOGS.items():
            if storage.is_folder(os.path.join(folder, log)):
                return kind
        if any(map(_ICEBERG_VERSION.match, storage.list_folder(os.path.join(folder, "metadata")))):
            return "an Iceberg"
    return None


def _folders_above(paths: Iterable[str]) -> list[str]:
    """Every ancestor folder of the paths, except partitions, which are many and hold no log."""
    found: set[str] = set()
    for folder in map(storage.absolute, set(map(os.path.dirname, paths))):
        while folder not in found and os.path.basename(folder) and not folder.endswith(":"):
            found.add(folder)
            folder = os.path.dirname(folder)
    return sorted(folder for folder in found if "=" not in os.path.basename(folder))


def refuse_lakehouse_tables(paths: Iterable[str]) -> None:
    """Raises if any file is part of such a table, however it was named."""
    folders = _folders_above(paths)
    for folder, kind in zip(folders, for_each_file(_kind_of, folders), strict=True):
        if kind:
            raise DataError(
                f"{folder} holds {kind} table, whose files also hold deleted and replaced rows. "
                "Write the current rows to plain Parquet in another folder, or pass a Spark "
                "DataFrame to fit()."
            )
