"""Finds out whether an input reads a sample, however it reads.

There are three ways in. The graph names the files; Python code opens them; or the program loaded
the rows earlier, and the input holds them. What shows only once it runs is left to `running`.
"""

import contextlib
import functools
import glob
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.lifecycle.evaluator import in_memory_rows, runtime_check
from estrata.lifecycle.evaluator.sample import NoSampleError, Sample
from estrata.lifecycle.evaluator.sources import Sources
from estrata.sampling import sample_files

_MOST_PATTERNS = 100
_LONGEST_PATH = 1024
# What is left of a name that the graph completes.
_NAME_PIECE = re.compile(r"(^|/)stratum-(\d\d-)?0?($|\{\})")


class Found(NamedTuple):
    """An input reads the sample in `folder`. `constants` list all its files, and no others."""

    folder: str
    constants: Sequence[str] = ()


def sample_in(folder: str) -> Sample | None:
    with contextlib.suppress(NoSampleError, OSError):
        return Sample(folder or ".")
    return None


def _is_path(text: str) -> bool:
    return len(text) <= _LONGEST_PATH and storage.is_safe_to_probe(text)


def _expanded(text: str) -> list[str]:
    if glob.has_magic(text) and "**" not in os.path.basename(text) and _is_path(text):
        with contextlib.suppress(OSError, ValueError):
            return [text] if storage.exists(text) else storage.glob(text)
    return [text]


def _records_in(folder: str) -> list[str]:
    names = storage.list_folder(folder)
    return [os.path.join(folder, name) for name in names if sample_files.has_record_name(name)]


def _folder_of(paths: Iterable[str]) -> str | None:
    path = next(filter(sample_files.has_record_name, paths), None)
    return os.path.dirname(storage.absolute(path)) if path else None


def _named_by_constants(sources: Sources) -> Found | None:
    lookup = functools.cache(sample_in)
    splits_text = any(each.startswith("StringSplit") for each in sources.op_types)

    def listed_in(path: str) -> str | None:
        """The sample whose manifest lists a file."""
        sample = lookup(re.sub(r"(^|/)probe$", "", os.path.dirname(path)))
        parts = [*sample.parts, *sample.probe] if sample else []
        return sample.folder if sample and storage.absolute(path) in dict(parts) else None

    def naming(nodes: list[Any]) -> Iterator[tuple[str, str, set[str]]]:
        for node in nodes:
            texts = node.attr["value"].tensor.string_val if node.op == "Const" else []
            if not texts or (len(texts) > _MOST_PATTERNS and b"stratum-" not in b"".join(texts)):
                continue
            files = [os.fsdecode(text) for text in texts]
            if len(files) == 1 and splits_text and "stratum-" in files[0]:
                files = files[0].split("," if "," in files[0] else None)
            if sources.matches_files and len(files) <= _MOST_PATTERNS:
                files = [path for text in files for path in _expanded(text)]
            folder = _folder_of(files)
            if not folder and files and _is_path(files[0]) and sources.reads_files:
                folder = listed_in(files[0])
            if folder:
                yield node.name, folder, set(map(storage.absolute, files))

    named = list(naming(sources.nodes))
    if not named:
        return next((Found(folder) for _, folder, _ in naming(sources.function_nodes)), None)
    folder = named[0][1]
    sample = lookup(folder)
    if sample and all(files == set(sample.filenames) for _, _, files in named):
        return Found(folder, [name for name, _, _ in named])
    return Found(folder)


def _python_roots(sources: Sources, input_fn: Any) -> list[Any]:
    return [
        *getattr(sources.graph, "_py_funcs_used_in_graph", []),
        *sources.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS),
        *([input_fn] if any(node.op == "Placeholder" for node in sources.nodes) else []),
    ]


def _texts(values: Iterable[Any]) -> Iterator[str]:
    return (os.fsdecode(x) for x in values if isinstance(x, str | os.PathLike))


