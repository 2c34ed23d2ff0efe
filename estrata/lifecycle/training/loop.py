"""The training loop: a hook that drives one trainer's session inside `Estimator.train`."""

import contextlib
import copy
import dataclasses
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from estrata.errors import ModelError
from estrata.lifecycle.coordination import reports
from estrata.lifecycle.training import graphs, summaries, sync_replicas
from estrata.lifecycle.training.allreduce import Lockstep
from estrata.lifecycle.training.graphs import Session
from estrata.lifecycle.training.inputs import BatchSkipper, ResumePoint, TrainingInput
from estrata.lifecycle.training.ring import Ring
from estrata.lifecycle.training.saving import Checkpointer, saves_into, warm_start_settings
from estrata.optimization import ps_traffic, rewrites
from estrata.optimization.idle_hooks import Gate
from estrata.optimization.stepping import FastSteps

# Why training stopped. STOPPED is at a hook's request, and INTERRUPTED is resumed later.
MAX_STEPS = "max_steps"
EXHAUSTED = "input_exhausted"
STOPPED = "stopped"
INTERRUPTED = "interrupted"
# The ops by which a hand-written or Keras optimizer writes, as opposed to a load of weights.
_GRADIENT_STEPS = ("AssignSub", "AssignAdd", "ResourceScatter", "StatefulPartitioned")
_has_reported_speed = False


class AttemptLostError(Exception):
    """A role that held part of the training state is gone, so all must restore a checkpoint."""


class Coordinator(Protocol):
    """What the loop asks of the cluster. `roles.attempts.Attempt` implements it."""

    name: str
    ring: Ring | None
    container: str

    def before_session(self) -> None: ...

    def is_missing_trainers(self) -> bool:
        """Whether some trainer has stopped taking steps, or this one should."""

    def session_ready(self, global_step: int) -> int | None:
        """Returns the step to stop at."""

    def after_step(self, batches: int) -> str | None:
        """Reports this trainer's position, and returns a reason to stop if there is one."""

    def await_others(self, reason: str, keep_saving: Callable[[], bool]) -> str:
        """Returns the job's reason for stopping, once no other trainer will update a variable."""


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The parts of training that are the same in each of this process's attempts."""

    estimator: tf.estimator.Estimator
    spec: tf.estimator.TrainSpec
    input: TrainingInput
    config: tf.estimator.RunConfig
    extra_hooks: Sequence[tf.estimator.SessionRunHook] = ()  # estrata's, beside the user's.

    def train(
        self,
        coordinator: Coordinator,
        shard: bool,
        resume: ResumePoint,
        checkpointer: Checkpointer | None = None,
    ) -> str:
        """Runs one attempt, and returns why it stopped."""
        loop = _LoopHook(self, coordinator, shard, resume, checkpointer)
        start = warm_start_settings(self.estimator, self.config.model_dir)
        summaries.spool(self.config.model_dir)
        loop_estimator = copy.copy(self.estimator)
        tf.compat.v1.estimator.Estimator.__init__(
            loop_estimator, loop.model_fn, config=self.config, warm_start_from=start
        )
        with loop.cleanup, _explaining_a_skipped_train_op():
            hooks = [*loop.with_one_saver(self.spec.hooks), *self.extra_hooks]
            loop_estimator.train(loop.input_fn, hooks=hooks)
        return loop.reason or STOPPED


