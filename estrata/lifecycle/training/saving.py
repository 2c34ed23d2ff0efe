"""Finds a warm start's checkpoint, and saves the chief's with each trainer's input position."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from estrata import storage
from estrata.errors import ModelError
from estrata.lifecycle.coordination import checkpoints, paths
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.training.graphs import Session


def _holds_checkpoint(source: str) -> bool:
    if storage.is_folder(source):
        return tf.train.latest_checkpoint(source) is not None
    # A checkpoint of TensorFlow's first format is one file.
    return storage.exists(f"{source}.index") or storage.exists(source)


def warm_start_settings(
    estimator: tf.estimator.Estimator, model_dir: str
) -> tf.estimator.WarmStartSettings | None:
    """Returns the checked warm-start settings, with a SavedModel's path changed to its weights."""
    # Estimator has no public way to read its warm-start settings back.
    settings = estimator._warm_start_settings
    if not settings or checkpoints.latest(model_dir):
        return settings
    named = os.fsdecode(settings.ckpt_to_initialize_from)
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
    return settings._replace(ckpt_to_initialize_from=source)


def saves_into(hook: Any, model_dir: str) -> bool:
    """Whether a hook of the user's writes the model's checkpoints."""
    if not isinstance(hook, tf.estimator.CheckpointSaverHook):
        return False
    folders = (os.fspath(hook._checkpoint_dir), model_dir)
    actual, wanted = (storage.absolute(paths.literal(folder)).rstrip("/") for folder in folders)
    return actual == wanted


class Checkpointer:
    """Saves on the `RunConfig`'s schedule, and calls the user's listeners.

    Unlike Estimator's hook, it does not save before the first step. That would overwrite the only
    good checkpoint in place, or offer an untrained one for evaluation.
    """

    def __init__(
        self,
        config: tf.estimator.RunConfig,
        listeners: Sequence[tf.estimator.CheckpointSaverListener],
        positions: Callable[[], list[int]],
        saved_step: int | None,
        on_multiples: bool,
    ) -> None:
        self._on_multiples = on_multiples
        self._config, self._listeners, self.positions = config, listeners, positions
        self._model_dir = config.model_dir
        self._ledger = Ledger(config.model_dir)
        self._saved_step = saved_step
        self._has_started = self._user_hook_saves = False
        self.scaffold: Any = None

    @contextlib.contextmanager
    def deferring_to(self, hook: tf.estimator.CheckpointSaverHook) -> Iterator[None]:
        """Leaves the saving to the user's own hook, as stock Estimator does."""
        self._user_hook_saves = True
        hook_listeners = hook._listeners
        self._listeners = [each for each in self._listeners if each not in hook_listeners]
        recorder = tf.estimator.CheckpointSaverListener()
        recorder.before_save, recorder.after_save = self.before_save, self.after_save
        hook._listeners = [*hook_listeners, recorder]
        try:
            yield
        finally:
            hook._listeners = hook_listeners

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def start(self, session: Session, step: int) -> None:
        self._last_step, self._last_time = step, time.monotonic()
        self._has_started = True
        if self._config.checkpoint_save_graph_def and not self._user_hook_saves:
            tf.io.write_graph(session.graph, self._model_dir, "graph.pbtxt")
            tf.compat.v1.summary.FileWriterCache.get(self._model_dir).add_graph(session.graph)

    def is_due(self, step: int) -> bool:
        steps, seconds = self._config.save_checkpoints_steps, self._config.save_checkpoints_secs
        if self._user_hook_saves:
            return False
        if steps and self._on_multiples:
            return bool(step // steps > self._last_step // steps)
        if steps:
            return bool(step >= self._last_step + steps)
        return bool(seconds and time.monotonic() - self._last_time >= seconds)

    def save(self, session: Session, step: int) -> bool:
        """Returns whether a listener asks to stop training."""
        if step == self._saved_step:
            return False
        self.before_save(session, step)
        savers = session.graph.get_collection(tf.compat.v1.GraphKeys.SAVERS)
        saver = self.scaffold.saver or savers[0]
        with storage.rate_limited_write(os.path.join(self._model_dir, "checkpoint")):
            path = saver.save(
                session,
                os.path.join(paths.literal(self._model_dir), "model.ckpt"),
                global_step=step,
                write_meta_graph=self._config.checkpoint_save_graph_def,
            )
        tf.get_logger().info("Saved %s", path)
        return self.after_save(session, step)

    def before_save(self, session: Session, step: int) -> None:
        if not self._has_started:  # The user's hook saves on start.
            return
        for listener in self._listeners:
            listener.before_save(session, step)
        # Record before saving: a position may lag its checkpoint (rows repeat) but never lead it.
        self._ledger.record_positions(step, self.positions())

    def after_save(self, session: Session, step: int) -> bool:
        self._saved_step = step
        if not self._has_started:
            return False
        # Any checkpoint that is still there may be the one to resume from.
        saved_steps = checkpoints.saved_steps(self._model_dir)
        self._ledger.drop_positions_before(self._last_step, saved_steps)
        self._last_step, self._last_time = step, time.monotonic()
        stops = [listener.after_save(session, step) for listener in self._listeners]
        return any(stops)

    def end(self, session: Session, step: int) -> None:
        if not self._user_hook_saves:
            self.save(session, step)
        for listener in self._listeners:
            listener.end(session, step)
        tf.compat.v1.summary.FileWriterCache.get(self._model_dir).flush()
