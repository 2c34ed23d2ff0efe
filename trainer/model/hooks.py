"""Training hooks: progress, summaries, divergence, early stopping, and the choice of weights."""

import collections
import time
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.errors import EstrataError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.lifecycle.coordination.presence import Timing
from estrata.optimization.idle_hooks import Gate
from trainer.model.plan import TrainingPlan

# Collections of ops. If an op returns a serialized summary, it is written.
CHOOSE_WEIGHTS, REMEMBER_BEST = "choose_weights", "remember_best"

# Losses start near 1. An outlier can raise one step's loss this high, but not many steps'.
_DIVERGED_LOSS = 1e3
_DIVERGED_STEPS = 20


class TrainOps(NamedTuple):
    """A model's training spec, and the tensors that the hooks watch."""

    spec: tf.estimator.EstimatorSpec
    losses: tf.Tensor  # One for each step of a Session.run.
    step: tf.Tensor  # The global step after that run.


class DivergedError(EstrataError):
    def __init__(self, what: str, learning_rate: float) -> None:
        super().__init__(
            f"Training diverged: the loss {what}. Lower train.learning_rate (now "
            f"{learning_rate:g}) and run again with --restart."
        )


class DivergenceGuard(tf.estimator.SessionRunHook):
    """Raises `DivergedError` if the loss is not finite, or stays huge for many steps."""

    def __init__(self, losses: tf.Tensor, step: tf.Tensor, plan: TrainingPlan) -> None:
        self._fetches, self._plan = (losses, step), plan
        self._recent = collections.deque[float](maxlen=min(_DIVERGED_STEPS, max(plan.steps - 1, 1)))

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(self._fetches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        losses, step = run_values.results
        self._recent.extend(losses)
        exploded = len(self._recent) == self._recent.maxlen and min(self._recent) > _DIVERGED_LOSS
        if exploded or not np.isfinite(losses).all():
            what = f"reached {np.max(losses):.3g} by step {step:,}"
            raise DivergedError(what, self._plan.learning_rate)


class ProgressHook(tf.estimator.SessionRunHook):
    """Writes TensorBoard summaries at exact steps, and a progress file for the terminal."""

    def __init__(
        self, losses: tf.Tensor, step: tf.Tensor, plan: TrainingPlan, model_dir: str
    ) -> None:
        self._fetches = (losses, step)
        self._plan = plan
        self._model_dir = model_dir
        self._losses: list[float] = []
        self._interval = 0.25 if storage.renames_atomically(model_dir) else 10.0

    def begin(self) -> None:
        self._step_now = tf.identity(tf.compat.v1.train.get_global_step())

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self._writer = tf.compat.v1.summary.FileWriterCache.get(self._model_dir)
        self._first_step = self._summarised_step = int(session.run(self._step_now))
        # Tells TensorBoard to drop what a lost attempt logged after this step.
        restart = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
        self._writer.add_session_log(restart, self._first_step + 1)
        self._began = self._reported_at = time.monotonic()

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        return tf.estimator.SessionRunArgs(self._fetches)

    def estrata_gate(self) -> Gate:
        return Gate(self._fetches)

    def _rows_per_second(self, step: int) -> float:
        return (step - self._first_step) * self._plan.batch_size / (time.monotonic() - self._began)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        losses, step = run_values.results
        step = int(step)
        self._losses += losses.tolist()
        if step // self._plan.summary_steps > self._summarised_step // self._plan.summary_steps:
            self._summarise(step)
        if time.monotonic() - self._reported_at >= self._interval:
            self._report(step)

    def _summarise(self, step: int) -> None:
        if self._losses:
            loss = float(np.mean(self._losses))
            scalars = {"loss": loss, "rows_per_second": self._rows_per_second(step)}
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
            self._writer.add_summary(tf.compat.v1.Summary(value=values), step)
        self._losses, self._summarised_step = [], step

    def _report(self, step: int) -> None:
        self._reported_at = time.monotonic()
        progress = {"step": step, "steps": self._plan.steps, "batch_size": self._plan.batch_size}
        speed = {"rows_per_second": self._rows_per_second(step)}
        Ledger(self._model_dir).record_progress(progress | speed)

    def end(self, session: tf.compat.v1.Session) -> None:
        step = int(session.run(self._step_now))
        self._summarise(step)
        self._report(step)
        self._writer.flush()


class WeightChooser(tf.estimator.SessionRunHook, tf.estimator.CheckpointSaverListener):
    """Remembers the best weights at fixed steps, and chooses those to serve at each checkpoint.

    Choosing changes no training state, so the model does not depend on when checkpoints are saved.
    """

    def __init__(self, plan: TrainingPlan, model_dir: str) -> None:
        self._interval, self._model_dir = plan.validation_steps, model_dir

    def _run(self, session: tf.compat.v1.Session, ops: list[Any], step: int) -> None:
        for summary in filter(None, session.run(ops)):
            tf.compat.v1.summary.FileWriterCache.get(self._model_dir).add_summary(summary, step)

    def begin(self) -> None:
        self._choose = tf.compat.v1.get_collection(CHOOSE_WEIGHTS)
        self._remember = tf.compat.v1.get_collection(REMEMBER_BEST)
        self._step = tf.identity(tf.compat.v1.train.get_global_step())

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self._validated_step = int(session.run(self._step))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._remember:
            step = int(run_context.session.run(self._step))
            if step // self._interval > self._validated_step // self._interval:
                self._validated_step = step
                self._run(run_context.session, self._remember, step)

    def before_save(self, session: tf.compat.v1.Session, global_step_value: int) -> None:
        self._run(session, self._choose, global_step_value)

    def end(self, session: tf.compat.v1.Session, *global_step_value: int) -> None:
        if global_step_value:  # Called as a saver listener, after the last save.
            tf.compat.v1.summary.FileWriterCache.get(self._model_dir).flush()


class EarlyStopping(tf.estimator.SessionRunHook):
    """Stops training once `evaluations` consecutive evaluations fail to beat the best loss."""

    def __init__(self, model_dir: str, evaluations: int) -> None:
        self._ledger, self._evaluations = Ledger(model_dir), evaluations
        self._losses: dict[int, float] = {}
        self._should_stop = Timing.for_folder(model_dir).throttled(self._has_plateaued, polls=10)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._should_stop():
            run_context.request_stop()

    def _has_plateaued(self) -> bool:
        for step in self._ledger.evaluated_steps():
            if step not in self._losses and (metrics := self._ledger.evaluation(step)):
                self._losses[step] = metrics["loss"]
        losses = [self._losses[step] for step in sorted(self._losses)]
        return bool(losses) and len(losses) - 1 - int(np.argmin(losses)) >= self._evaluations
