"""The symbols of `tf.contrib`. Each file here is a namespace, and defines `NAMESPACE`."""

import importlib
import pkgutil

from estrata.compat.contrib.namespace import Namespace

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))

TOP = Namespace(
    absent={
        "autograph": "`tf.autograph`",
        "boosted_trees tensor_forest": "the `ydf` package",
        "cloud ffmpeg kafka": "the `tensorflow-io` package",
        "deprecated": "`tf.summary`",
        "gan": "the `tensorflow-gan` package",
        "graph_editor": "`tf.import_graph_def` with `input_map`",
        "linear_optimizer": "`tf.estimator.experimental.LinearSDCA`",
        "memory_stats": "`tf.config.experimental.get_memory_info`",
        "mixed_precision": "`tf.mixed_precision`",
        "model_pruning": "the `tensorflow-model-optimization` package",
        "tensorrt": "`tf.experimental.tensorrt`",
        "timeseries": "`sts` in the `tensorflow-probability` package",
    },
    otherwise="`tf.compat.v1`",
)


def namespace(name: str) -> Namespace:
    return importlib.import_module(f"{__name__}.{name}").NAMESPACE
