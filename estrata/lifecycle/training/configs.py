"""Copies of the user's `RunConfig`, adapted to this process's role in the cluster."""

import functools
import os
import re
import tempfile
from typing import Any

import tensorflow as tf

from estrata.errors import ClusterError
from estrata.lifecycle.cluster import EVALUATOR, Cluster, split_address
from estrata.lifecycle.coordination import paths
from estrata.lifecycle.coordination.presence import process_start_time
from estrata.lifecycle.training.server import is_loopback


def _copy_with(
    config: tf.estimator.RunConfig, tf_config: dict[str, Any], **changes: Any
) -> tf.estimator.RunConfig:
    """Copies a config with a new role and no strategy, keeping its class and extra attributes."""
    strategies = ["train_distribute", "eval_distribute", "experimental_distribute"]
    changed = config.replace(**dict.fromkeys(strategies) | changes)
    if tf_config or config.cluster_spec or config.task_type == EVALUATOR:
        # RunConfig has no public way to be told its role.
        changed._init_distributed_setting_from_environment_var(tf_config)
    changed._distribute_coordinator_mode = None
    return changed


@functools.cache  # The answer is reliable only before the folder is used.
def is_private_folder(model_dir: str) -> bool:
    """Whether the Estimator was given no `model_dir`, and made one that no other role knows."""
    parent, name = os.path.split(model_dir)
    is_temporary = parent == tempfile.gettempdir() and re.fullmatch(r"tmp[a-z0-9_]{8}", name)
    if not (is_temporary and os.path.isdir(model_dir)):
        return False
    # A folder that is older than this process may be a shared one.
    is_new = os.path.getmtime(model_dir) > process_start_time()
    return is_new and set(os.listdir(model_dir)) <= {"keras"}  # From model_to_estimator.


def require_shared_folder(config: tf.estimator.RunConfig, cluster: Cluster) -> None:
    has_peers = cluster.uses_ps or cluster.uses_all_reduce or cluster.role.type == EVALUATOR
    if has_peers and is_private_folder(config.model_dir):
        raise ClusterError(
            f"The model_dir of {cluster.role} is {config.model_dir}, a temporary folder that only "
            "this process knows. Give the Estimator a model_dir that is the same for every role."
        )


def started_a_server(config: tf.estimator.RunConfig) -> bool:
    """Whether a `MultiWorkerMirroredStrategy`, made in eager mode, has taken the role's port."""
    strategy = config.train_distribute
    return bool(strategy and getattr(strategy.extended, "_std_server_started", False))


def session_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.compat.v1.ConfigProto:
    proto = tf.compat.v1.ConfigProto()
    proto.CopyFrom(config.session_config)
    del proto.device_filters[:]
    if cluster.role.type != EVALUATOR and cluster.uses_ps:
        # A negative value means "use the caller's thread", which aborts a server.
        proto.inter_op_parallelism_threads = max(proto.inter_op_parallelism_threads, 0)
        # Without filters a session waits for every task in the cluster, even ones that have left.
        role = cluster.role
        proto.device_filters.extend([f"/job:{role.type}/task:{role.index}", "/job:ps"])
    if cluster.role.type != EVALUATOR and (cluster.uses_ps or cluster.uses_all_reduce):
        host, _ = split_address(cluster.address(cluster.role))
        # On one machine, an idle thread that spins takes a core from the role that it waits for.
        proto.experimental.disable_thread_spinning |= is_loopback(host)
    return proto


def role_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """The config that the user's `model_fn` and `input_fn` receive during training."""
    if not cluster.addresses and not config.cluster_spec:
        return config
    return _copy_with(config, cluster.tf_config(), session_config=session_config(config, cluster))


def standalone_config(config: tf.estimator.RunConfig) -> tf.estimator.RunConfig:
    return _copy_with(config, {})


def local_config(config: tf.estimator.RunConfig) -> tf.estimator.RunConfig:
    """A config that keeps the role, for the `model_fn` to see, but connects to no server."""
    local = config.replace(session_config=session_config(config, Cluster()))
    local._master = local._evaluation_master = ""
    local._distribute_coordinator_mode = None
    return local


def training_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """The config of the training loop. It saves no checkpoints, since estrata's hook does."""
    changes: dict[str, Any] = {
        "model_dir": paths.literal(config.model_dir),
        "session_config": session_config(config, cluster),
        "save_checkpoints_steps": None,
        "save_checkpoints_secs": None,
        # A worker that finds no variables fails at once, instead of sleeping for 30 s.
        "session_creation_timeout_secs": 1,
    }
    if cluster.uses_ps:
        return _copy_with(config, cluster.tf_config(), **changes)
    if not cluster.uses_all_reduce:
        return _copy_with(config, {}, train_distribute=config.train_distribute, **changes)
    # Each all-reduce trainer holds its own variables, so each creates them as a chief would.
    if not cluster.role.is_chief:
        changes |= {"save_summary_steps": None, "log_step_count_steps": None}
    return _copy_with(config, {}, **changes)


def evaluation_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """Evaluation and export run in this process, with no strategy and no cluster."""
    tf_config = cluster.tf_config() if cluster.role.type == EVALUATOR else {}
    proto = session_config(config, Cluster())
    model_dir = paths.literal(config.model_dir)
    return _copy_with(config, tf_config, model_dir=model_dir, session_config=proto)
