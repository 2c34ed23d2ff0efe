"""When each of stock's hooks has something to do.

A gate makes the test that its hook would make, on the hook's own timer and on the same fetched
value, and keeps the hook's counters. So the hook fires at the same steps, with the same values.
A hook that overrides any method but `__init__` has no gate, and is called at every step.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow_estimator.python.estimator import early_stopping

_train = tf.compat.v1.train


class Gate(NamedTuple):
    """Stands in for a hook. One of estrata's hooks gives its own, from `estrata_gate()`.

    Attributes:
        watched: What to fetch at every step.
        is_due_before: Whether to call `before_run` and `after_run` for this step. None is never.
        is_due_after: Otherwise, whether to call `after_run` with the watched values. None is
            always.
        is_passenger: Whether the hook's fetches for the first step have no effects. They are then
            made again with each step like it, which saves Grappler a run for that step.
    """

    watched: Any = None
    is_due_before: Callable[[], bool] | None = None
    is_due_after: Callable[[Any], bool] | None = None
    is_passenger: bool = False


def _logging(hook: Any) -> Gate:
    def count(_: None) -> bool:
        hook._iter_count += 1
        return False

    return Gate(None, lambda: hook._timer.should_trigger_for_step(hook._iter_count), count)


def _summaries(hook: Any) -> Gate:
    def is_due() -> bool:
        return hook._next_step is None or hook._timer.should_trigger_for_step(hook._next_step)

    def count(step_before: Any) -> bool:
        hook._next_step = int(step_before) + 2
        return False

    return Gate(hook._global_step_tensor, is_due, count)


def _step_counter(hook: Any) -> Gate:
    def is_due(step_before: Any) -> bool:
        step = int(step_before)
        is_stuck = step == hook._last_global_step  # The hook warns of this.
        if is_stuck or hook._timer.should_trigger_for_step(step + hook._steps_per_run):
            return True
        hook._last_global_step = step
        return False

    return Gate(hook._global_step_tensor, None, is_due)


def _stop_at_step(hook: Any) -> Gate:
    return Gate(hook._global_step_tensor, None, lambda step: int(step) + 1 >= hook._last_step)


_GATES: dict[type, Callable[[Any], Gate]] = {
    _train.LoggingTensorHook: _logging,
    _train.SummarySaverHook: _summaries,
    _train.ProfilerHook: _summaries,
    _train.StepCounterHook: _step_counter,
    _train.StopAtStepHook: _stop_at_step,
    _train.NanTensorHook: lambda hook: Gate(hook._loss_tensor, None, lambda loss: loss != loss),
    early_stopping._StopOnPredicateHook: lambda hook: Gate(
        hook._global_step_tensor, None, hook._timer.should_trigger_for_step
    ),
    early_stopping._CheckForStoppingHook: lambda hook: Gate(hook._stop_var, None, bool),
}


def _inherits(hook: Any, stock: type, name: str) -> bool:
    return getattr(getattr(hook, name), "__func__", None) is getattr(stock, name)


def _is_stock(hook: Any, stock: type) -> bool:
    if not isinstance(hook, stock):
        return False
    methods = {name for name, _ in inspect.getmembers(stock, inspect.isfunction)} - {"__init__"}
    return all(_inherits(hook, stock, name) for name in methods)


def defines(hook: Any, method: str) -> bool:
    """Whether a hook has more than `SessionRunHook`'s empty method."""
    return not _inherits(hook, _train.SessionRunHook, method)


def _gate(hook: Any) -> Gate | None:
    if hasattr(type(hook), "estrata_gate"):
        own: Gate = hook.estrata_gate()
        return own
    return next((make(hook) for stock, make in _GATES.items() if _is_stock(hook, stock)), None)


def gates(hooks: list[Any], step_after: tf.Tensor | None) -> list[Gate | None]:
    """The gate of each hook. `step_after` is the global step once the train op has run."""
    found = [_gate(hook) for hook in hooks]
    ungated = [index for index, gate in enumerate(found) if gate is None]
    # A saver reads the step afresh, so it needs every call if another hook might move the step.
    if step_after is not None and all(
        _is_stock(hooks[index], _train.CheckpointSaverHook) for index in ungated
    ):
        for index in ungated:
            found[index] = Gate(step_after, None, hooks[index]._timer.should_trigger_for_step)
    return found
