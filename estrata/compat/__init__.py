"""Provides `tf.estimator` on any TensorFlow. All differences between versions are handled here.

Nothing here imports TensorFlow before the program does, because TensorFlow reads its environment
variables as it loads.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator

import wrapt

from estrata.compat import api, early_logs, importing, keras2, versions
from estrata.compat.tf1 import hint

# Modules that Estimator imports and TensorFlow has deleted, with their replacements.
_REPLACED = {
    "tensorflow.python.distribute.estimator_training": "estrata.compat.coordinator",
    "tensorflow.python.tpu.session_support": "estrata.compat.tpu",
    "tensorflow.python.tpu.tpu_embedding": "estrata.compat.tpu",
    "tensorflow.python.tpu.tpu_embedding_gradient": "estrata.compat.tpu",
}


def install() -> None:
    """Installs the import hooks in this process, whether or not TensorFlow is imported yet."""
    needs_restoring = _has_dropped_estimator()
    if needs_restoring:
        keras2.install()
        api.install()
        sys.meta_path.append(importing.Aliases(_REPLACED))  # Last, so TensorFlow's own come first.
        sys.meta_path.insert(
            0, importing.ImportWrapper(early_logs.MODULES, early_logs.filter_notices)
        )
        wrapt.register_post_import_hook(
            "estrata.compat.patches:keep_py_funcs_on_the_outermost_graph",
            "tensorflow.python.ops.script_ops",
        )

    @contextlib.contextmanager
    def importing_estimator() -> Iterator[None]:
        versions.check()
        if needs_restoring:
            keras2.check()
            api.allow_estimator_exports()
        with versions.explaining_import_errors():
            yield

    sys.meta_path.insert(0, importing.ImportWrapper(["tensorflow_estimator"], importing_estimator))
    wrapt.register_post_import_hook(
        "estrata.compat.patches:accept_pandas_strings",
        "tensorflow_estimator.python.estimator.inputs.queues.feeding_functions",
    )
    wrapt.register_post_import_hook(
        "estrata.compat.patches:reduce_on_one_device_without_gpus",
        "tensorflow.python.distribute.mirrored_strategy",
    )
    hint.install()


def _has_dropped_estimator() -> bool:
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        return False
    return not os.path.isdir(os.path.join(os.path.dirname(spec.origin), "python", "estimator"))
