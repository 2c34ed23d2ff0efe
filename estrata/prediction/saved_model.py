"""Loads any SavedModel and calls its signatures, as TF Serving does: through a session."""

import concurrent.futures
import functools
import json
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.core.protobuf import config_pb2

# These are what tf.compat.v1 and tf.io.gfile offer, without the rest. See `lean`.
from tensorflow.python.client.session import Session
from tensorflow.python.framework.errors_impl import OpError
from tensorflow.python.framework.ops import Graph
from tensorflow.python.lib.io import file_io
from tensorflow.python.saved_model.loader_impl import SavedModelLoader, get_asset_tensors

from estrata.columns.arrow import Rows, as_declared, columns_for, numpy_type
from estrata.columns.shortcuts import Shortcuts
from estrata.errors import ServingError
from estrata.prediction import lean

DEFAULT_SIGNATURE = "serving_default"
RECORD = "assets.extra/estrata.json"
_BATCH_ROWS, _BATCH_CELLS, _FEWEST_ROWS = 4096, 1 << 20, 64
_MOST_THREADS = 8
# A signature's inputs, each with its tensor and type, and its outputs' tensors.
_Tensors = tuple[dict[str, tuple[str, np.dtype[Any]]], dict[str, str]]


def is_saved_model(path: str) -> bool:
    return any(
        file_io.file_exists_v2(os.path.join(path, f"saved_model.{kind}"))
        for kind in ("pb", "pbtxt")
    )


def versions_under(base_path: str) -> dict[int, str]:
    """The children whose names are integers, which is all that makes a version."""
    if not file_io.is_directory_v2(base_path):
        return {}
    names = [name.rstrip("/") for name in file_io.list_directory_v2(base_path)]
    found = {int(n): os.path.join(base_path, n) for n in names if re.fullmatch("[0-9]+", n)}
    return dict(sorted(found.items()))


def files_in(folder: str) -> list[str]:
    """The sorted path of every file below a folder."""
    paths = []
    for parent, _, names in file_io.walk_v2(folder):
        paths += [os.path.join(parent, name) for name in names]
    return sorted(paths)


def read_record(path: str) -> dict[str, Any] | None:
    """The schema, metrics and data that an estrata export records about itself."""
    if not file_io.file_exists_v2(os.path.join(path, RECORD)):
        return None
    with file_io.FileIO(os.path.join(path, RECORD), "rb") as file:
        record: dict[str, Any] = json.loads(file.read())
    return record


def reads_as_pattern(path: str) -> bool:
    """TensorFlow takes the path of a model's variables for a pattern, and cannot escape one."""
    if not re.search(r"[\[*?\\]", path):
        return False
    if "://" in path and not path.startswith("file://"):
        raise ServingError(
            f"TensorFlow cannot load a model from {path}, because it reads [, *, ? and \\ as a "
            "pattern. Choose a name without them."
        )
    return True


def cause_of(error: Exception) -> str:
    """An error's own words, without the stack of the op that TensorFlow puts around them."""
    text = re.split(r"^Node: .*\n", str(getattr(error, "message", error)), flags=re.MULTILINE)[-1]
    return " ".join(text.partition("\n\t [[")[0].strip().splitlines()[:3])


@functools.cache
def _threads() -> concurrent.futures.Executor:
    """Shared by every model and caller, since more threads than cores only crowd the caches."""
    return concurrent.futures.ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))


