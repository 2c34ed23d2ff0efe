"""The user's `RunConfig`, rebuilt for this process's place in the cluster."""

import json
from typing import Any

import tensorflow as tf

from estrata.cluster import CHIEF, EVALUATOR, Cluster
from estrata.coordination import paths
from estrata.process.environment import variables

_KEPT = (
    "model_dir",
    "tf_random_seed",
    "save_summary_steps",
    "save_checkpoints_steps",
    "save_checkpoints_secs",
    "keep_checkpoint_max",
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "device_fn",
    "protocol",
    "session_creation_timeout_secs",
    "checkpoint_save_graph_def",
)


def _rebuild(
    config: tf.estimator.RunConfig, tf_config: dict[str, Any], **changes: Any
) -> tf.estimator.RunConfig:
    # RunConfig learns its role from the environment and from nowhere else.
    with variables({"TF_CONFIG": json.dumps(tf_config)}):
        return tf.estimator.RunConfig(**{name: getattr(config, name) for name in _KEPT} | changes)


def _task(cluster: Cluster, config: tf.estimator.RunConfig) -> str:
    if started_a_server(config):
        resolver = config.train_distribute.cluster_resolver
        return f"/job:{resolver.task_type}/task:{resolver.task_id}"
    return f"/job:{cluster.role.type}/task:{cluster.role.index}"


def started_a_server(config: tf.estimator.RunConfig) -> bool:
    """A `MultiWorkerMirroredStrategy` made in eager mode takes the role's port for itself."""
    strategy = config.train_distribute
    return bool(strategy and getattr(strategy.extended, "_std_server_started", False))


def session_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.compat.v1.ConfigProto:
    proto = tf.compat.v1.ConfigProto()
    proto.CopyFrom(config.session_config)
    del proto.device_filters[:]
    if cluster.role.type != EVALUATOR and (cluster.uses_ps or cluster.uses_all_reduce):
        # A server has no caller's thread to run on, and aborts if it is asked to.
        proto.inter_op_parallelism_threads = max(proto.inter_op_parallelism_threads, 0)
        # Without filters a session waits for every task in the cluster, even ones that have left.
        proto.device_filters.append(_task(cluster, config))
        if cluster.uses_ps:
            proto.device_filters.append("/job:ps")
        elif not started_a_server(config):
            proto.experimental.collective_group_leader = f"/job:{CHIEF}/replica:0/task:0"
    return proto


def role_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """What the user's `model_fn` and `input_fn` are shown during training."""
    return _rebuild(config, cluster.tf_config(), session_config=session_config(config, cluster))


def training_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """What the training loop runs under. It saves no checkpoints, since estrata's hook does."""
    changes: dict[str, Any] = {
        "model_dir": paths.literal(config.model_dir),
        "session_config": session_config(config, cluster),
        "save_checkpoints_steps": None,
        "save_checkpoints_secs": None,
        # A worker that finds no variables fails at once, instead of sleeping for 30 s.
        "session_creation_timeout_secs": 1,
    }
    if cluster.uses_ps:
        return _rebuild(config, cluster.tf_config(), **changes)
    if not cluster.uses_all_reduce:
        return _rebuild(config, {}, train_distribute=config.train_distribute, **changes)
    # Each all-reduce trainer holds its own variables, so each creates them as a chief would.
    if not cluster.role.is_chief:
        changes |= {"save_summary_steps": None, "log_step_count_steps": None}
    master = f"{config.protocol or 'grpc'}://{cluster.address(cluster.role)}"
    return _rebuild(config, {"session_master": master}, **changes)


def evaluation_config(config: tf.estimator.RunConfig, cluster: Cluster) -> tf.estimator.RunConfig:
    """Evaluation and export run in this process, with no strategy and no cluster."""
    tf_config = cluster.tf_config() if cluster.role.type == EVALUATOR else {}
    proto = session_config(config, Cluster())
    model_dir = paths.literal(config.model_dir)
    return _rebuild(config, tf_config, model_dir=model_dir, session_config=proto)
