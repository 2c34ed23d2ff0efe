"""Swaps estrata's calls for the original ("stock") `tf.estimator` ones, so scripts need no edit."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import estrata
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART, ClusterError
from estrata.lifecycle import handover, own_loops
from estrata.lifecycle.cluster import EVALUATOR, PS, Cluster, read_cluster, split_address
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.coordination.presence import Timing
from estrata.process import memory
from estrata.process.patching import wrap_on_import

NOTICE = "Swapped tf.estimator.train_and_evaluate for estrata's."
METHODS_NOTICE = "Swapped Estimator.train and evaluate for estrata's."
_PACKAGE = "tensorflow_estimator.python.estimator"
_ESTIMATOR = f"{_PACKAGE}.estimator"
_has_returned = False


def install() -> None:
    """Registers import hooks. The script imports TensorFlow itself, after setting its variables."""
    # Every public alias of the call is copied from this module, once it has loaded.
    wrap_on_import(f"{_PACKAGE}.training", "train_and_evaluate", _train_and_evaluate)
    wrap_on_import(f"{_PACKAGE}.run_config", "RunConfig.__init__", _normalise_first)
    # These import their modules when they are called: TensorFlow is still loading at the hook.
    wrap_on_import(_ESTIMATOR, "Estimator.train", _train)
    wrap_on_import(_ESTIMATOR, "Estimator.evaluate", _evaluate)
    wrap_on_import(_ESTIMATOR, "Estimator.predict", _predict)
    # Every public export method calls this one.
    wrap_on_import(_ESTIMATOR, "Estimator._export_all_saved_models", _export)
    own_loops.install()
    if os.environ.get(handover.MODEL_DIR):
        wrap_on_import(_ESTIMATOR, "Estimator.export_saved_model", handover.record_export)


@contextlib.contextmanager
def program() -> Iterator[None]:
    """Wraps the script's run, to tell the other roles how it ended. `sys.exit(0)` is absorbed."""
    try:
        yield
    except SystemExit as request:
        if request.code not in (None, 0):
            is_resumable = request.code in (EXIT_INTERRUPTED, EXIT_RESTART)
            failure = RuntimeError(f"the program exited with {request.code}")
            _leave(request if is_resumable else failure)
            raise
    except BaseException as error:
        _leave(error)
        raise
    with contextlib.suppress(ClusterError):  # A bad TF_CONFIG is harmless if it was never used.
        own_loops.warn_if_never_trained()
    _leave(None)


def _leave(error: BaseException | None) -> None:
    # The module is imported at the script's first call. Before that there is nothing to leave.
    if script := sys.modules.get("estrata.lifecycle.roles.script"):
        script.leave(error)


def _begin_training(notice: str) -> Cluster:
    cluster = read_cluster()
    reports.print_once(notice, to_launcher=cluster.role.is_chief)
    if _has_returned and cluster.uses_ps:
        raise ClusterError(
            "A ps never returns from the stock train_and_evaluate, so it cannot join a second "
            "call. Call estrata.train_and_evaluate instead, or run without a ps."
        )
    return cluster


def _train_and_evaluate(stock: Any, estimator: Any, train_spec: Any, eval_spec: Any) -> Any:
    global _has_returned
    cluster = _begin_training(NOTICE)
    outcome = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
    if cluster.role.type == PS:
        _serve_until_chief_exits(cluster, Timing.for_folder(estimator.model_dir))
    _has_returned = True
    return outcome


def _train(stock: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
    from estrata.lifecycle.evaluator import guards
    from estrata.lifecycle.roles import methods, script

    memory.release_if_grown()
    if nesting.is_nested() or own_loops.has_own_loop(self):
        if self.config.task_type == EVALUATOR and not nesting.is_nested():
            script.exit_idle_role()
        return guards.train(functools.partial(stock, self), *arguments, **keywords)
    methods.train(self, _begin_training(METHODS_NOTICE), *arguments, **keywords)
    return self


def _evaluate(stock: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
    from estrata.lifecycle.evaluator import guards
    from estrata.lifecycle.roles import methods

    memory.release_if_grown()
    if nesting.is_nested() or own_loops.has_own_server:
        local = methods.local(self)
        return guards.evaluate(functools.partial(stock, local), local, *arguments, **keywords)
    metrics = methods.evaluate(self, read_cluster(), *arguments, **keywords)
    handover.record_evaluation(self.config.model_dir, metrics)
    return metrics


def _predict(stock: Any, self: Any, *arguments: Any, **keywords: Any) -> Any:
    from estrata.lifecycle.roles import methods
    from estrata.optimization import predicting

    memory.release_if_grown()
    return stock(predicting.with_rewrites(methods.local(self)), *arguments, **keywords)


def _export(stock: Any, self: Any, export_dir_base: Any, *arguments: Any, **keywords: Any) -> Any:
    from estrata.lifecycle import recorded_metrics
    from estrata.lifecycle.roles import methods

    memory.release_if_grown()
    call = functools.partial(stock, self, export_dir_base, *arguments, **keywords)
    if nesting.is_nested():
        return call()
    exported = methods.export(call, export_dir_base, read_cluster())
    folder = os.fsdecode(exported)
    if not recorded_metrics.read(folder):  # A restarted role gets its earlier export.
        recorded_metrics.write(folder, recorded_metrics.logged(folder, self.model_dir))
    return exported


def _normalise_first(initialise: Any, *arguments: Any, **keywords: Any) -> None:
    """Normalises `TF_CONFIG` before `RunConfig` reads it, since the script may have just set it."""
    with contextlib.suppress(ClusterError):  # train_and_evaluate raises it.
        estrata.normalise_tf_config()
    initialise(*arguments, **keywords)


def _serve_until_chief_exits(cluster: Cluster, timing: Timing) -> NoReturn:
    """Keeps a ps serving and then exits, since a stock ps never returns to the script.

    The chief's later code may need the ps: a session on `config.master` connects to every ps.
    """
    from estrata.lifecycle.roles import script

    chief_address = split_address(cluster.address(cluster.trainers[0]))
    deadline = time.monotonic() + timing.wait
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection(chief_address, timeout=10).close()
            time.sleep(timing.heartbeat)
    script.exit_idle_role()
