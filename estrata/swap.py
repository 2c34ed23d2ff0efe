"""Puts estrata's calls in the stock ones' place, for a script that is not edited."""

import contextlib
import functools
import logging
import os
import socket
import sys
import time
from typing import Any, NoReturn

import wrapt

import estrata
from estrata import handover, storage
from estrata.cluster import CHIEF, EVALUATOR, PS, Cluster, Role, read_cluster
from estrata.coordination import reports
from estrata.coordination.presence import Timing
from estrata.errors import ClusterError

NOTICE = "Swapped tf.estimator.train_and_evaluate for estrata's."


def install() -> None:
    """Waits for the script to import TensorFlow, which reads the environment as it loads."""
    # Every public spelling of the call is copied from this module, once it has loaded.
    wrapt.register_post_import_hook(_swap_call, "tensorflow_estimator.python.estimator.training")
    wrapt.register_post_import_hook(
        _normalise_before_each_config, "tensorflow_estimator.python.estimator.run_config"
    )
    wrapt.register_post_import_hook(
        _swap_methods, "tensorflow_estimator.python.estimator.estimator"
    )
    if os.environ.get(handover.MODEL_DIR):
        wrapt.register_post_import_hook(
            handover.note_own_exports, "tensorflow_estimator.python.estimator.estimator"
        )


def _swap_call(training: Any) -> None:
    has_returned = False

    @functools.wraps(training.train_and_evaluate)
    def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any) -> Any:
        nonlocal has_returned
        _announce()
        cluster = read_cluster()
        if has_returned and cluster.uses_ps:
            raise ClusterError(
                "A ps never returns from the stock train_and_evaluate, so it cannot join a second "
                "call. Call estrata.train_and_evaluate instead, or run without a ps."
            )
        outcome = estrata.train_and_evaluate(estimator, train_spec, eval_spec)
        if cluster.role.type == PS:
            _end_with_the_chief(cluster, Timing.for_folder(estimator.model_dir))
        _keep_later_exports_apart(cluster)
        has_returned = True
        return outcome

    training.train_and_evaluate = train_and_evaluate


def _swap_methods(module: Any) -> None:
    """`guards` is imported at the first call, since TensorFlow is still loading now."""
    stock_train, stock_evaluate = module.Estimator.train, module.Estimator.evaluate

    @functools.wraps(stock_train)
    def train(self: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.evaluation import guards

        return guards.train(functools.partial(stock_train, self), *arguments, **named)

    @functools.wraps(stock_evaluate)
    def evaluate(self: Any, *arguments: Any, **named: Any) -> Any:
        from estrata.evaluation import guards

        return guards.evaluate(functools.partial(stock_evaluate, self), self, *arguments, **named)

    module.Estimator.train, module.Estimator.evaluate = train, evaluate


def _keep_later_exports_apart(cluster: Cluster) -> None:
    """Many scripts export after the call, in every role, and an export is named by its second.

    Unlike stock's, these roles return together. So each names its exports by seconds of its own.
    """
    from tensorflow_estimator.python.estimator.export import export_lib

    roles = [*cluster.trainers, Role(EVALUATOR)]

    def own_export_dir(base: str | bytes) -> bytes:
        second = int(time.time())
        second += (roles.index(cluster.role) - second) % len(roles)
        while storage.exists(path := os.path.join(os.fsdecode(base), str(second))):
            second += len(roles)
        return os.fsencode(path)

    if cluster.addresses:
        export_lib.get_timestamped_export_dir = own_export_dir


def _normalise_before_each_config(run_config: Any) -> None:
    """The script may set `TF_CONFIG` itself, long after estrata was imported."""
    initialise = run_config.RunConfig.__init__

    @functools.wraps(initialise)
    def normalise_first(*arguments: Any, **named: Any) -> None:
        with contextlib.suppress(ClusterError):  # train_and_evaluate raises it.
            estrata.normalise_tf_config()
        initialise(*arguments, **named)

    run_config.RunConfig.__init__ = normalise_first


@functools.cache
def _announce() -> None:
    print(f"estrata: {NOTICE}", file=sys.stderr, flush=True)
    if estrata.is_chief():
        reports.notify(NOTICE)


def _end_with_the_chief(cluster: Cluster, timing: Timing) -> NoReturn:
    """A stock ps serves until it is killed: it runs no `finally` block and no exit handler.

    The chief's later code may count on it, since `Estimator.predict` connects to every ps.
    """
    host, _, port = cluster.address(Role(CHIEF)).rpartition(":")
    deadline = time.monotonic() + timing.wait
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            time.sleep(timing.beat)
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
