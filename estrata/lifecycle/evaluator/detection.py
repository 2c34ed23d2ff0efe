"""Finds out whether an input reads a sample, which it can do in three ways.

Its graph names the files; its Python code opens them; or the program loaded the rows earlier, and
the input holds them. What shows only once the input runs is left to `runtime_check`.
"""

import contextlib
import functools
import glob
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.lifecycle.evaluator import in_memory_rows, runtime_check
from estrata.lifecycle.evaluator.sample import Sample
from estrata.lifecycle.training import closures, graphs
from estrata.lifecycle.training.input_graph import InputGraph, functions_called_by
from estrata.sampling import sample_files
from estrata.sampling.stored import NoSampleError

_MAX_PATTERNS = 100
_MAX_PATH_LENGTH = 1024
# The start of a sample file's name, where the graph computes the rest.
_NAME_PREFIX = re.compile(r"(^|/)stratum-(\d\d-)?0?($|\{\})")
_READER = re.compile(r"(TFRecord|TextLine|CSV|FixedLengthRecord)Dataset|ReaderRead|IO>")
_PYTHON = re.compile(r".*PyFunc")
# These pass a constant's strings on unchanged.
_COPYING = {"Const", "Identity", "Reshape", "Pack", "ConcatV2", "RandomShuffle", "MatchingFiles"}
_MAX_NAMES = 1000


class SampleUse(NamedTuple):
    """The sample that an input reads. `constants` name the nodes that list exactly its files."""

    folder: str
    constants: Sequence[str] = ()


def _sample_in(folder: str) -> Sample | None:
    with contextlib.suppress(NoSampleError, OSError):
        return Sample(folder or ".")
    return None


def _is_path(text: str) -> bool:
    return len(text) <= _MAX_PATH_LENGTH and storage.is_safe_to_probe(text)


def _glob(text: str) -> list[str]:
    if glob.has_magic(text) and "**" not in os.path.basename(text) and _is_path(text):
        with contextlib.suppress(OSError, ValueError):
            return [text] if storage.exists(text) else storage.glob(text)
    return [text]


def _sample_folder(paths: Iterable[str]) -> str | None:
    path = next(filter(sample_files.has_record_name, paths), None)
    return os.path.dirname(storage.absolute(path)) if path else None


def _reads_files(graph: InputGraph) -> bool:
    return any(map(_READER.match, graph.op_types))


def _named_by_constants(graph: InputGraph) -> SampleUse | None:
    lookup = functools.cache(_sample_in)
    splits_text = any(each.startswith("StringSplit") for each in graph.op_types)
    matches_files = any(each.startswith("MatchingFiles") for each in graph.op_types)

    def listed_in(path: str) -> str | None:
        """The sample whose manifest lists a file."""
        sample = lookup(re.sub(r"(^|/)probe$", "", os.path.dirname(path)))
        paths = [part.path for part in (*sample.parts, *sample.probe)] if sample else []
        return sample.folder if sample and storage.absolute(path) in paths else None

    def naming_nodes(nodes: list[Any]) -> Iterator[tuple[str, str, set[str]]]:
        for node in nodes:
            texts = node.attr["value"].tensor.string_val if node.op == "Const" else []
            if not texts or (len(texts) > _MAX_PATTERNS and b"stratum-" not in b"".join(texts)):
                continue
            files = [os.fsdecode(text) for text in texts]
            if len(files) == 1 and splits_text and "stratum-" in files[0]:
                files = files[0].split("," if "," in files[0] else None)
            if matches_files and len(files) <= _MAX_PATTERNS:
                files = [path for text in files for path in _glob(text)]
            folder = _sample_folder(files)
            if not folder and files and _is_path(files[0]) and _reads_files(graph):
                folder = listed_in(files[0])
            if folder:
                yield node.name, folder, set(map(storage.absolute, files))

    named = list(naming_nodes(graph.nodes))
    if not named:
        uses = (SampleUse(folder) for _, folder, _ in naming_nodes(graph.function_nodes))
        return next(uses, None)
    folder = named[0][1]
    sample = lookup(folder)
    if sample and all(files == set(sample.filenames) for _, _, files in named):
        return SampleUse(folder, [name for name, _, _ in named])
    return SampleUse(folder)


