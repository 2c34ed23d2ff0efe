"""A `MirroredStrategy` over GPUs that the machine lacks, which TensorFlow 1 ran on the CPU."""

import functools
from typing import Any


def reduce_on_one_device_without_gpus(mirrored_strategy: Any) -> None:
    """Replicas without their GPU share the CPU, where an all-reduce would wait for ever."""
    extended = mirrored_strategy.MirroredExtended
    initialise = extended.__init__

    @functools.wraps(initialise)
    def checking(
        self: Any, container_strategy: Any, devices: Any = None, cross_device_ops: Any = None
    ) -> None:
        import tensorflow as tf

        gpus = sum("GPU" in str(device).upper() for device in devices or ())
        if gpus and gpus > len(tf.config.get_visible_devices("GPU")):
            cross_device_ops = tf.distribute.ReductionToOneDevice()
        initialise(self, container_strategy, devices, cross_device_ops)

    extended.__init__ = checking
