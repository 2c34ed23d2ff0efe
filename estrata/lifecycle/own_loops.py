"""A program that trains without Estimator's loop is left as it is, and is told so."""

import contextlib
import functools
import os
import sys
from typing import Any

import wrapt

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import is_chief, read_cluster
from estrata.lifecycle.coordination import nesting, reports
from estrata.lifecycle.coordination.journal import Journal

_LOOP = ("_train_model", "_train_model_default", "_train_with_estimator_spec")
_UNCHANGED = "so estrata has not changed how it trains, reads its input or restarts"
has_own_server = False
_has_told = False
_model_dirs: list[str] = []


def install() -> None:
    wrapt.register_post_import_hook(_watch_servers, "tensorflow.python.training.server_lib")
    wrapt.register_post_import_hook(_watch_sessions, "tensorflow.python.client.session")
    wrapt.register_post_import_hook(_note_folder, "tensorflow_estimator.python.estimator.estimator")


def _note_folder(module: Any) -> None:
    initialise = module.Estimator.__init__

    @functools.wraps(initialise)
    def noting(estimator: Any, *arguments: Any, **named: Any) -> None:
        initialise(estimator, *arguments, **named)
        _model_dirs[:] = _model_dirs or [estimator.config.model_dir]

    module.Estimator.__init__ = noting


def _tell(what: str) -> None:
    global _has_told
    _has_told = True
    message = f"{what}, {_UNCHANGED}."
    if len(read_cluster().trainers) > 1 and not has_own_server:
        message += " Every role ran the whole program."
    reports.print_once(message, to_launcher=is_chief())


def _watch_servers(server_lib: Any) -> None:
    initialise = server_lib.Server.__init__

    @functools.wraps(initialise)
    def noting(server: Any, *arguments: Any, **named: Any) -> None:
        global has_own_server
        initialise(server, *arguments, **named)
        if not nesting.is_nested() and _is_own_address(server.target):
            has_own_server = True
            _tell("The program starts TensorFlow's server itself")

    server_lib.Server.__init__ = noting


def _is_own_address(target: str | bytes) -> bool:
    """By its port, since a server names its host as it likes."""
    if not (target := os.fsdecode(target or "")):
        return False
    cluster = read_cluster()
    own = cluster.addresses.get(cluster.role.type, ())[cluster.role.index :][:1]
    return any(address.rpartition(":")[2] == target.rpartition(":")[2] for address in own)


def _watch_sessions(session: Any) -> None:
    initialise = session.BaseSession.__init__

    @functools.wraps(initialise)
    def checking(own: Any, target: Any = "", *arguments: Any, **named: Any) -> None:
        if not (nesting.is_nested() or has_own_server) and isinstance(target, str | bytes):
            _refuse_if_unserved(target)
        initialise(own, target, *arguments, **named)

    session.BaseSession.__init__ = checking


def _refuse_if_unserved(target: str | bytes) -> None:
    """TensorFlow would wait for ever."""
    if not _is_own_address(target):
        return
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


def trains_itself(estimator: Any, base: type) -> bool:
    """Whether a call of `train` must be left to the program's own loop or servers."""
    kind = type(estimator)
    if not all(getattr(kind, name) is getattr(base, name) for name in _LOOP):
        _tell(f"{kind.__name__} has its own copy of Estimator's training loop")
        return True
    return has_own_server


def tell_if_untrained() -> None:
    """When the program has ended."""
    if "tensorflow" in sys.modules and not (nesting.has_trained or _has_told):
        _tell("The program never called Estimator.train or train_and_evaluate")
        cluster = read_cluster()
        if _model_dirs and not cluster.role.is_chief:  # The chief may be waiting in such a call.
            with contextlib.suppress(OSError):
                Journal(_model_dirs[0], cluster.fingerprint).note_end_of(cluster.role)