def _called_nodes(graph: InputGraph, node: Any) -> list[Any]:
    functions = [graph.functions[n] for n in functions_called_by(node) if n in graph.functions]
    return [inner for function in functions for inner in function.node_def]


def _runs(graph: InputGraph, node: Any, op_type: re.Pattern[str]) -> bool:
    """Whether a node is of the type, or calls a function that has such a node."""
    inside = _called_nodes(graph, node)
    return bool(op_type.match(node.op)) or any(_runs(graph, each, op_type) for each in inside)


def _computes_strings(graph: InputGraph, op: tf.Operation) -> bool:
    if any(tensor.dtype == tf.string for tensor in op.outputs):
        return op.type not in _COPYING
    is_dataset = "Dataset" in op.type
    return is_dataset and bool(_READER.match(op.type) or _called_nodes(graph, op.node_def))


def _name_inputs(graph: InputGraph) -> Iterator[tf.Tensor]:
    """The tensors and datasets that give readers their file names."""
    for op in graph.graph.get_operations():
        if op.type == "MatchingFiles":
            yield op.outputs[0]
        elif op.type.startswith("QueueEnqueueMany"):
            yield op.inputs[1]
        elif "Dataset" in op.type and op.inputs and _runs(graph, op.node_def, _READER):
            yield op.inputs[0]


def _evaluate(graph: InputGraph, tensor_names: list[str]) -> list[str]:
    """Runs tensors in a copy of the graph, since one more op would change the model's seeds."""
    values = []
    on_cpu = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=on_cpu) as session:
        for tensor in tf.import_graph_def(graph.definition, return_elements=tensor_names):
            with contextlib.suppress(tf.errors.OpError):  # The input ended, or needs a hook.
                for value in _values(session, tensor):
                    values.append(np.ravel(np.array(value, object)))
    return [os.fsdecode(x) for each in values for x in each if isinstance(x, bytes)]


def _values(session: graphs.Session, tensor: tf.Tensor) -> Iterator[Any]:
    """A tensor's value, or the first elements of a dataset that has strings."""
    if tensor.dtype != tf.variant:
        yield session.run(tensor)
        return
    attributes = tensor.op.node_def.attr
    types = attributes["Toutput_types" if "Toutput_types" in attributes else "output_types"]
    dtypes = [tf.as_dtype(each) for each in types.list.type] or [tf.string]  # A reader lists none.
    if tf.string in dtypes and tf.variant not in dtypes:
        specs = tuple(tf.TensorSpec(None, dtype) for dtype in dtypes)
        names = tf.data.experimental.from_variant(tensor, specs)
        iterator = tf.compat.v1.data.make_initializable_iterator(names)
        element = iterator.get_next()
        session.run(iterator.initializer)
        for _ in range(_MAX_NAMES):
            yield from session.run(element)


def _texts(values: Iterable[Any]) -> Iterator[str]:
    return (os.fsdecode(x) for x in values if isinstance(x, str | os.PathLike))


