"""Private modules and names that TensorFlow 1 programs import, and that have since moved."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import wrapt

from estrata.compat.importing import Aliases

_PYTHON = "tensorflow.python"
_TRACKING = {
    "graph_view": f"{_PYTHON}.checkpoint.graph_view",
    "tracking": f"{_PYTHON}.trackable.autotrackable",
    "util": f"{_PYTHON}.checkpoint.checkpoint",
}
# Aliases of packages, which cover their submodules too.
PACKAGES = {
    "tensorflow.examples": "estrata.compat.tf1.examples",
    f"{_PYTHON}.training.tracking": f"{_PYTHON}.trackable",
    **{f"{_PYTHON}.training.tracking.{name}": location for name, location in _TRACKING.items()},
}
MODULES = {
    f"{_PYTHON}.distribute.distribution_strategy_context": f"{_PYTHON}.distribute.distribute_lib",
    f"{_PYTHON}.feature_column.dense_features": "keras.src.feature_column.dense_features",
    f"{_PYTHON}.training.distribution_strategy_context": f"{_PYTHON}.distribute.distribute_lib",
    f"{_PYTHON}.training.training_ops": f"{_PYTHON}.ops.gen_training_ops",
    f"{_PYTHON}.util.deprecation_wrapper": f"{_PYTHON}.util.module_wrapper",
}


def _now_in(location: str, *names: str) -> dict[str, str]:
    """Maps names to a module under `tensorflow.python`, or to a public path starting with `tf`."""
    is_public = location.partition(".")[0] == "tf"
    prefix = f"tensorflow:compat.v1{location[2:]}." if is_public else f"{_PYTHON}.{location}:"
    return {name: prefix + name for name in names}


_FEATURE_COLUMN = _now_in("feature_column.feature_column_v2_types", "FeatureColumn")
_FREEZING = _now_in("tf.graph_util", "convert_variables_to_constants")
_SEQUENCE_FEATURES = _now_in("tf.keras.experimental", "SequenceFeatures")
_BATCH_NORM = _now_in("tf.layers", "BatchNormalization", "batch_normalization")
# For each module under `tensorflow.python`: the names that have left it, and their new locations.
NAMES = {
    "data.ops.dataset_ops": _now_in("tf.data", "Options"),
    "data.util.nest": {"is_sequence": f"{_PYTHON}.data.util.nest:is_nested"},
    "eager.tape": _now_in("eager.record", "record_operation", "stop_recording"),
    "feature_column.feature_column_lib": {
        **_FEATURE_COLUMN,
        **_SEQUENCE_FEATURES,
        **_now_in("tf.keras.layers", "DenseFeatures"),
    },
    "feature_column.feature_column_v2": _FEATURE_COLUMN,
    "feature_column.sequence_feature_column": _SEQUENCE_FEATURES,
    "framework.graph_util": _FREEZING,
    "framework.graph_util_impl": _FREEZING,
    "framework.ops": {
        **_now_in("tf", "Tensor", "IndexedSlices", "register_tensor_conversion_function"),
        **_now_in("framework.stack", "default_session"),
        **_now_in(
            "framework.indexed_slices",
            "IndexedSlicesValue",
            "convert_n_to_tensor_or_indexed_slices",
            "convert_to_tensor_or_indexed_slices",
            "internal_convert_n_to_tensor_or_indexed_slices",
            "internal_convert_to_tensor_or_indexed_slices",
        ),
        **_now_in("framework.tensor_conversion", "convert_to_tensor_v2"),
    },
    "framework.tensor_shape": {
        name: f"{__name__}:_{name}_shape" for name in ("scalar", "vector", "matrix")
    },
    "framework.tensor_util": _now_in("ops.shape_util", "maybe_set_static_shape", "shape_tensor"),
    "layers.layers": {**_BATCH_NORM, **_now_in("tf.layers", "InputSpec")},
    # TensorFlow's own aliases for these point to a module that tf-keras lacks.
    "layers.normalization": {
        **_BATCH_NORM,
        "BatchNorm": _BATCH_NORM["BatchNormalization"],
        "batch_norm": _BATCH_NORM["batch_normalization"],
    },
    "ops.array_ops": _now_in("tf", "stack", "unstack"),
    "ops.control_flow_ops": _now_in("tf", "Assert", "case", "cond", "switch_case", "while_loop"),
    "ops.nn": _now_in("tf.nn", "bidirectional_dynamic_rnn", "dynamic_rnn", "raw_rnn", "static_rnn"),
    "ops.random_ops": _now_in("tf", "random_crop"),
    "ops.resource_variable_ops": _now_in("ops.ref_variable", "_from_proto_fn", "_to_proto_fn"),
    "ops.standard_ops": _now_in("tf", "random_crop", "stack", "unstack"),
    "ops.variable_scope": {"variable": f"{_PYTHON}.ops.variable_v1:VariableV1"},
    "ops.variables": {
        **_now_in("tf", "is_variable_initialized"),
        **_now_in("ops.ref_variable", "RefVariable"),
        **_now_in("ops.variable_v1", "VariableV1"),
    },
    "pywrap_tensorflow": _now_in("tf.train", "NewCheckpointReader"),
    "saved_model.utils_impl": _now_in(
        "saved_model.path_helpers", "get_assets_dir", "get_variables_dir", "get_variables_path"
    ),
    "util.nest": {"is_sequence": f"{_PYTHON}.util.nest:is_nested"},
}


def install() -> None:
    sys.meta_path.insert(0, Aliases(PACKAGES))
    sys.meta_path.append(Aliases(MODULES))  # Last, so that a real module of that name wins.
    for module, locations in NAMES.items():
        wrapt.register_post_import_hook(
            functools.partial(add_missing_names, locations), f"{_PYTHON}.{module}"
        )
    # `from … import util` looks under the package's real name.
    wrapt.register_post_import_hook(
        functools.partial(add_missing_names, _TRACKING), f"{_PYTHON}.trackable"
    )


def add_missing_names(
    locations: Mapping[str, str],
    module: ModuleType,
    applies_to: Callable[[dict[str, Any]], bool] = lambda _: True,
) -> None:
    """Makes `module` find missing names in `locations`, if `applies_to(caller's globals)`."""
    fallback = vars(module).get("__getattr__")

    def look_up(name: str) -> Any:
        if name in locations and applies_to(sys._getframe(1).f_globals):
            return pkgutil.resolve_name(locations[name])
        if fallback:
            return fallback(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = look_up


def _scalar_shape() -> Any:
    return _shape()


def _vector_shape(length: Any) -> Any:
    return _shape(length)


def _matrix_shape(rows: Any, cols: Any) -> Any:
    return _shape(rows, cols)


def _shape(*sizes: Any) -> Any:
    import tensorflow as tf

    return tf.TensorShape(sizes)
