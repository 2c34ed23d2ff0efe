"""Reads a model folder's learning curves from its TensorBoard event files."""

import collections
import contextlib
import os
from collections.abc import Mapping

from estrata import storage

# Tags for the validation loss of the newest weights, and of the weights that a checkpoint serves.
VALIDATION_LOSS, KEPT_LOSS = "validation_loss", "validation_loss_kept"
Curve = dict[int, float]
_EVENTS = "events.out.tfevents."
_EXPORT_DEPTH = 3


def _event_files(folder: str) -> list[str]:
    names = [name for name in storage.list_folder(folder) if name.startswith(_EVENTS)]
    return list(filter(storage.is_plain_file, (os.path.join(folder, name) for name in names)))


def find_model_dir(path: str) -> str | None:
    """Returns the folder with event files that is `path`, or holds it as `export/NAME/VERSION`."""
    folder = storage.absolute(path).rstrip("/")
    for _ in range(_EXPORT_DEPTH + 1):
        with contextlib.suppress(OSError):  # A user may be allowed to read only the export.
            if _event_files(folder) and storage.exists(os.path.join(folder, "checkpoint")):
                return folder
        if (folder := os.path.dirname(folder)).endswith(":"):  # Above a bucket.
            break
    return None


def read_curves(model_dir: str) -> Mapping[str, Curve]:
    """Returns each tag's values by step. A tag that was never written has an empty curve."""
    import tensorflow as tf

    points: dict[tuple[int, str], float] = {}
    for path in _event_files(model_dir):
        with contextlib.suppress(tf.errors.DataLossError):  # A killed writer cuts a record.
            for event in tf.compat.v1.train.summary_iterator(path):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        points[event.step, value.tag] = value.simple_value
                    elif value.metadata.plugin_data.plugin_name == "scalars":  # TensorFlow 2's.
                        points[event.step, value.tag] = float(tf.make_ndarray(value.tensor))
    curves: dict[str, Curve] = collections.defaultdict(dict)
    for (step, tag), value in sorted(points.items()):
        curves[tag][step] = value
    return curves


def evaluation_losses(model_dir: str) -> dict[str, Curve]:
    """Returns the loss curve of each evaluation, by its folder: `eval` or `eval_NAME`."""
    names = [name for name in storage.list_folder(model_dir) if name.partition("_")[0] == "eval"]
    folders = {name: os.path.join(model_dir, name) for name in names}
    return {n: read_curves(path)["loss"] for n, path in folders.items() if storage.is_folder(path)}


def kept_step(curves: Mapping[str, Curve], last_step: int) -> int | None:
    """The step whose weights the last checkpoint serves, found by their validation loss."""
    if (served_loss := curves[KEPT_LOSS].get(last_step)) is None:
        return None
    losses = curves[VALIDATION_LOSS]
    return min(losses, key=lambda step: (abs(losses[step] - served_loss), -step))
