"""Recognises a sample's files by their names, and notices when Python code opens one.

`import estrata` starts the watch, without TensorFlow, since a program may load its rows first.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

MANIFEST = "sample.json"
# Format 2 weights by groups. A sample of rows keeps format 1, which every release can read.
ROWS_FORMAT, FORMAT = 1, 2
RECORDS = re.compile(r"stratum-\d\d+-\d\d+(\.\w+){0,2}")
# These open files in native code or in a bucket, with no audit event. Each takes the path first.
_LIBRARY_OPENS = (
    ("tensorflow.python.lib.io.file_io", "FileIO.__init__"),
    ("tensorflow.python.lib.io._pywrap_record_io", "RecordIterator"),
    ("pyarrow.parquet", "ParquetFile.__init__"),
    ("pyarrow.parquet", "ParquetDataset.__init__"),
    ("pyarrow.csv", "read_csv"),
    ("pyarrow.csv", "open_csv"),
    ("pandas.io.parquet", "PyArrowImpl.read"),
    ("fsspec.core", "open_files"),
)

# The folders that may hold a sample and that the program has looked into.
visited: set[str] = set()
# The sample files that the program has opened outside any input function.
loaded: set[str] = set()
_listeners: list[Callable[[str], None]] = []


def has_record_name(path: str) -> bool:
    return "stratum-" in path and bool(RECORDS.fullmatch(os.path.basename(path)))


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _record_open(file: Any) -> None:
    if isinstance(file, str | bytes | os.PathLike) and has_record_name(path := os.fsdecode(file)):
        path = _absolute(path)
        visited.add(os.path.dirname(path))
        (_listeners[-1] if _listeners else loaded.add)(path)


def _record_listing(folder: Any) -> None:
    """Records a listed sample folder, since native code may open its files with no audit event."""
    if isinstance(folder, str | bytes | os.PathLike | None):
        path = os.fsdecode(folder or ".")
        if os.path.exists(os.path.join(path, MANIFEST)):
            visited.add(_absolute(path))


def _wrap_opener(name: str, module: Any) -> None:
    holder, _, attribute = name.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if not (original := getattr(owner, attribute, None)):
        return

    @functools.wraps(original, updated=())
    def recording(*arguments: Any, **named: Any) -> Any:
        for given in [*arguments[bool(holder) :], *named.values()][:1]:
            for file in given if isinstance(given, list) else [given]:
                _record_open(file)
        return original(*arguments, **named)

    recording.__module__ = module.__name__  # Where pickle will find it.
    setattr(owner, attribute, recording)


def watch() -> None:
    handlers = {"open": _record_open, "os.listdir": _record_listing, "os.scandir": _record_listing}

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers:
            handlers[event](arguments[0])

    sys.addaudithook(hook)
    for module, name in _LIBRARY_OPENS:
        wrapt.register_post_import_hook(functools.partial(_wrap_opener, name), module)


@contextlib.contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` when any thread opens a sample file. It can raise to prevent the open.

    Only the innermost listener is called.
    """
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """Stops recording opened files. For estrata's own reads, and for rows that it weights."""
    return listening(lambda path: None)