@contextlib.contextmanager
def _explaining_a_skipped_train_op() -> Iterator[None]:
    """Explains the error from a train_op on a dead branch, which tf.estimator silently skips."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if not re.search(r"Retval\[\d+\] does not have value", error.message):
            raise
        raise ModelError(
            "TensorFlow skipped the train_op, or a tensor that a hook fetches, because it depends "
            "on a branch of a tf.cond or tf.while_loop that did not run. Stock Estimator skips "
            "such a train_op in silence, and its global step stays where it was."
        ) from error


def _has_new_keras_optimizer() -> bool:
    """Recognises the optimizer by its variables, since a model_fn returns only a train_op."""
    names = {re.sub(r".*/|_\d+$", "", v.op.name) for v in tf.compat.v1.global_variables()}
    return "iteration" in names and bool(names & {"learning_rate", "current_learning_rate"})


def _require_updates(train_op: tf.Operation, has_hooks: bool) -> None:
    if has_hooks and not _has_new_keras_optimizer():
        return  # A hook may run the updates, as those of a GAN do.
    writers = [op for v in tf.compat.v1.trainable_variables() for op in graphs.writers(v)]
    has_updates = any(op.type.startswith(_GRADIENT_STEPS) for op in writers)
    if has_updates and graphs.upstream([train_op]).isdisjoint(writers):
        raise ModelError(
            "The train_op updates no trainable variable, so the model would never learn. The "
            "optimizers in tf.keras.optimizers do this under Estimator: use the one of the same "
            "name in tf.keras.optimizers.legacy, or one from tf.compat.v1.train."
        )


def _step_after(train_op: tf.Operation) -> tf.Tensor:
    """Returns the global step after the train op. Also advances the step if nothing else does."""
    step = tf.compat.v1.train.get_global_step()
    writers = graphs.writers(step)
    # An increment outside the train op is run by a hook, or by the optimizer's own thread.
    is_counted = any(op.type.startswith("AssignAdd") for op in writers)
    if not is_counted and graphs.upstream([train_op]).isdisjoint(writers):
        with tf.control_dependencies([train_op]):
            train_op = tf.group(step.assign_add(1, read_value=False))
    with tf.control_dependencies([train_op]):
        return step.read_value()


def _report_speed(to_launcher: bool, line: str) -> None:
    global _has_reported_speed
    _has_reported_speed = True
    reports.print_once(line, to_launcher)


class _LoopHook(tf.estimator.SessionRunHook):
    """Wraps the input_fn and model_fn. As the last hook, it sees all requests to stop."""

    def __init__(
        self,
        trainer: Trainer,
        coordinator: Coordinator,
        shard: bool,
        resume: ResumePoint,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._trainer, self._coordinator, self._checkpointer = trainer, coordinator, checkpointer
        self._shard, self._resume = shard, resume
        self._batches = resume.batches
        self._has_session = self._mid_step = False
        self._scope = contextlib.ExitStack()
        self.cleanup = contextlib.ExitStack()
        self._has_user_saver = False
        self._lockstep: Lockstep | None = None
        self._discards: BatchSkipper | None = None
        self.reason: str | None = None
        if coordinator.ring:
            self._lockstep = Lockstep(coordinator.ring, trainer.input.first_batch)

    def with_one_saver(self, hooks: Sequence[Any]) -> list[Any]:
        """Lets a user's saver hook replace estrata's on the chief, and removes it elsewhere."""
        model_dir = self._trainer.config.model_dir
        savers = [hook for hook in hooks if saves_into(hook, model_dir)]
        if not self._checkpointer:
            return [hook for hook in hooks if hook not in savers]
        if savers and not self._has_user_saver:
            self._has_user_saver = True
            self.cleanup.enter_context(self._checkpointer.deferring_to(savers[0]))
        return list(hooks)

    def input_fn(self, params: Any, input_context: tf.distribute.InputContext | None = None) -> Any:
        """`params` is unused, but a TPUEstimator requires it."""
        if self._coordinator.container:
            graph = tf.compat.v1.get_default_graph()
            self._scope.enter_context(graph.container(self._coordinator.container))
        batches, self._discards = self._trainer.input.build(
            self._shard, self._resume, input_context
        )
        return self._lockstep.stage(batches) if self._lockstep else batches

    def model_fn(self, features: Any, labels: Any, mode: str) -> tf.estimator.EstimatorSpec:
        config = self._trainer.input.config
        model_fn = self._trainer.estimator._call_model_fn
        arguments = (features, labels, mode, copy.deepcopy(config))
        if self._lockstep:
            # Held open until begin(), because hooks written for a strategy expect its scope.
            user_strategy = self._trainer.estimator.config.train_distribute
            strategy = self._lockstep.strategy(scales_as_stock=user_strategy is not None)
            self._scope.enter_context(strategy.scope())
            spec = strategy.extended.call_for_each_replica(model_fn, arguments)
            if sync_replicas.token_queues():
                raise ModelError(
                    "SyncReplicasOptimizer needs a ps. Without one the trainers already average "
                    "their gradients at every step: use the optimizer that it wraps, or add a ps."
                )
            self._lockstep.adopt(spec)
        else:
            spec = model_fn(*arguments)
        self._train_op = graphs.as_op(spec.train_op)
        hooks = self.with_one_saver(spec.training_hooks)
        chief_hooks = self.with_one_saver(spec.training_chief_hooks) if config.is_chief else []
        all_hooks = [*self._trainer.spec.hooks, *spec.training_hooks, *spec.training_chief_hooks]
        _require_updates(self._train_op, bool(all_hooks))
        if self._checkpointer:
            self._checkpointer.scaffold = spec.scaffold
        hooks += [self, FastSteps(lambda: self._step_after, self._speed_reporter())]
        if sync_replicas.token_queues():
            attempt = self._coordinator
            hooks.append(sync_replicas.SpareTokens(attempt.name, attempt.is_missing_trainers))
        first = _FirstHook(self._count_batch, self._await_others)
        return spec._replace(training_chief_hooks=(first, *chief_hooks), training_hooks=hooks)

    def _speed_reporter(self) -> Callable[[str], None] | None:
        """One line for each process is enough. A job file's input is not the user's to improve."""
        if _has_reported_speed or hasattr(self._trainer.spec.input_fn, "estrata_identity"):
            return None
        return functools.partial(_report_speed, self._trainer.input.config.is_chief)

    def begin(self) -> None:
        # Added after other hooks' operations, whose random seeds depend on the operation count.
        self._step_after = _step_after(self._train_op)
        if self._checkpointer:
            self._checkpointer.begin()
        self._scope.close()
        self._step_now = tf.identity(tf.compat.v1.train.get_global_step())
        rewrites.finish()
        ps_traffic.bundle_tensors(self._step_after.op)
        self._coordinator.before_session()

    def after_create_session(self, session: Session, coord: tf.train.Coordinator) -> None:
        if self._has_session:
            # TensorFlow has recreated the session. It would read from row 0, or retry for ever.
            raise AttemptLostError("the connection to another role broke")
        self._has_session = True
        if self._lockstep:
            self._lockstep.start(session)
        step = int(session.run(self._step_now))
        if self._checkpointer:
            self._checkpointer.start(session, step)
        self._max_steps = self._coordinator.session_ready(step)
        if self._check_stop(session, step, self._coordinator.after_step(self._batches)):
            coord.request_stop()

    def before_run(self, run_context: Any) -> tf.estimator.SessionRunArgs:
        self._begin_step()
        return tf.estimator.SessionRunArgs(self._step_after)

    def estrata_gate(self) -> Gate:
        return Gate(self._step_after, self._begin_step, self._is_due)

    def _begin_step(self) -> bool:
        self._mid_step = True
        return False

    def _is_due(self, step_after: Any) -> bool:
        """Whether `after_run` has more to do than count the batch."""
        self._count_batch()
        step, saver = int(step_after), self._checkpointer
        if self._coordinator_reason or self._lockstep or self._discards:
            return True
        is_last = self._max_steps is not None and step >= self._max_steps
        return is_last or bool(saver and saver.is_due(step))

    def _count_batch(self) -> None:
        if self._mid_step:
            self._mid_step = False
            strategy = self._trainer.config.train_distribute
            self._batches += strategy.num_replicas_in_sync if strategy else 1
            self._coordinator_reason = self._coordinator.after_step(self._batches)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._count_batch()
        step, reason = int(run_values.results), self._coordinator_reason
        if self._save_if_due(run_context.session, step) or run_context.stop_requested:
            reason = STOPPED
        if self._check_stop(run_context.session, step, reason):
            run_context.request_stop()

    def _save_if_due(self, session: Session, step: int) -> bool:
        saver = self._checkpointer
        return bool(saver and saver.is_due(step) and saver.save(session, step))

    def _check_stop(self, session: Session, step: int, reason: str | None) -> str | None:
        """Decides before each step whether to stop. Under all-reduce, the trainers vote."""
        if self._max_steps is not None and step >= self._max_steps:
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

    def _final_reason(self, session: Session) -> str:
        if self.reason is None and self._lockstep:
            self._check_stop(session, int(session.run(self._step_now)), STOPPED)
        # The end of the input cuts a step short, with no call to after_run.
        return self.reason or (EXHAUSTED if self._mid_step else STOPPED)

    def _await_others(self, session: Session) -> None:
        next_check = time.monotonic()

        def keep_saving() -> bool:
            nonlocal next_check
            if time.monotonic() < next_check:
                return False
            next_check = time.monotonic() + 0.5
            return self._save_if_due(session, int(session.run(self._step_now)))

        self.reason = self._coordinator.await_others(self._final_reason(session), keep_saving)

    def end(self, session: Session) -> None:
        self.reason = self._final_reason(session)
        if not self._checkpointer:
            return
        step = int(session.run(self._step_now))
        untrained = not self._resume.global_step and not any(self._checkpointer.positions())
        if untrained and self.reason == EXHAUSTED:
            raise ModelError("The training input_fn gave no rows, so there is no model to export.")
        if step or self.reason != INTERRUPTED:
            self._checkpointer.end(session, step)


class _FirstHook(tf.estimator.SessionRunHook):
    """Runs before the chief's other hooks, since one of them may save."""

    def __init__(self, after_run: Callable[[], None], end: Callable[[Session], None]) -> None:
        self._after_run, self.end = after_run, end

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._after_run()

    def estrata_gate(self) -> Gate:
        return Gate(is_due_after=lambda _: bool(self._after_run()))
