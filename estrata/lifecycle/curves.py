"""Reads a model folder's learning curves from its TensorBoard event files."""

import collections
import contextlib
import os
from collections.abc import Mapping

from estrata import storage

# Tags for the validation loss of the newest weights, and of the weights that a checkpoint serves.
VALIDATION_LOSS, KEPT_LOSS = "validation_loss", "validation_loss_kept"
Curve = dict[int, float]


def read_curves(model_dir: str) -> Mapping[str, Curve]:
    """Returns each tag's values by step. A tag that was never written has an empty curve."""
    import tensorflow as tf

    points: dict[tuple[int, str], float] = {}
    for name in storage.list_folder(model_dir):
        path = os.path.join(model_dir, name)
        if name.startswith("events.out.tfevents.") and storage.is_plain_file(path):
            with contextlib.suppress(tf.errors.DataLossError):  # A killed writer cuts a record.
                for event in tf.compat.v1.train.summary_iterator(path):
                    points.update(
                        ((event.step, v.tag), v.simple_value) for v in event.summary.value
                    )
    curves: dict[str, Curve] = collections.defaultdict(dict)
    for (step, tag), value in sorted(points.items()):
        curves[tag][step] = value
    return curves


def kept_step(curves: Mapping[str, Curve], last_step: int) -> int | None:
    """The step whose weights the last checkpoint serves, found by their validation loss."""
    if (served_loss := curves[KEPT_LOSS].get(last_step)) is None:
        return None
    losses = curves[VALIDATION_LOSS]
    return min(losses, key=lambda step: (abs(losses[step] - served_loss), -step))
