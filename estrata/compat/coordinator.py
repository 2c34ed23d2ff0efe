"""Replaces `tensorflow.python.distribute.estimator_training`, which TensorFlow has deleted.

The original `tf.estimator` calls these five public functions to run a strategy on a cluster,
through TensorFlow's distribute coordinator. estrata's own life cycle needs only `init_run_config`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_coordinator, distribute_coordinator_context

# Either one client drives a cluster of bare servers, or every task runs the program.
_ONE_CLIENT = distribute_coordinator.CoordinatorMode.STANDALONE_CLIENT
_EVERY_TASK = distribute_coordinator.CoordinatorMode.INDEPENDENT_WORKER


def init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Completes the construction of a `RunConfig` that has a strategy."""
    experimental = config._experimental_distribute
    for name in ("train_distribute", "eval_distribute"):
        if strategy := getattr(experimental, name, None):
            if getattr(config, name):
                raise ValueError(f"Set `{name}` or `experimental_distribute.{name}`, not both.")
            setattr(config, f"_{name}", strategy)

    cluster = tf.train.ClusterSpec(tf_config.get("cluster", {}))
    remote = getattr(experimental, "remote_cluster", None)
    if config.train_distribute and remote:
        if cluster:
            raise ValueError(
                "Give a cluster in TF_CONFIG or `experimental_distribute.remote_cluster`, not both."
            )
        mode, cluster = _ONE_CLIENT, remote
    elif config.train_distribute and cluster and "master" not in cluster.jobs:
        mode = _EVERY_TASK
    else:
        mode = None

    config._distribute_coordinator_mode = mode
    # Under a coordinator, the config has no role until `_copy_for_task` gives it one.
    config._init_distributed_setting_from_environment_var({} if mode else tf_config)
    if mode:
        config._cluster_spec = cluster
    else:
        config._maybe_overwrite_session_config_for_distributed_training()


def should_run_distribute_coordinator(config: Any) -> bool:
    mode = getattr(config, "_distribute_coordinator_mode", None)
    return mode in (_ONE_CLIENT, _EVERY_TASK) and bool(config.cluster_spec)


def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any, executor_cls: type) -> None:
    config = estimator.config
    mode = config._distribute_coordinator_mode

    def train(strategy: Any) -> None:
        task_estimator = _copy_for_task(estimator, "train", strategy)
        # One client has a thread for each worker, and a hook cannot serve several graphs.
        hooks = train_spec.hooks if mode == _EVERY_TASK or task_estimator.config.is_chief else []
        task_estimator.train(train_spec.input_fn, list(hooks), max_steps=train_spec.max_steps)

    def evaluate(strategy: Any) -> None:
        task_estimator = _copy_for_task(estimator, "eval", strategy)
        executor_cls(task_estimator, train_spec, eval_spec)._start_continuous_evaluation()

    distribute_coordinator.run_distribute_coordinator(
        train,
        config.train_distribute,
        evaluate,
        config.eval_distribute,
        mode=mode,
        cluster_spec=config.cluster_spec if mode == _ONE_CLIENT else None,
        session_config=config.session_config,
    )


def estimator_train(estimator: Any, train_distributed_fn: Callable, hooks: Sequence) -> Any:
    return _run_from_one_client(estimator, "train", train_distributed_fn, hooks)


def estimator_evaluate(estimator: Any, evaluate_distributed_fn: Callable, hooks: Sequence) -> Any:
    return _run_from_one_client(estimator, "eval", evaluate_distributed_fn, hooks)


def _run_from_one_client(estimator: Any, phase: str, function: Callable, hooks: Sequence) -> Any:
    config = estimator.config
    strategy = getattr(config, f"{phase}_distribute")
    cluster = tf.train.ClusterSpec(config.cluster_spec)
    if (
        config._distribute_coordinator_mode != _ONE_CLIENT
        or "evaluator" in cluster.jobs
        or strategy.extended.experimental_between_graph
    ):
        raise ValueError(
            f"With {type(strategy).__name__} on this cluster, call train_and_evaluate. train() and "
            "evaluate() need a `remote_cluster` (STANDALONE_CLIENT mode) with no evaluator, and a "
            "strategy that builds one graph."
        )

    def run(strategy: Any) -> Any:
        task_estimator = _copy_for_task(estimator, phase, strategy)
        return function(task_estimator, strategy, hooks if task_estimator.config.is_chief else [])

    return distribute_coordinator.run_distribute_coordinator(
        run, strategy, mode=_ONE_CLIENT, cluster_spec=cluster, session_config=config.session_config
    )


def _copy_for_task(estimator: Any, phase: str, strategy: Any) -> Any:
    """Copies the Estimator, with the role that the coordinator gave this thread in its config."""
    task = distribute_coordinator_context.get_current_worker_context()
    task_estimator = copy.deepcopy(estimator)
    config = task_estimator._config
    setattr(task_estimator, f"_{phase}_distribution", strategy)
    setattr(config, f"_{phase}_distribute", strategy)
    config._distribute_coordinator_mode = None  # Keeps the copy from starting another coordinator.
    config._service = None
    config._task_type, config._task_id = task.task_type, task.task_id
    config._master = config._evaluation_master = task.master_target
    config._is_chief = task.is_chief

    is_evaluator = task.task_type == "evaluator"
    config._cluster_spec = tf.train.ClusterSpec({}) if is_evaluator else task.cluster_spec
    jobs = config._cluster_spec.as_dict() if config._cluster_spec else {}
    trainers = len(jobs.get("chief", ())) + len(jobs.get("worker", ()))
    config._num_ps_replicas = len(jobs.get("ps", ()))
    config._num_worker_replicas = trainers if jobs or is_evaluator else 1
    config._global_id_in_cluster = None if is_evaluator else _global_id(jobs, task)
    return task_estimator


def _global_id(jobs: dict[str, Sequence], task: Any) -> int:
    """Numbers the tasks: the chief first, parameter servers last, and the rest by job name."""
    if task.task_type not in jobs:
        return 0
    order = sorted(jobs, key=lambda job: (job != "chief", job == "ps", job))
    return sum(len(jobs[job]) for job in order[: order.index(task.task_type)]) + task.task_id
