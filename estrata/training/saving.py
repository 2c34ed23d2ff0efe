"""The chief's checkpoints, each with a note of how far every trainer had read."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from estrata.coordination import checkpoints, paths
from estrata.coordination.ledger import Ledger
from estrata.training.graphs import Session


class Checkpointer:
    """Saves on the `RunConfig`'s schedule, in every mode, and calls the user's listeners.

    Unlike the stock hook it does not save on start: that would rewrite in place the only good
    checkpoint, or offer an untrained one for evaluation.
    """

    def __init__(
        self,
        config: tf.estimator.RunConfig,
        listeners: Sequence[tf.estimator.CheckpointSaverListener],
        positions: Callable[[], list[int]],
        saved_step: int | None,
    ) -> None:
        self._config, self._listeners, self.positions = config, listeners, positions
        self._model_dir = config.model_dir
        self._ledger = Ledger(config.model_dir)
        self._saved_step = saved_step
        self.scaffold: Any = None

    def begin(self) -> None:
        for listener in self._listeners:
            listener.begin()

    def start(self, session: Session, step: int) -> None:
        self._last_step, self._last_time = step, time.monotonic()
        if self._config.checkpoint_save_graph_def:
            tf.io.write_graph(session.graph, self._model_dir, "graph.pbtxt")
            tf.compat.v1.summary.FileWriterCache.get(self._model_dir).add_graph(session.graph)

    def is_due(self, step: int) -> bool:
        steps, seconds = self._config.save_checkpoints_steps, self._config.save_checkpoints_secs
        if steps:
            return bool(step // steps > self._last_step // steps)
        return bool(seconds and time.monotonic() - self._last_time >= seconds)

    def save(self, session: Session, step: int) -> bool:
        """Returns whether a listener asks to stop training."""
        if step == self._saved_step:
            return False
        for listener in self._listeners:
            listener.before_save(session, step)
        # Read first: a position may lag the checkpoint, repeating rows, but must never lead it.
        self._ledger.record_positions(step, self.positions())
        saver = (
            self.scaffold.saver or session.graph.get_collection(tf.compat.v1.GraphKeys.SAVERS)[0]
        )
        path = saver.save(
            session,
            os.path.join(paths.literal(self._model_dir), "model.ckpt"),
            global_step=step,
            write_meta_graph=self._config.checkpoint_save_graph_def,
        )
        self._saved_step = step
        # Any checkpoint that is still there may be the one to resume from.
        kept = checkpoints.saved_steps(self._model_dir)
        self._ledger.drop_positions_before(self._last_step, kept)
        self._last_step, self._last_time = step, time.monotonic()
        tf.get_logger().info("Saved %s", path)
        stops = [listener.after_save(session, step) for listener in self._listeners]
        return any(stops)

    def end(self, session: Session, step: int) -> None:
        self.save(session, step)
        for listener in self._listeners:
            listener.end(session, step)
        tf.compat.v1.summary.FileWriterCache.get(self._model_dir).flush()
