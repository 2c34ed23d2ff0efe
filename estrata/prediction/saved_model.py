"""Loads any SavedModel and calls its signatures, as TF Serving does: through a session."""

import json
import math
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from estrata import storage
from estrata.columns.arrow import as_declared, columns_for, numpy_type
from estrata.columns.shortcuts import Shortcuts
from estrata.errors import JobError, ServingError
from estrata.prediction import threads
from estrata.process.lazy import tf
from estrata.types import Rows

DEFAULT_SIGNATURE = "serving_default"
RECORD = "assets.extra/estrata.json"
_BATCH_ROWS, _BATCH_CELLS, _MIN_ROWS = 4096, 1 << 20, 64
# A signature's inputs, each with its tensor and type, and its outputs' tensors.
_Tensors = tuple[dict[str, tuple[str, np.dtype[Any]]], dict[str, str]]


def versions_under(base_path: str) -> dict[int, str]:
    """Returns the numbered children of a base path, in order. Some may still be incomplete."""
    names = [name for name in storage.list_folder(base_path) if re.fullmatch("[0-9]+", name)]
    return {int(name): os.path.join(base_path, name) for name in sorted(names, key=int)}


def complete_versions(base_path: str) -> dict[int, str]:
    """Returns the versions whose SavedModel is completely written."""
    versions = versions_under(base_path)
    return {number: path for number, path in versions.items() if storage.holds_model(path)}


def find_saved_model(path: str) -> str:
    """Returns a SavedModel, the newest in a folder of versions, or the export in a `model_dir`."""
    if storage.holds_model(path):
        return path
    if versions := complete_versions(path):
        return versions[max(versions)]
    exports = os.path.join(path, "export")
    exporters = storage.list_folder(exports) if storage.is_folder(exports) else []
    if len(exporters) > 1:
        raise JobError(f"Name one of the folders in {exports}: {', '.join(exporters)}.")
    if exporters:
        return find_saved_model(os.path.join(exports, exporters[0]))
    raise JobError(f"{path} is not a SavedModel, a folder of versions or a finished job folder.")


def read_record(path: str) -> dict[str, Any] | None:
    """Reads the schema, metrics and data that `estrata run` records. None for other models."""
    record = os.path.join(path, RECORD)
    return json.loads(storage.read_bytes(record)) if storage.exists(record) else None


def reads_as_pattern(path: str) -> bool:
    """Whether TensorFlow would read the path as a glob. Raises for a URI: it cannot be linked."""
    if not re.search(r"[\[*?\\]", path):
        return False
    if "://" in path and not path.startswith("file://"):
        raise ServingError(
            f"TensorFlow cannot load a model from {path}, because it reads [, *, ? and \\ as a "
            "pattern. Choose a name without them."
        )
    return True


def cause_of(error: Exception) -> str:
    """Returns an error's message, without the op's stack trace that TensorFlow adds."""
    text = re.split(r"^Node: .*\n", str(getattr(error, "message", error)), flags=re.MULTILINE)[-1]
    return " ".join(text.partition("\n\t [[")[0].strip().splitlines()[:3])


class SavedModel:
    """A loaded model. `config` is the session's `ConfigProto`."""

    def __init__(self, path: str, tags: Sequence[str] = ("serve",), config: Any = None) -> None:
        if not storage.holds_model(path):
            raise ServingError(f"{path} is not a SavedModel: it has no saved_model.pb.")
        self.path = path
        self._calls: dict[tuple[tuple[str, ...], ...], Callable[..., Any]] = {}
        self._compiling = threading.Lock()
        self._tensors: dict[str, _Tensors] = {}
        self._links: tempfile.TemporaryDirectory[str] | None = None
        source = path
        if reads_as_pattern(path):  # The link stays, since a model may read its assets later.
            self._links = tempfile.TemporaryDirectory(prefix="estrata-")
            source = os.path.join(self._links.name, "model")
            os.symlink(os.path.abspath(path.removeprefix("file://")), source)
        self._assets = os.path.join(source, "assets", "")
        self.is_job_export = storage.exists(os.path.join(path, RECORD))
        if self.is_job_export and config is None:
            config = threads.session_config()
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            meta_graph = tf.compat.v1.saved_model.load(self._session, list(tags), source)
        except (tf.errors.OpError, OSError, RuntimeError, ValueError, KeyError) as error:
            cause = self.missing_asset_in(error) or cause_of(error)
            self.close()
            raise ServingError(f"{path} does not load: {cause}") from None
        self._shortcuts = Shortcuts(meta_graph)
        self.all_signatures = dict(meta_graph.signature_def)
        self.signatures = {n: s for n, s in self.all_signatures.items() if not n.startswith("__")}

    def missing_asset_in(self, error: Exception) -> str:
        """Explains an error that a missing asset caused. Returns "" for any other error."""
        for name in re.findall(re.escape(self._assets) + r"([^;\n]+(?=;)|\S+)", str(error)):
            if not storage.exists(self._assets + name):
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
            with self._compiling:  # Compiling is slow, so only one thread does it.
                if key not in self._calls:
                    # The public calls insist on a placeholder's exact shape, which TF Serving does
                    # not: it takes [2.0, 3.0] for an input declared as [?, 1].
                    from tensorflow.core.protobuf.config_pb2 import CallableOptions

                    options = CallableOptions(feed=feeds, fetch=fetches)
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
        if self.is_job_export:
            cells = sum(math.prod(values.shape[1:]) for values in feeds.values())
            size = min(max(_BATCH_CELLS // cells, _MIN_ROWS), size)

        def run(start: int) -> list[np.ndarray]:
            batch = {name: values[start : start + size] for name, values in feeds.items()}
            return self._run_tensors(batch, list(fetched.values()))

        starts = range(0, max(rows.num_rows, 1), size)
        map_batches = threads.shared_pool().map if self.is_job_export and len(starts) > 1 else map
        pieces = map_batches(run, starts)
        return dict(zip(fetched, map(np.concatenate, zip(*pieces, strict=True)), strict=True))

    def close(self) -> None:
        self._calls.clear()
        self._session.close()
        if self._links:
            self._links.cleanup()
