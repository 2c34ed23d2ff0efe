"""Lets a `MirroredStrategy` over missing GPUs run on the CPU, as it did in TensorFlow 1."""

import functools
from typing import Any


def reduce_on_one_device_without_gpus(mirrored_strategy: Any) -> None:
    """Avoids all-reduce between replicas that share the CPU, where it would hang."""
    extended = mirrored_strategy.MirroredExtended
    initialise = extended.__init__

    @functools.wraps(initialise)
    def patched_init(
        self: Any, container_strategy: Any, devices: Any = None, cross_device_ops: Any = None
    ) -> None:
        import tensorflow as tf

        gpus = sum("GPU" in str(device).upper() for device in devices or ())
        if gpus and gpus > len(tf.config.get_visible_devices("GPU")):
            cross_device_ops = tf.distribute.ReductionToOneDevice()
        initialise(self, container_strategy, devices, cross_device_ops)

    extended.__init__ = patched_init