def _named_by_computing(graph: InputGraph, input_fn: Any) -> SampleUse | None:
    """The sample whose file names the graph computes, or gets from Python code."""
    computed, from_python = [], False
    for tensor in _name_inputs(graph):
        ops = graphs.upstream([tensor.op], through_control=False)
        if any(_computes_strings(graph, op) for op in ops):
            if any(_runs(graph, op.node_def, _PYTHON) for op in ops):
                from_python = True  # Running a generator could use it up.
            else:
                computed.append(tensor.name)
    names = _evaluate(graph, computed) if computed else []
    if from_python:
        names += _texts(closures.reachable(graph.python_objects(input_fn)))
    if folder := _sample_folder(names):
        return SampleUse(folder)
    for node in graph.function_nodes + graph.nodes:
        pieces = [node.attr["template"].s] if node.op == "StringFormat" else []
        pieces += node.attr["value"].tensor.string_val[:1] if node.op == "Const" else []
        for piece in filter(_NAME_PREFIX.search, map(os.fsdecode, pieces)):
            return SampleUse(storage.absolute(os.path.dirname(piece)))
    return None


def _mentioned_folders(input_fn: Any) -> Iterator[str]:
    """Yields each sample folder that the program names, since native code opens files unseen."""
    values = [*closures.reachable([input_fn]), *(word.rpartition("=")[2] for word in sys.argv)]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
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
    if not (sample := _sample_in(folder)):
        names = filter(sample_files.has_record_name, storage.list_folder(folder))
        return in_memory_rows.match_files(tables, [os.path.join(folder, name) for name in names])
    if all(len(table) > sample.size for table in tables):
        return False
    # The rows of fully sampled strata, such as every fraud, may have come from the full data.
    fully_sampled = [part.path for each in sample.strata if each.weight == 1 for part in each.files]
    is_from_sample = in_memory_rows.match_files(tables, sample.filenames)
    return is_from_sample and not in_memory_rows.match_files(tables, fully_sampled)


def _sample_holding(tables: list[Any], folders: list[str]) -> str | None:
    for folder in folders if tables else ():
        with contextlib.suppress(OSError):
            if _holds_rows_of(folder, tables):
                return folder
    return None


def _held_in_memory(
    graph: InputGraph, input_fn: Any, folders: list[str], opened: list[str]
) -> SampleUse | None:
    """The sample whose rows an input holds. `opened` are the sample files that it opened."""
    nodes = (*graph.nodes, *graph.function_nodes)
    constants = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    arrays = [tf.make_ndarray(each) for each in constants if each.tensor_shape.dim]
    tables = in_memory_rows.tables_in([*arrays, *graph.python_objects(input_fn)])
    if folder := _sample_folder(opened):
        sample = _sample_in(folder)
        # With more rows than the sample has, the input may have opened a file only for its header.
        if not sample or max(map(len, tables), default=0) <= sample.size:
            return SampleUse(folder)
    folder = _sample_holding(tables, folders)
    return SampleUse(folder) if folder else None


def _sample_fed(folders: list[str], reads_files: bool, value: Any) -> str | None:
    """The sample whose files or rows are fed to a placeholder."""
    array = np.atleast_1d(value)
    if reads_files and array.dtype.kind in "OSU":
        texts = [os.fsdecode(x) for x in array.flat[:_MAX_PATTERNS] if isinstance(x, str | bytes)]
        if folder := _sample_folder(path for text in texts for path in _glob(text)):
            return folder
    with sample_files.unwatched():
        return _sample_holding(in_memory_rows.tables_in([array]), folders)


def build(input_fn: Any, call: Callable[[], Any]) -> tuple[Any, SampleUse | None]:
    """Builds an input by `call`, and returns its batches and the sample that it reads, if any."""
    opened: list[str] = []
    with sample_files.listening(opened.append):
        batches = call()
    graph, folders = InputGraph(), []
    reads_files = _reads_files(graph)
    with sample_files.unwatched():
        use = _named_by_constants(graph)
        if reads_files:
            use = use or _named_by_computing(graph, input_fn)
        else:
            folders = sorted({*sample_files.visited, *_mentioned_folders(input_fn)})
            if folders and not use:
                use = _held_in_memory(graph, input_fn, folders, opened)
    find_folder = functools.partial(_sample_fed, folders, reads_files)
    runtime_check.watch_feeds(graph.placeholders, find_folder)
    return batches, use
