"""Puts estrata's calls in the stock ones' place, for a script that is not edited."""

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
from estrata.lifecycle.cluster import CHIEF, EVALUATOR, PS, Cluster, Role, read_cluster
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.coordination.presence import Timing

NOTICE = "Swapped tf.estimator.train_and_evaluate for estrata's."
METHODS_NOTICE = "Swapped Estimator.train and evaluate for estrata's."
_has_returned = False


def install() -> None:
    """Waits for the script to import TensorFlow, which reads the environment as it loads."""
    # Every public spelling of the call is copied from this module, once it has loaded.
    wrapt.register_post_import_hook(_swap_call, "tensorflow_estimator.python.estimator.training")
    wrapt.register_post_import_hook(
        _normalise_before_each_config, "tensorflow_estimator.python.estimator.run_config"
    )
    for change in (_swap_methods, _swap_export):
        wrapt.register_post_import_hook(change, "tensorflow_estimator.python.estimator.estimator")
    own_loops.install()
    if os.environ.get(handover.MODEL_DIR):
        wrapt.register_post_import_hook(
            handover.watch_exports, "tensorflow_estimator.python.estimator.estimator"
        )


@contextlib.contextmanager
def program() -> Iterator[None]:
    """Around the script, whose other roles must learn that it has ended, and how."""
    try:
        yield
    except SystemExit as ending:
        if ending.code in (None, 0):
            _finish()
        elif ending.code in (EXIT_INTERRUPTED, EXIT_RESTART):
            _leave(ending)
        else:
            _leave(RuntimeError(f"the program exited with {ending.code}"))
        raise
    except BaseException as error:
        _leave(error)
        raise
    _finish()


def _finish() -> None:
    with contextlib.suppress(ClusterError):  # A program that made no call has not needed one.
        own_loops.tell_if_untrained()
    _leave(None)


def _leave(error: BaseException | None) -> None:
    if script := sys.modules.get(
        "estrata.lifecycle.roles.script"
    ):  # Otherwise it has made no call.
        script.leave(error)


def _swap_call(training: Any) -> None:
    @functools.wraps(training.train_and_evaluate)
    def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any) -> Any:
        global _has_returned
        cluster = read_cluster()
        reports.print_once(NOTICE, to_launcher=cluster.role.is_chief)
        _require_ps(cluster)
        outcome = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
        if cluster.role.type == PS:
            _end_with_the_chief(cluster, Timing.for_folder(estimator.model_dir))
        _has_returned = True
        return outcome

    training.train_and_evaluate = train_and_evaluate


def _swap_methods(module: Any) -> None:
    """What stands in is imported at the first call, since TensorFlow is still loading now."""
    base = module.Estimator
    stock_train, stock_evaluate, stock_predict = base.train, base.evaluate, base.predict

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.lifecycle.evaluator import guards
        from estrata.lifecycle.roles import methods, script

        if nesting.is_nested() or own_loops.trains_itself(self, base):
            if self.config.task_type == EVALUATOR and not nesting.is_nested():
                script.exit_idle_role()
            return guards.train(functools.partial(stock_train, self), *arguments, **named)
        cluster = read_cluster()
        reports.print_once(METHODS_NOTICE, to_launcher=cluster.role.is_chief)
        _require_ps(cluster)
        methods.train(self, cluster, *arguments, **named)
        return self

    @functools.wraps(stock_evaluate)
    def evaluate(self: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.lifecycle.evaluator import guards
        from estrata.lifecycle.roles import methods

        if nesting.is_nested() or own_loops.has_own_server:
            own = methods.local(self)
            return guards.evaluate(functools.partial(stock_evaluate, own), own, *arguments, **named)
        cluster = read_cluster()
        metrics = methods.evaluate(self, cluster, *arguments, **named)
        handover.record_evaluation(self.config.model_dir, metrics)
        return metrics

    @functools.wraps(stock_predict)
    def predict(self: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.lifecycle.roles import methods

        return stock_predict(methods.local(self), *arguments, **named)

    base.train, base.evaluate, base.predict = train, evaluate, predict


def _swap_export(module: Any) -> None:
    """Every public way to export leads here."""
    stock = module.Estimator._export_all_saved_models

    @functools.wraps(stock)
    def export(self: Any, export_dir_base: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.lifecycle.roles import export_call

        call = functools.partial(stock, self, export_dir_base, *arguments, **named)
        if nesting.is_nested():
            return call()
        return export_call.export(call, export_dir_base, read_cluster())

    module.Estimator._export_all_saved_models = export


def _require_ps(cluster: Cluster) -> None:
    if _has_returned and cluster.uses_ps:
        raise ClusterError(
            "A ps never returns from the stock train_and_evaluate, so it cannot join a second "
            "call. Call estrata.train_and_evaluate instead, or run without a ps."
        )


def _normalise_before_each_config(run_config: Any) -> None:
    """The script may set `TF_CONFIG` itself, long after estrata was imported."""
    initialise = run_config.RunConfig.__init__

    @functools.wraps(initialise)
    def normalise_first(*arguments: Any, **named: Any) -> None:
        with contextlib.suppress(ClusterError):  # train_and_evaluate raises it.
            estrata.normalise_tf_config()
        initialise(*arguments, **named)

    run_config.RunConfig.__init__ = normalise_first


def _end_with_the_chief(cluster: Cluster, timing: Timing) -> NoReturn:
    """A stock ps serves until it is killed: it runs no `finally` block and no exit handler.

    The chief's later code may count on it, since a session on `config.master` needs every ps.
    """
    from estrata.lifecycle.roles import script

    host, _, port = cluster.address(Role(CHIEF)).rpartition(":")
    deadline = time.monotonic() + timing.wait
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            time.sleep(timing.heartbeat)
    script.exit_idle_role()
