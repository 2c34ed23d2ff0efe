"""contrib's distribution strategies, and its ways to choose a variable's parameter server."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.distribute import cross_device_ops as core


class MirroredStrategy(tf.distribute.MirroredStrategy):
    def __init__(
        self,
        devices: Sequence[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        auto_shard_dataset: bool = False,
        cross_tower_ops: Any = None,
        prefetch_on_device: bool | None = None,
    ) -> None:
        """`auto_shard_dataset` and `prefetch_on_device` change nothing on one machine."""
        counts = [count for count in (num_gpus, num_gpus_per_worker) if count is not None]
        if len(counts) + (devices is not None) > 1:
            raise ValueError("Give only one of devices, num_gpus and num_gpus_per_worker.")
        if counts:
            devices = [f"/device:GPU:{i}" for i in range(counts[0])] or ["/device:CPU:0"]
        super().__init__(devices, cross_device_ops or cross_tower_ops)


def _cluster_resolver(gpus: int) -> Any:
    resolvers = tf.distribute.cluster_resolver
    resolver = resolvers.TFConfigClusterResolver()
    return resolvers.SimpleClusterResolver(
        resolver.cluster_spec(),
        task_type=resolver.task_type,
        task_id=resolver.task_id,
        num_accelerators={"GPU": gpus},
        rpc_layer=resolver.rpc_layer,
    )


class CollectiveAllReduceStrategy(tf.distribute.experimental.MultiWorkerMirroredStrategy):
    def __init__(
        self,
        num_gpus_per_worker: int = 0,
        communication: Any = tf.distribute.experimental.CollectiveCommunication.AUTO,
    ) -> None:
        super().__init__(communication, _cluster_resolver(num_gpus_per_worker))


class ParameterServerStrategy(tf.distribute.experimental.ParameterServerStrategy):
    def __init__(self, num_gpus_per_worker: int = 0) -> None:
        super().__init__(_cluster_resolver(num_gpus_per_worker))


class AllReduceCrossDeviceOps(core.AllReduceCrossDeviceOps):
    def __init__(
        self,
        all_reduce_alg: str = "nccl",
        num_packs: int = 1,
        agg_small_grads_max_bytes: int = 0,
        agg_small_grads_max_group: int = 10,
    ) -> None:
        """Ignores the `agg_small_grads` settings, which affected only speed and are now gone."""
        super().__init__(all_reduce_alg, num_packs)


class RandomStrategy:
    """Chooses a server by a hash of the variable's name, so that every worker agrees."""

    def __init__(self, num_ps_tasks: int, seed: int = 0) -> None:
        self._count, self._seed = num_ps_tasks, seed

    def __call__(self, op: tf.Operation) -> int:
        digest = hashlib.md5(f"{op.name}_{self._seed}".encode(), usedforsecurity=False).digest()
        return int.from_bytes(digest, "big") % self._count


class GreedyLoadBalancingStrategy:
    """Chooses the server with the least load so far."""

    def __init__(self, num_tasks: int, load_fn: Callable[[tf.Operation], float]) -> None:
        self._loads, self._load_fn = [0.0] * num_tasks, load_fn

    def __call__(self, op: tf.Operation) -> int:
        lightest = self._loads.index(min(self._loads))
        self._loads[lightest] += self._load_fn(op)
        return lightest


def byte_size_load_fn(op: tf.Operation) -> int:
    if len(op.outputs) != 1:
        raise ValueError(f"{op.name} has {len(op.outputs)} outputs, and a variable has one.")
    dtype, shape = op.outputs[0].dtype, op.outputs[0].shape
    if dtype == tf.resource:
        dtype, shape = op.get_attr("dtype"), tf.TensorShape(op.get_attr("shape"))
    elif not shape.is_fully_defined():
        shape = tf.TensorShape(op.get_attr("shape"))
    shape.assert_is_fully_defined()
    return dtype.size * shape.num_elements()
