"""The curves that training leaves in its event files."""

import collections
import contextlib
import os
from collections.abc import Mapping

from estrata import storage

# On the validation rows: the loss of the newest weights, and of those that a checkpoint serves.
VALIDATION_LOSS, KEPT_LOSS = "validation_loss", "validation_loss_kept"
Curve = dict[int, float]


def read_curves(job_dir: str) -> Mapping[str, Curve]:
    """Each tag's values by step; empty for a tag that was never written."""
    import tensorflow as tf

    points: dict[tuple[int, str], float] = {}
    for name in storage.list_folder(job_dir):
        path = os.path.join(job_dir, name)
        if name.startswith("events.out.tfevents.") and storage.is_plain_file(path):
            with contextlib.suppress(tf.errors.DataLossError):  # A killed chief's last record.
                for event in tf.compat.v1.train.summary_iterator(path):
                    points.update(
                        ((event.step, v.tag), v.simple_value) for v in event.summary.value
                    )
    curves: dict[str, Curve] = collections.defaultdict(dict)
    for (step, tag), value in sorted(points.items()):
        curves[tag][step] = value
    return curves


def kept_step(curves: Mapping[str, Curve], last_step: int) -> int | None:
    """The step whose weights the last checkpoint serves, which is the one with their loss."""
    if (kept := curves[KEPT_LOSS].get(last_step)) is None:
        return None
    losses = curves[VALIDATION_LOSS]
    return min(losses, key=lambda step: (abs(losses[step] - kept), -step))
