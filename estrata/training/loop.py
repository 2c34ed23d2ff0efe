"""One trainer's session, from restore to the last step, under the stock `Estimator.train`."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any, Protocol

import tensorflow as tf

from estrata.coordination import paths
from estrata.errors import ModelError
from estrata.training import graphs
from estrata.training.allreduce import Lockstep, Ring
from estrata.training.graphs import Session
from estrata.training.inputs import Discards, ResumePoint, TrainingInput
from estrata.training.saving import Checkpointer

MAX_STEPS = "max_steps"
EXHAUSTED = "input_exhausted"
STOPPED = "stopped"
INTERRUPTED = "interrupted"
_UPDATES = ("AssignSub", "AssignAdd", "ResourceScatter", "StatefulPartitioned")


class AttemptLostError(Exception):
    """A role that held part of the training state is gone, so all must restore a checkpoint."""


class Team(Protocol):
    """The other roles, as one trainer's loop sees them."""

    def before_session(self) -> None: ...

    def session_ready(self) -> None: ...

    def after_step(self, batches: int) -> str | None:
        """Reports this trainer's position, and returns a reason to stop if there is one."""

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        """Returns the job's reason for stopping, once no other trainer will update a variable."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What stays the same over this process's attempts to train."""

    estimator: tf.estimator.Estimator
    spec: tf.estimator.TrainSpec
    input: TrainingInput
    config: tf.estimator.RunConfig
    collective_timeout: float

    def train(
        self, team: Team, shard: bool, resume: ResumePoint, checkpointer: Checkpointer | None = None
    ) -> str:
        """Trains until something ends it, and returns what did."""
        loop = _Loop(self, team, shard, resume, checkpointer)
        # Estimator has no public way to read its warm-start settings back.
        warm_start = self.estimator._warm_start_settings
        if warm_start and isinstance(source := warm_start.ckpt_to_initialize_from, str):
            warm_start = warm_start._replace(ckpt_to_initialize_from=paths.literal(source))
        stock = tf.estimator.Estimator(
            loop.model_fn, config=self.config, warm_start_from=warm_start
        )
        stock.train(loop.input_fn, hooks=list(self.spec.hooks))
        return loop.reason or STOPPED


def _counting_steps(train_op: Any) -> tf.Operation:
    """Checks that a train op trains, and makes it advance the global step if it does not."""
    root = graphs.as_op(train_op)
    runs = graphs.upstream([root])
    writers = []
    for variable in tf.compat.v1.trainable_variables():
        writers += graphs.writers(variable)
    if any(op.type.startswith(_UPDATES) for op in writers) and runs.isdisjoint(writers):
        raise ModelError(
            "The train_op updates no trainable variable, so the model would never learn. The "
            "optimizers in tf.keras.optimizers do this under Estimator: use the one of the same "
            "name in tf.keras.optimizers.legacy, or one from tf.compat.v1.train."
        )
    step = tf.compat.v1.train.get_global_step()
    if runs.intersection(graphs.writers(step)):
        return root
    with tf.control_dependencies([root]):
        return graphs.as_op(step.assign_add(1, read_value=False))


