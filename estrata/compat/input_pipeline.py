"""Replaces `tf.data.experimental.CheckpointInputPipelineHook`, which TensorFlow has deleted.

This module is imported while TensorFlow is still loading, so its methods import TensorFlow lazily.
"""

import os
from typing import Any

from tensorflow.python.training.session_run_hook import SessionRunHook


class CheckpointInputPipelineHook(SessionRunHook):
    """Saves the position of every iterator on the Estimator's schedule, and restores it.

    The files are those that TensorFlow 2.15 wrote, `input.ckpt-STEP` and `checkpoint_input`.

    Args:
        estimator: The Estimator whose `model_dir` and checkpoint schedule to use.
        external_state_policy: What to do about an input with state that cannot be saved, such as
            a random op: "fail", the default, "warn" or "ignore".
    """

    def __init__(self, estimator: Any, external_state_policy: str | None = None) -> None:
        import tensorflow as tf

        policy = external_state_policy or "fail"
        if policy not in ("fail", "warn", "ignore"):
            raise ValueError(
                f"external_state_policy must be 'fail', 'warn' or 'ignore', not {policy!r}."
            )
        self._policy = tf.data.experimental.ExternalStatePolicy[policy.upper()]
        config = estimator.config
        role = f"_{config.task_type}_{config.task_id}" if config.num_worker_replicas > 1 else ""
        self._model_dir = estimator.model_dir
        self._prefix = os.path.join(self._model_dir, f"input{role}.ckpt")
        self._state_file = f"checkpoint_input{role}"
        self._timer = tf.compat.v1.train.SecondOrStepTimer(
            config.save_checkpoints_secs, config.save_checkpoints_steps
        )

    def begin(self) -> None:
        import tensorflow as tf
        from tensorflow.python.data.ops import iterator_ops

        saveables = [
            iterator_ops._IteratorSaveable(iterator, iterator.name, self._policy)
            for iterator in tf.compat.v1.get_collection(iterator_ops.GLOBAL_ITERATORS)
        ]
        self._saver = tf.compat.v1.train.Saver(saveables, sharded=True)
        self._step = tf.compat.v1.train.get_global_step()
        self._fetch_step = tf.compat.v1.train.SessionRunArgs(self._step)

    def after_create_session(self, session: Any, coord: Any) -> None:
        # Too early to restore: the hook that initialises the iterators may come after this one.
        self._is_positioned = False

    def before_run(self, run_context: Any) -> Any:
        import tensorflow as tf

        if not self._is_positioned:
            if path := tf.train.latest_checkpoint(self._model_dir, self._state_file):
                self._saver.restore(run_context.session, path)
            else:
                self._save(run_context.session, run_context.session.run(self._step))
            self._is_positioned = True
        return self._fetch_step

    def after_run(self, run_context: Any, run_values: Any) -> None:
        # The fetched step may be from before this run's update.
        if self._timer.should_trigger_for_step(run_values.results + 1):
            step = run_context.session.run(self._step)
            if self._timer.should_trigger_for_step(step):
                self._save(run_context.session, step)

    def end(self, session: Any) -> None:
        step = session.run(self._step)
        if self._is_positioned and step != self._timer.last_triggered_step():
            self._save(session, step)

    def _save(self, session: Any, step: int) -> None:
        self._timer.update_last_triggered_step(step)
        self._saver.save(session, self._prefix, step, latest_filename=self._state_file)
