"""Restores the names under which TensorFlow 2.15 exposed Estimator."""

import functools
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from estrata.compat.importing import Aliases

_ESTIMATOR = "tensorflow_estimator.python.estimator"
_TPU_MODULES = ("error_handling", "tpu_config", "tpu_context", "tpu_estimator", "util")


def _api_modules() -> dict[str, str]:
    """Maps each root of a public API to its version: `tensorflow.compat.v1` is "v1".

    `tf.compat.v1` and `import tensorflow.compat.v1` load the same file twice, under two names.
    """
    modules = {"tensorflow": "v2", "tensorflow._api.v2": "v2"}
    for root, depth in itertools.product(list(modules), (1, 2)):
        for path in itertools.product(("v1", "v2"), repeat=depth):
            modules[root + "".join(f".compat.{version}" for version in path)] = path[-1]
    return modules


def install() -> None:
    aliases = {
        "tensorflow.python.estimator": _ESTIMATOR,
        "tensorflow.python.estimator.keras": f"{_ESTIMATOR}.keras_lib",
        f"{_ESTIMATOR}.keras": f"{_ESTIMATOR}.keras_lib",  # For `from … import keras`.
        **{f"tensorflow.python.tpu.{name}": f"{_ESTIMATOR}.tpu.{name}" for name in _TPU_MODULES},
    }
    for name, version in _api_modules().items():
        aliases[f"{name}.estimator"] = target = f"{_ESTIMATOR}.api._{version}.estimator"
        wrapt.register_post_import_hook(functools.partial(_bind_estimator, target), name)
        wrapt.register_post_import_hook(_bind_input_hook, f"{name}.data.experimental")
    wrapt.register_post_import_hook(
        _bind_input_hook, "tensorflow.python.data.experimental.ops.iterator_ops"
    )
    sys.meta_path.insert(0, Aliases(aliases))


def _bind_estimator(target: str, module: ModuleType) -> None:
    from tensorflow.python.util.lazy_loader import LazyLoader

    module = sys.modules[module.__name__]  # Some replace themselves with a wrapper as they load.
    vars(module)["estimator"] = LazyLoader("estimator", vars(module), target)


def _bind_input_hook(module: ModuleType) -> None:
    from estrata.compat.input_pipeline import CheckpointInputPipelineHook

    vars(sys.modules[module.__name__])["CheckpointInputPipelineHook"] = CheckpointInputPipelineHook


def allow_estimator_exports() -> None:
    """Registers Estimator's API with `tf_export` again, since Estimator's decorators need it."""
    from tensorflow.python.util import tf_export

    if hasattr(tf_export, "ESTIMATOR_API_NAME"):  # Already done, by an import that then failed.
        return
    tf_export.ESTIMATOR_API_NAME = "estimator"
    for table, suffix, getter in (
        (tf_export.API_ATTRS, "", "get_v2_names"),
        (tf_export.API_ATTRS_V1, "_v1", "get_v1_names"),
    ):
        table["estimator"] = attributes = table[tf_export.TENSORFLOW_API_NAME]._replace(
            names=f"_estimator_api_names{suffix}", constants=f"_estimator_api_constants{suffix}"
        )
        get_names = functools.partial(_all_names, getattr(tf_export, getter), attributes.names)
        setattr(tf_export, getter, get_names)


def _all_names(get_names: Callable[[Any], list[str]], attribute: str, symbol: Any) -> list[str]:
    return [*get_names(symbol), *getattr(symbol, "__dict__", {}).get(attribute, ())]
