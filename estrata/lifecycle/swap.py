"""Replaces the stock Estimator calls with estrata's, so that a script needs no edit."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import wrapt

import estrata
from estrata.errors import EXIT_INTERRUPTED, EXIT_RESTART, ClusterError
from estrata.lifecycle import handover, own_loops
from estrata.lifecycle.cluster import (
    CHIEF,
    EVALUATOR,
    PS,
    Cluster,
    Role,
    read_cluster,
    split_address,
)
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.coordination.presence import Timing

NOTICE = "Swapped tf.estimator.train_and_evaluate for estrata's."
METHODS_NOTICE = "Swapped Estimator.train and evaluate for estrata's."
_PACKAGE = "tensorflow_estimator.python.estimator"
_has_returned = False


def install() -> None:
    """Registers import hooks. The script imports TensorFlow itself, after setting its variables."""
    # Every public spelling of the call is copied from this module, once it has loaded.
    wrapt.register_post_import_hook(_swap_train_and_evaluate, f"{_PACKAGE}.training")
    wrapt.register_post_import_hook(_normalise_before_each_config, f"{_PACKAGE}.run_config")
    wrapt.register_post_import_hook(_swap_methods, f"{_PACKAGE}.estimator")
    wrapt.register_post_import_hook(_swap_export, f"{_PACKAGE}.estimator")
    own_loops.install()
    if os.environ.get(handover.MODEL_DIR):
        wrapt.register_post_import_hook(handover.watch_exports, f"{_PACKAGE}.estimator")


@contextlib.contextmanager
def program() -> Iterator[None]:
    """Wraps the script's run, so that the other roles learn when it has ended, and how."""
    try:
        yield
    except SystemExit as request:
        if request.code in (None, 0):
            _finish()
        elif request.code in (EXIT_INTERRUPTED, EXIT_RESTART):
            _leave(request)
        else:
            _leave(RuntimeError(f"the program exited with {request.code}"))
        raise
    except BaseException as error:
        _leave(error)
        raise
    _finish()


def _finish() -> None:
    with contextlib.suppress(ClusterError):  # A bad TF_CONFIG is harmless if it was never used.
        own_loops.warn_if_never_trained()
    _leave(None)


def _leave(error: BaseException | None) -> None:
    # The module is imported at the script's first call. Before that there is nothing to leave.
    if script := sys.modules.get("estrata.lifecycle.roles.script"):
        script.leave(error)


def _swap_train_and_evaluate(training: Any) -> None:
    @functools.wraps(training.train_and_evaluate)
    def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any) -> Any:
        global _has_returned
        cluster = read_cluster()
        reports.print_once(NOTICE, to_launcher=cluster.role.is_chief)
        _refuse_second_call_with_ps(cluster)
        outcome = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
        if cluster.role.type == PS:
            _serve_until_chief_exits(cluster, Timing.for_folder(estimator.model_dir))
        _has_returned = True
        return outcome

    training.train_and_evaluate = train_and_evaluate


def _swap_methods(module: Any) -> None:
    """The replacements import their modules at the first call: TensorFlow is still loading now."""
    base = module.Estimator
    stock_train, stock_evaluate, stock_predict = base.train, base.evaluate, base.predict

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from estrata.lifecycle.evaluator import guards
        from estrata.lifecycle.roles import methods, script

        if nesting.is_nested() or own_loops.has_own_loop(self, base):
            if self.config.task_type == EVALUATOR and not nesting.is_nested():
                script.exit_idle_role()
            return guards.train(functools.partial(stock_train, self), *arguments, **keywords)
        cluster = read_cluster()
        reports.print_once(METHODS_NOTICE, to_launcher=cluster.role.is_chief)
        _refuse_second_call_with_ps(cluster)
        methods.train(self, cluster, *arguments, **keywords)
        return self

    @functools.wraps(stock_evaluate)
    def evaluate(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from estrata.lifecycle.evaluator import guards
        from estrata.lifecycle.roles import methods

        if nesting.is_nested() or own_loops.has_own_server:
            local = methods.local(self)
            return guards.evaluate(
                functools.partial(stock_evaluate, local), local, *arguments, **keywords
            )
        cluster = read_cluster()
        metrics = methods.evaluate(self, cluster, *arguments, **keywords)
        handover.record_evaluation(self.config.model_dir, metrics)
        return metrics

    @functools.wraps(stock_predict)
    def predict(self: Any, *arguments: Any, **keywords: Any) -> Any:
        from estrata.lifecycle.roles import methods

        return stock_predict(methods.local(self), *arguments, **keywords)

    base.train, base.evaluate, base.predict = train, evaluate, predict


def _swap_export(module: Any) -> None:
    """Wraps the private method that every public export method calls."""
    stock = module.Estimator._export_all_saved_models

    @functools.wraps(stock)
    def export(self: Any, export_dir_base: Any, *arguments: Any, **keywords: Any) -> Any:
        from estrata.lifecycle.roles import export_call

        call = functools.partial(stock, self, export_dir_base, *arguments, **keywords)
        if nesting.is_nested():
            return call()
        return export_call.export(call, export_dir_base, read_cluster())

    module.Estimator._export_all_saved_models = export


def _refuse_second_call_with_ps(cluster: Cluster) -> None:
    if _has_returned and cluster.uses_ps:
        raise ClusterError(
            "A ps never returns from the stock train_and_evaluate, so it cannot join a second "
            "call. Call estrata.train_and_evaluate instead, or run without a ps."
        )


def _normalise_before_each_config(run_config: Any) -> None:
    """The script may set `TF_CONFIG` itself, long after estrata was imported."""
    initialise = run_config.RunConfig.__init__

    @functools.wraps(initialise)
    def normalise_first(*arguments: Any, **keywords: Any) -> None:
        with contextlib.suppress(ClusterError):  # train_and_evaluate raises it.
            estrata.normalise_tf_config()
        initialise(*arguments, **keywords)

    run_config.RunConfig.__init__ = normalise_first


def _serve_until_chief_exits(cluster: Cluster, timing: Timing) -> NoReturn:
    """Keeps a ps serving and then exits, since a stock ps never returns to the script.

    The chief's later code may need it: a session on `config.master` connects to every ps.
    """
    from estrata.lifecycle.roles import script

    chief_address = split_address(cluster.address(Role(CHIEF)))
    deadline = time.monotonic() + timing.wait
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection(chief_address, timeout=10).close()
            time.sleep(timing.heartbeat)
    script.exit_idle_role()