def _named_by_computing(sources: Sources, input_fn: Any) -> Found | None:
    names, from_python = sources.computed_names()
    if from_python:
        names += _texts(in_memory_rows.reachable(_python_roots(sources, input_fn)))
    if folder := _folder_of(names):
        return Found(folder)
    for node in sources.function_nodes + sources.nodes:
        pieces = [node.attr["template"].s] if node.op == "StringFormat" else []
        pieces += node.attr["value"].tensor.string_val[:1] if node.op == "Const" else []
        for piece in filter(_NAME_PIECE.search, map(os.fsdecode, pieces)):
            return Found(storage.absolute(os.path.dirname(piece)))
    return None


def _mentioned_folders(input_fn: Any) -> Iterator[str]:
    """Other native code opens files unseen, but the program must have said where they are."""
    values = [
        *in_memory_rows.reachable([input_fn]),
        *(word.rpartition("=")[2] for word in sys.argv),
    ]
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "__main__":
            values += [*frame.f_code.co_consts, *frame.f_globals.values()]
    for text in filter(_is_path, set(_texts(values))):
        if sample_files.has_record_name(text):
            yield os.path.dirname(storage.absolute(text))
        elif not storage.is_remote(text):  # A bucket that is only mentioned may be out of reach.
            folder = os.path.dirname(text) if glob.has_magic(text) else text
            if folder and storage.exists(os.path.join(folder, sample_files.MANIFEST)):
                yield storage.absolute(folder)


def _holds_rows_of(folder: str, tables: list[Any]) -> bool:
    if not (sample := sample_in(folder)):
        return in_memory_rows.are_from(tables, _records_in(folder))
    if all(len(table) > sample.size for table in tables):
        return False
    # The rows of strata that were taken whole, such as every fraud, may have come from the data.
    whole = [part.path for each in sample.strata if each.weight == 1 for part in each.parts]
    return in_memory_rows.are_from(tables, sample.filenames) and not in_memory_rows.are_from(
        tables, whole
    )


def _source_of(tables: list[Any], folders: list[str]) -> str | None:
    for folder in folders if tables else ():
        with contextlib.suppress(OSError):
            if _holds_rows_of(folder, tables):
                return folder
    return None


def _held(sources: Sources, input_fn: Any, folders: list[str], opened: list[str]) -> Found | None:
    """`opened` are the sample's files that the `input_fn` opened."""
    if not folders:
        return None
    constants = [node.attr["value"].tensor for node in sources.constants()]
    arrays = [tf.make_ndarray(each) for each in constants if each.tensor_shape.dim]
    tables = in_memory_rows.tables_in([*arrays, *_python_roots(sources, input_fn)])
    if folder := _folder_of(opened):
        sample = sample_in(folder)
        # With more rows than the sample has, it may have opened a file only for its header.
        if not sample or max(map(len, tables), default=0) <= sample.size:
            return Found(folder)
    folder = _source_of(tables, folders)
    return Found(folder) if folder else None


def _fed(folders: list[str], reads_files: bool, value: Any) -> str | None:
    """The sample whose files or rows are fed to a placeholder."""
    array = np.atleast_1d(value)
    if reads_files and array.dtype.kind in "OSU":
        texts = [os.fsdecode(x) for x in array.flat[:_MOST_PATTERNS] if isinstance(x, str | bytes)]
        if folder := _folder_of(path for text in texts for path in _expanded(text)):
            return folder
    with sample_files.unheard():
        return _source_of(in_memory_rows.tables_in([array]), folders)


def build(input_fn: Any, call: Callable[[], Any]) -> tuple[Any, Found | None]:
    """What `call` builds from an `input_fn` in the default graph, and the sample that it reads."""
    opened: list[str] = []
    with sample_files.listening(opened.append):
        batches = call()
    sources, folders = Sources(), []
    with sample_files.unheard():
        found = _named_by_constants(sources)
        if sources.reads_files:
            found = found or _named_by_computing(sources, input_fn)
        else:
            folders = sorted({*sample_files.visited, *_mentioned_folders(input_fn)})
            found = found or _held(sources, input_fn, folders, opened)
    placeholders = [f"{node.name}:0" for node in sources.nodes if node.op == "Placeholder"]
    runtime_check.watch_feeds(placeholders, functools.partial(_fed, folders, sources.reads_files))
    return batches, found
