"""What replaces an Estimator's `train`, `evaluate` and exports when a script calls them itself."""

import contextlib
import copy
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow_estimator.python.estimator.export import export_lib

from estrata import storage
from estrata.lifecycle import handover
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster, Role
from estrata.lifecycle.coordination import nesting
from estrata.lifecycle.evaluator import guards
from estrata.lifecycle.evaluator.passes import ExactSteps
from estrata.lifecycle.roles import run_role, script
from estrata.lifecycle.roles.evaluate_call import EvaluateCall
from estrata.lifecycle.roles.train_call import TrainCall
from estrata.lifecycle.training import configs

_Estimator = tf.compat.v1.estimator.Estimator


def _checked_steps(name: str, steps: Any) -> int | None:
    """Rounds a step count up, since scripts written for Python 2 get it by dividing."""
    if steps is not None and steps <= 0:
        raise ValueError(f"Must specify {name} > 0, given: {steps}")
    return None if steps is None or math.isinf(steps) else math.ceil(steps)


def _without_overrides(estimator_class: type) -> type:
    """Returns a subclass with the base `train` and `evaluate`, so overrides do not run twice."""
    methods = {name: getattr(_Estimator, name) for name in ("train", "evaluate")}
    if all(getattr(estimator_class, name) is method for name, method in methods.items()):
        return estimator_class
    return type(estimator_class.__name__, (estimator_class,), methods)


def _copy(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    copied = copy.copy(estimator)
    copied.__class__ = _without_overrides(type(estimator))
    # A TPUEstimator's model_fn asks the original whether it has been given input.
    copied._call_input_fn = estimator._call_input_fn
    return copied


def local(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    """The Estimator or, on a cluster, a copy whose sessions run in this process alone."""
    if not estimator.config.cluster_spec:
        return estimator
    copied = _copy(estimator)
    copied._config = configs.local_config(estimator.config)
    copied._session_config, copied._eval_distribution = copied._config.session_config, None
    return copied


@contextlib.contextmanager
def _calling(estimator: tf.estimator.Estimator, trains: bool) -> Iterator[None]:
    try:
        with nesting.inside(trains):
            yield
    finally:
        # After estrata's extra input_fn call, a TPUEstimator would treat an export as a predict.
        if getattr(estimator, "_is_input_fn_invoked", None):
            estimator._is_input_fn_invoked = None


def _needs_journal(estimator: tf.estimator.Estimator, cluster: Cluster) -> bool:
    """Whether this process has peers, or may be restarted by a platform or a launcher."""
    if script.training_script():
        return True
    may_restart = bool(cluster.addresses or os.environ.get(handover.MODEL_DIR))
    return may_restart and not configs.is_private_folder(estimator.config.model_dir)


def train(
    estimator: tf.estimator.Estimator,
    cluster: Cluster,
    /,
    input_fn: Any,
    hooks: Any = None,
    steps: Any = None,
    max_steps: Any = None,
    saving_listeners: Any = None,
) -> None:
    if steps is not None and max_steps is not None:
        raise ValueError("Can not provide both steps and max_steps.")
    steps, max_steps = _checked_steps("steps", steps), _checked_steps("max_steps", max_steps)
    spec = tf.estimator.TrainSpec(input_fn, max_steps, hooks, saving_listeners)
    joins_peers = _needs_journal(estimator, cluster) or cluster.is_distributed
    if cluster.role.type == EVALUATOR and not joins_peers:
        script.exit_idle_role()  # With a private model_dir it could never find the chief.
    with _calling(estimator, trains=True), guards.training_spec(spec) as checked:
        run_role.prepare(estimator, cluster)
        model_dir = estimator.config.model_dir
        run = script.join(model_dir, cluster) if joins_peers else None
        TrainCall(_copy(estimator), checked, steps, cluster, run).run()


def evaluate(
    estimator: tf.estimator.Estimator,
    cluster: Cluster,
    /,
    input_fn: Any,
    steps: Any = None,
    hooks: Any = None,
    checkpoint_path: Any = None,
    name: str | None = None,
) -> dict[str, Any]:
    spec = ExactSteps(input_fn, _checked_steps("steps", steps), name or None, hooks)
    path = os.fsdecode(checkpoint_path) if checkpoint_path else None
    call = EvaluateCall(_copy(local(estimator)), spec, path)
    # After a train_and_evaluate it is unknown which roles still run, so each evaluates alone.
    follows_train_and_evaluate = nesting.has_trained and not script.training_script()
    is_main_thread = threading.current_thread() is threading.main_thread()
    may_share = is_main_thread and not follows_train_and_evaluate
    with _calling(estimator, trains=False):
        if not (may_share and _needs_journal(estimator, cluster)):
            return call.run_alone()
        return call.run(script.join(estimator.config.model_dir, cluster))


def _unique_folder(base: str, cluster: Cluster) -> str:
    """A timestamped folder that no other role can pick: each role has its own set of seconds."""
    roles = [*cluster.trainers, Role(EVALUATOR), *cluster.roles(PS)]
    second = int(time.time())
    second += (roles.index(cluster.role) - second) % len(roles)
    while storage.exists(path := os.path.join(base, str(second))):
        second += len(roles)
    return path


def export(original: Callable[[], bytes], base: Any, cluster: Cluster) -> bytes:
    """Calls the original export. A restarted role gets back the export that it made before."""
    run = script.training_script()
    if not (run or cluster.addresses):
        return original()
    folder = _unique_folder(os.fsdecode(base), cluster)
    if run:
        _, key = run.count_call(f"export-{cluster.role}", os.fsdecode(base))
        if earlier := run.journal.read(key).get("folder"):
            if storage.holds_model(earlier):
                return os.fsencode(earlier)
            parent, name = os.path.split(earlier)
            storage.remove(os.path.join(parent, f"temp-{name}"))
        run.journal.write(key, folder=folder)
    name_by_time = export_lib.get_timestamped_export_dir
    export_lib.get_timestamped_export_dir = lambda _: os.fsencode(folder)
    try:
        return original()
    finally:
        export_lib.get_timestamped_export_dir = name_by_time
