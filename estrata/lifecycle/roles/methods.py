"""What a script's own calls of an Estimator's methods do, alone and on a cluster."""

import contextlib
import copy
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from estrata.lifecycle import handover
from estrata.lifecycle.cluster import EVALUATOR, Cluster
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.evaluator import guards
from estrata.lifecycle.evaluator.eval_steps import ExactSteps
from estrata.lifecycle.roles import run_role, script
from estrata.lifecycle.roles.evaluate_call import EvaluateCall
from estrata.lifecycle.roles.train_call import TrainCall
from estrata.lifecycle.training import configs

_Estimator = tf.compat.v1.estimator.Estimator


def _count(name: str, steps: Any) -> int | None:
    """Scripts from Python 2 divide to get it."""
    if steps is not None and steps <= 0:
        raise ValueError(f"Must specify {name} > 0, given: {steps}")
    return None if steps is None or math.isinf(steps) else math.ceil(steps)


def _plain_class(kind: type) -> type:
    """A subclass's `train` and `evaluate` are under way, and must not run a second time."""
    methods = {name: getattr(_Estimator, name) for name in ("train", "evaluate")}
    if all(getattr(kind, name) is method for name, method in methods.items()):
        return kind
    return type(kind.__name__, (kind,), methods)


def _copy(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    own = copy.copy(estimator)
    own.__class__ = _plain_class(type(estimator))
    # A TPUEstimator's model_fn asks the original whether it has been given input.
    own._call_input_fn = estimator._call_input_fn
    return own


def local(estimator: tf.estimator.Estimator) -> tf.estimator.Estimator:
    """The Estimator, or a copy whose sessions are in this process and wait for no other role."""
    if not estimator.config.cluster_spec:
        return estimator
    own = _copy(estimator)
    own._config = configs.local_config(estimator.config)
    own._session_config, own._eval_distribution = own._config.session_config, None
    return own


@contextlib.contextmanager
def _calling(estimator: tf.estimator.Estimator, trains: bool) -> Iterator[None]:
    try:
        with nesting.inside(trains):
            yield
    except Exception as error:
        reports.report_failure(error)
        raise
    finally:
        # An input that was only looked at would have a TPUEstimator mistake its next export.
        if getattr(estimator, "_is_input_fn_invoked", None):
            estimator._is_input_fn_invoked = None


def _keeps_journal(estimator: tf.estimator.Estimator, cluster: Cluster) -> bool:
    """Whether there are other roles, or this one may be restarted by something but its user."""
    if script.training_script():
        return True
    is_watched = bool(cluster.addresses or os.environ.get(handover.MODEL_DIR))
    return is_watched and not configs.has_private_folder(estimator.config)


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
    steps, max_steps = _count("steps", steps), _count("max_steps", max_steps)
    spec = tf.estimator.TrainSpec(input_fn, max_steps, hooks, saving_listeners)
    has_trainers = cluster.uses_ps or cluster.uses_all_reduce
    keeps_journal = _keeps_journal(estimator, cluster)
    if cluster.role.type == EVALUATOR and not (keeps_journal or has_trainers):
        script.exit_idle_role()  # It could never find the chief, which does not need it.
    with _calling(estimator, trains=True), guards.training_spec(spec) as checked:
        run_role.prepare(estimator, cluster)
        model_dir = estimator.config.model_dir
        roles = script.join(model_dir, cluster) if keeps_journal or has_trainers else None
        TrainCall(_copy(estimator), checked, steps, cluster, roles).run()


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
    spec = ExactSteps(input_fn, _count("steps", steps), name or None, hooks)
    path = os.fsdecode(checkpoint_path) if checkpoint_path else None
    call = EvaluateCall(_copy(local(estimator)), spec, path)
    # After a train_and_evaluate, nothing says which roles are still there.
    is_free = nesting.has_trained and not script.training_script()
    is_in_order = threading.current_thread() is threading.main_thread()
    with _calling(estimator, trains=False):
        if is_free or not is_in_order or not _keeps_journal(estimator, cluster):
            return call.alone()
        return call.run(script.join(estimator.config.model_dir, cluster))