class _Loop(tf.estimator.SessionRunHook):
    """The last hook to run, so it sees every other hook's request to stop."""

    def __init__(
        self,
        trainer: Trainer,
        team: Team,
        shard: bool,
        resume: ResumePoint,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._trainer, self._team, self._checkpointer = trainer, team, checkpointer
        self._shard, self._resume = shard, resume
        self._batches = resume.batches
        self._has_session = self._mid_step = False
        self._scope = contextlib.ExitStack()
        self._barrier = _AtEnd(self._await_others)
        self._lockstep: Lockstep | None = None
        self._discards: Discards | None = None
        self.reason: str | None = None
        cluster = trainer.input.cluster
        if cluster.uses_all_reduce:
            ring = Ring(len(cluster.trainers), trainer.collective_timeout)
            self._lockstep = Lockstep(ring, cluster.role.is_chief, trainer.input.first_batch)

    def input_fn(self, input_context: tf.distribute.InputContext | None = None) -> Any:
        batches, self._discards = self._trainer.input.build(
            self._shard, self._resume, input_context
        )
        return self._lockstep.stage(batches) if self._lockstep else batches

    def model_fn(self, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
        config = self._trainer.input.config
        arguments = (features, labels, mode, config)
        if self._lockstep:
            # Held open until begin(), because hooks written for a strategy expect its scope.
            strategy = self._scope.enter_context(self._lockstep.strategy().scope())
            spec = strategy.extended.call_for_each_replica(
                self._trainer.estimator.model_fn, arguments
            )
            if tf.compat.v1.trainable_variables() and not strategy.extended.has_reduced:
                raise ModelError(
                    "The train_op uses no optimizer, so all-reduce has no gradients to average. "
                    "Use one, or pass them through tf.distribute.get_replica_context().all_reduce."
                )
            self._lockstep.copy_from_chief(tf.compat.v1.global_variables())
        else:
            spec = self._trainer.estimator.model_fn(*arguments)
        train_op = _counting_steps(spec.train_op)
        self._global_step = tf.compat.v1.train.get_global_step()
        with tf.control_dependencies([train_op]):
            self._step_after = self._global_step.read_value()
        if self._checkpointer:
            self._checkpointer.scaffold = spec.scaffold
        chief_hooks = spec.training_chief_hooks if config.is_chief else ()
        return spec._replace(
            train_op=train_op,
            training_chief_hooks=(self._barrier, *chief_hooks),
            training_hooks=(*spec.training_hooks, self),
        )

    def begin(self) -> None:
        if self._checkpointer:
            self._checkpointer.begin()
        self._scope.close()
        self._step_now = tf.identity(self._global_step)
        self._team.before_session()

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        if self._has_session:
            # TensorFlow would carry on by itself, reading from row 0, or retry for ever.
            raise AttemptLostError("the connection to another role broke")
        self._has_session = True
        if self._lockstep:
            self._lockstep.start(session)
        step = int(session.run(self._step_now))
        if self._checkpointer:
            self._checkpointer.start(session, step)
        self._team.session_ready()
        if self._decide(session, step, self._team.after_step(self._batches)):
            coord.request_stop()

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        self._mid_step = True
        feed = self._lockstep.feed if self._lockstep else None
        return tf.estimator.SessionRunArgs(self._step_after, feed)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._mid_step = False
        strategy = self._trainer.config.train_distribute
        self._batches += strategy.num_replicas_in_sync if strategy else 1
        step = int(run_values.results)
        reason = self._team.after_step(self._batches)
        if self._save_if_due(run_context.session, step) or run_context.stop_requested:
            reason = STOPPED
        if self._decide(run_context.session, step, reason):
            run_context.request_stop()

    def _save_if_due(self, session: Session, step: int) -> bool:
        saver = self._checkpointer
        return bool(saver and saver.is_due(step) and saver.save(session, step))

    def _decide(self, session: Session, step: int, reason: str | None) -> str | None:
        max_steps = self._trainer.spec.max_steps
        if max_steps is not None and step >= max_steps:
            reason = MAX_STEPS
        if self._discards and reason is None:
            self._discards.before_step(session)
        if self._lockstep:
            stop = reason in (MAX_STEPS, STOPPED)
            vote = self._lockstep.vote(session, stop, reason == INTERRUPTED)
            if vote.stop:
                reason = MAX_STEPS if reason == MAX_STEPS else STOPPED
            elif vote.interrupted or not vote.rows:
                reason = INTERRUPTED if vote.interrupted else EXHAUSTED
        self.reason = reason
        return reason

    def _settle_reason(self, session: Session) -> str:
        if self.reason is None and self._lockstep:
            self._decide(session, int(session.run(self._step_now)), STOPPED)
        # The end of the input cuts a step short, with no call to after_run.
        return self.reason or (EXHAUSTED if self._mid_step else STOPPED)

    def _await_others(self, session: Session) -> None:
        next_look = time.monotonic()

        def keep_saving() -> bool:
            nonlocal next_look
            if time.monotonic() < next_look:
                return False
            next_look = time.monotonic() + 0.5
            return self._save_if_due(session, int(session.run(self._step_now)))

        self.reason = self._team.await_others(self._settle_reason(session), keep_saving)

    def end(self, session: Session) -> None:
        self.reason = self._settle_reason(session)
        if not self._checkpointer:
            return
        step = int(session.run(self._step_now))
        untrained = not self._resume.global_step and not any(self._checkpointer.positions())
        if untrained and self.reason == EXHAUSTED:
            raise ModelError("The training input_fn gave no rows, so there is no model to export.")
        if step or self.reason != INTERRUPTED:
            self._checkpointer.end(session, step)


class _AtEnd(tf.estimator.SessionRunHook):
    def __init__(self, action: Callable[[Session], None]) -> None:
        self._action = action

    def end(self, session: Session) -> None:
        self._action(session)
