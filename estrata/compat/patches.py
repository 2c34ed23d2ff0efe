"""Patches to TensorFlow. Each function receives the module to patch, just after its import."""

import functools
from typing import Any


def accept_pandas_strings(feeding_functions: Any) -> None:
    """Makes `pandas_input_fn` work on pandas 3, whose string dtype TensorFlow does not know."""
    enqueue = feeding_functions._enqueue_data

    @functools.wraps(enqueue)
    def enqueue_as_objects(data: Any, *arguments: Any, **keywords: Any) -> Any:
        if feeding_functions.HAS_PANDAS and isinstance(data, feeding_functions.pd.DataFrame):
            string_dtype = feeding_functions.pd.StringDtype
            names = [name for name, dtype in data.dtypes.items() if isinstance(dtype, string_dtype)]
            if names:
                data = data.astype(dict.fromkeys(names, object))
            if isinstance(data.index.dtype, string_dtype):
                data = data.set_axis(data.index.astype(object))
        return enqueue(data, *arguments, **keywords)

    feeding_functions._enqueue_data = enqueue_as_objects


def reduce_on_one_device_without_gpus(mirrored_strategy: Any) -> None:
    """Lets a `MirroredStrategy` over missing GPUs run on the CPU, where all-reduce would hang."""
    extended = mirrored_strategy.MirroredExtended
    initialise = extended.__init__

    @functools.wraps(initialise)
    def patched_init(
        self: Any, container_strategy: Any, devices: Any = None, cross_device_ops: Any = None
    ) -> None:
        import tensorflow as tf

        gpu_count = sum("GPU" in str(device).upper() for device in devices or ())
        if gpu_count and gpu_count > len(tf.config.get_visible_devices("GPU")):
            cross_device_ops = tf.distribute.ReductionToOneDevice()
        initialise(self, container_strategy, devices, cross_device_ops)

    extended.__init__ = patched_init


def keep_py_funcs_on_the_outermost_graph(script_ops: Any) -> None:
    """Records a graph's Python functions on the outermost graph, as TensorFlow 2.15 did.

    Newer versions record each on the inner function's graph, such as that of a `Dataset.map`.
    estrata would not find it there when it looks for the data that an input holds.
    """
    if not (add_py_func := getattr(script_ops, "_internal_py_func", None)):
        return  # Let TensorFlow load. `versions.check` reports the missing name.

    @functools.wraps(add_py_func)
    def add_and_record(*arguments: Any, **keywords: Any) -> Any:
        import tensorflow as tf

        result = add_py_func(*arguments, **keywords)
        # The eager context's graph is never freed, so functions recorded there would leak.
        if not tf.compat.v1.executing_eagerly_outside_functions():
            graph = inner = tf.compat.v1.get_default_graph()
            while hasattr(graph, "outer_graph"):
                graph = graph.outer_graph
            if graph is not inner:
                newest = getattr(inner, "_py_funcs_used_in_graph", [])[-1:]
                earlier = getattr(graph, "_py_funcs_used_in_graph", [])
                graph._py_funcs_used_in_graph = earlier + newest
        return result

    script_ops._internal_py_func = add_and_record
