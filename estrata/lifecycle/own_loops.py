"""Detects a program that trains without Estimator's loop, and says that estrata leaves it alone."""

import contextlib
import os
import sys
from typing import Any

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import is_chief, read_cluster
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.coordination.journal import Journal
from estrata.process.patching import wrap_on_import

_ESTIMATOR = "tensorflow_estimator.python.estimator.estimator"
_LOOP_METHODS = ("_train_model", "_train_model_default", "_train_with_estimator_spec")
_UNCHANGED = "so estrata has not changed how it trains, reads its input or restarts"
has_own_server = False
_has_warned = False
_model_dirs: list[str] = []


def install() -> None:
    wrap_on_import("tensorflow.python.training.server_lib", "Server.__init__", _init_server)
    wrap_on_import("tensorflow.python.client.session", "BaseSession.__init__", _init_session)
    wrap_on_import(_ESTIMATOR, "Estimator.__init__", _init_estimator)


def _init_estimator(original: Any, estimator: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(estimator, *arguments, **keywords)
    _model_dirs[:] = _model_dirs or [estimator.config.model_dir]


def _warn(what: str) -> None:
    global _has_warned
    _has_warned = True
    message = f"{what}, {_UNCHANGED}."
    if len(read_cluster().trainers) > 1 and not has_own_server:
        message += " Every role ran the whole program."
    reports.print_once(message, to_launcher=is_chief())


def _init_server(original: Any, server: Any, *arguments: Any, **keywords: Any) -> None:
    global has_own_server
    original(server, *arguments, **keywords)
    if not nesting.is_nested() and _is_own_address(server.target):
        has_own_server = True
        _warn("The program starts TensorFlow's server itself")


def _is_own_address(target: object) -> bool:
    """Whether a target is this role's address. Only ports are compared: host names vary."""
    if not isinstance(target, str | bytes) or not target:
        return False
    cluster, port = read_cluster(), os.fsdecode(target).rpartition(":")[2]
    role_addresses = cluster.addresses.get(cluster.role.type, ())[cluster.role.index :][:1]
    return any(address.rpartition(":")[2] == port for address in role_addresses)


def _init_session(original: Any, self: Any, target: Any = "", *others: Any, **named: Any) -> None:
    if not (nesting.is_nested() or has_own_server) and _is_own_address(target):
        _require_server(target)
    original(self, target, *others, **named)


def _require_server(target: str | bytes) -> None:
    """Raises if this role has started no server, since a session on its address would hang."""
    from tensorflow.python.eager import context

    from estrata.lifecycle.training import server

    # A MultiWorkerMirroredStrategy starts a server in the eager context.
    if not (server.is_started() or context.context()._collective_ops_server_def):
        raise ClusterError(
            f"The program opens a session on {os.fsdecode(target)}, but has started no server. "
            "estrata joins the roles only in Estimator.train and train_and_evaluate, and leaves a "
            "loop of the program's own as it is. Call one of those, start a tf.distribute.Server "
            "in every role, or run one process with `python -m estrata`."
        )


def has_own_loop(estimator: Any) -> bool:
    """Whether the program has its own training loop or server, so `train` is left unchanged."""
    estimator_class, base = type(estimator), sys.modules[_ESTIMATOR].Estimator
    if not all(getattr(estimator_class, name) is getattr(base, name) for name in _LOOP_METHODS):
        _warn(f"{estimator_class.__name__} has its own copy of Estimator's training loop")
        return True
    return has_own_server


def warn_if_never_trained() -> None:
    """Called when the program has ended."""
    if "tensorflow" in sys.modules and not (nesting.has_trained or _has_warned):
        _warn("The program never called Estimator.train or train_and_evaluate")
        cluster = read_cluster()
        # The chief may be waiting for this role to call train().
        if _model_dirs and not cluster.role.is_chief:
            with contextlib.suppress(OSError):
                Journal(_model_dirs[0], cluster.fingerprint).record_end_of(cluster.role)
