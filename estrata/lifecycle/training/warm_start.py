"""An Estimator's warm-start settings, in a form that TensorFlow can load."""

import os

import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.lifecycle.coordination import checkpoints, paths


def _holds_checkpoint(source: str) -> bool:
    if storage.is_folder(source):
        return tf.train.latest_checkpoint(source) is not None
    # A checkpoint of TensorFlow's first format is one file.
    return storage.exists(f"{source}.index") or storage.exists(source)


def settings(
    estimator: tf.estimator.Estimator, model_dir: str
) -> tf.estimator.WarmStartSettings | None:
    """The Estimator's settings, checked, and with a SavedModel replaced by its variables."""
    # Estimator has no public way to read its warm-start settings back.
    given = estimator._warm_start_settings
    if not given or checkpoints.latest(model_dir):
        return given
    named = os.fsdecode(given.ckpt_to_initialize_from)
    source = paths.literal(named)
    if storage.exists(os.path.join(source, "variables", "variables.index")):
        source = os.path.join(source, "variables", "variables")
    elif not _holds_checkpoint(source):
        versions = [name for name in storage.list_folder(named) if name.isdecimal()]
        example = os.path.join(named, max(versions, key=int)) if versions else "export/final/123"
        raise ModelError(
            f"There is no checkpoint to warm-start from at {named}. Name a model_dir, a checkpoint "
            f"such as model_dir/model.ckpt-100, or one export, such as {example}."
        )
    return given._replace(ckpt_to_initialize_from=source)