class SavedModel:
    def __init__(self, path: str, tags: Sequence[str] = ("serve",), config: Any = None) -> None:
        if not is_saved_model(path):
            raise ServingError(f"{path} is not a SavedModel: it has no saved_model.pb.")
        self.path = path
        self._calls: dict[tuple[tuple[str, ...], ...], Callable[..., Any]] = {}
        self._compiling, self._tensors = threading.Lock(), dict[str, _Tensors]()
        self._links: tempfile.TemporaryDirectory[str] | None = None
        source = path
        if reads_as_pattern(path):  # The link stays, since a model may read its assets later.
            self._links = tempfile.TemporaryDirectory(prefix="estrata-")
            source = os.path.join(self._links.name, "model")
            os.symlink(os.path.abspath(path.removeprefix("file://")), source)
        self.is_ours = file_io.file_exists_v2(os.path.join(path, RECORD))
        if not self.is_ours:
            lean.complete()
        elif config is None:
            # Its ops are too brief to share out, so each call stays on one thread. The first
            # session sizes the pool for ops in the whole process, which may not be ours to size.
            config = config_pb2.ConfigProto(
                inter_op_parallelism_threads=-1,
                intra_op_parallelism_threads=1 if lean.has_begun() else 0,
            )
        self._session = Session(graph=Graph(), config=config)
        self._assets: list[str] = []
        try:
            loader = SavedModelLoader(source)
            meta_graph = loader.get_meta_graph_def_from_tags(list(tags))
            self._assets = list(map(os.fsdecode, get_asset_tensors(source, meta_graph).values()))
            loader.load(self._session, list(tags))
        except (OpError, OSError, RuntimeError, ValueError, KeyError) as error:
            cause = self.missing_asset_in(error) or cause_of(error)
            self.close()
            raise ServingError(f"{path} does not load: {cause}") from None
        self._shortcuts = Shortcuts(meta_graph)
        self.all_signatures = dict(meta_graph.signature_def)
        self.signatures = {n: s for n, s in self.all_signatures.items() if not n.startswith("__")}

    def missing_asset_in(self, error: Exception) -> str:
        """What to tell the user, if an error comes of a file that the model's folder lacks."""
        for path in self._assets:
            name = os.path.basename(path)
            if name in str(error) and not file_io.file_exists_v2(path):
                return (
                    f"its file assets/{name} is missing. Copy the model's whole folder, or export "
                    "it again."
                )
        return ""

    def graph_def(self, add_shapes: bool = False) -> Any:
        return self._session.graph.as_graph_def(add_shapes=add_shapes)

    def _run_tensors(
        self, feeds: Mapping[str, np.ndarray], fetches: Sequence[str]
    ) -> list[np.ndarray]:
        key = (tuple(feeds), tuple(fetches))
        if key not in self._calls:
            with self._compiling:  # Takes a while, which other threads need not repeat.
                if key not in self._calls:
                    # The public calls insist on a placeholder's exact shape, which TF Serving does
                    # not: it takes [2.0, 3.0] for an input declared as [?, 1].
                    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
                    self._calls[key] = self._session._make_callable_from_options(options)
        values = self._calls[key](*feeds.values())
        return [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]

    def _tensors_of(self, signature: str) -> _Tensors:
        if signature not in self._tensors:
            definition = self.signatures[signature]
            self._tensors[signature] = (
                {name: (info.name, numpy_type(info)) for name, info in definition.inputs.items()},
                {name: info.name for name, info in sorted(definition.outputs.items())},
            )
        return self._tensors[signature]

    def run(
        self, signature: str, inputs: Mapping[str, Any], outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Calls a signature with one value for each of its inputs."""
        fed, fetched = self._tensors_of(signature)
        feeds = {tensor: np.asarray(inputs[n], dtype, "C") for n, (tensor, dtype) in fed.items()}
        names = outputs or fetched
        values = self._run_tensors(feeds, [fetched[name] for name in names])
        return dict(zip(names, values, strict=True))

    def _feeds(self, rows: Rows, signature: str) -> dict[str, np.ndarray]:
        inputs = self.signatures[signature].inputs
        typed, others = {}, {}
        for name, column in columns_for(inputs, rows).items():
            tensor = inputs[name].name
            if self._shortcuts.takes(tensor, column.type):
                typed[tensor] = column
            else:
                others[tensor] = as_declared(name, column, inputs[name])
        return others | self._shortcuts.feeds(typed, self._run_tensors)

    def run_rows(self, rows: Rows, signature: str = DEFAULT_SIGNATURE) -> dict[str, np.ndarray]:
        """Calls a signature on the columns named as its inputs, a few thousand rows at a time."""
        feeds, (_, fetched) = self._feeds(rows, signature), self._tensors_of(signature)
        size = _BATCH_ROWS
        if self.is_ours:
            cells = sum(math.prod(values.shape[1:]) for values in feeds.values())
            size = min(max(_BATCH_CELLS // cells, _FEWEST_ROWS), size)

        def run(start: int) -> list[np.ndarray]:
            own = {name: values[start : start + size] for name, values in feeds.items()}
            return self._run_tensors(own, list(fetched.values()))

        starts = range(0, max(rows.num_rows, 1), size)
        each = _threads().map if self.is_ours and len(starts) > 1 else map
        pieces = each(run, starts)
        return dict(zip(fetched, map(np.concatenate, zip(*pieces, strict=True)), strict=True))

    def close(self) -> None:
        self._calls.clear()
        self._session.close()
        if self._links:
            self._links.cleanup()
