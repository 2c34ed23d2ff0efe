"""The symbols of `tf.contrib`. Each public `Namespace` in these files is a module, like `rnn`."""

from estrata.compat.contrib.namespace import Namespace
from estrata.compat.contrib.table import networks, operations, sequences, tools, training

NAMESPACES = {
    name: value
    for theme in (networks, operations, sequences, tools, training)
    for name, value in vars(theme).items()
    if isinstance(value, Namespace) and not name.startswith("_")
}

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
