"""The tested versions of TensorFlow, and the checks made on any other."""

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Iterator

from estrata.errors import EstrataError

TESTED = ("2.15.1", "2.22.1")
# The private names that estrata needs and can check in advance. See docs/architecture.md.
PRIVATE_NAMES = (
    "tensorflow:Graph._get_control_flow_context",
    "tensorflow:Operation._add_control_inputs",
    "tensorflow:Operation._get_control_flow_context",
    "tensorflow:Operation._set_attr",
    "tensorflow:Operation._update_input",
    "tensorflow:compat.v1.Session._make_callable_from_options",
    "tensorflow:distribute.StrategyExtended._batch_reduce_to",
    "tensorflow:distribute.StrategyExtended._create_variable",
    "tensorflow:distribute.StrategyExtended._reduce_to",
    "tensorflow:distribute.StrategyExtended._scope",
    "tensorflow.python.data.ops.iterator_ops:_IteratorSaveable",
    "tensorflow.python.distribute.distribute_coordinator:run_distribute_coordinator",
    "tensorflow.python.client.session:BaseSession",
    "tensorflow.python.ops.script_ops:_internal_py_func",
    "tensorflow.python.training.checkpoint_state_pb2:CheckpointState",
    "tensorflow.python.util.tf_export:API_ATTRS",
    "tensorflow.python.util.tf_export:API_ATTRS_V1",
    "tensorflow.python.util.tf_export:TENSORFLOW_API_NAME",
)


def _version() -> str:
    import tensorflow as tf

    return tf.__version__


def _missing_error(name: object) -> EstrataError:
    return EstrataError(
        f"TensorFlow {_version()} lacks something that Estimator needs: {name}. estrata works with "
        f"TensorFlow {' and '.join(TESTED)}: pip install tensorflow=={TESTED[-1]}"
    )


@functools.cache
def _warn_if_untested() -> None:
    if _version() not in TESTED:
        print(
            f"estrata: TensorFlow {_version()} is untested; {' and '.join(TESTED)} are tested.",
            file=sys.stderr,
        )


def _check_numpy() -> None:
    """TensorFlow 2.22 imports with NumPy 1, but then fails on every feed and fetch."""
    import numpy as np

    if _version().startswith("2.22.") and np.__version__.startswith("1."):
        raise EstrataError(
            f"TensorFlow {_version()} does not work with NumPy {np.__version__}. Run pip install "
            f'"numpy>=2,<2.6", or keep NumPy 1 with pip install tensorflow=={TESTED[0]}'
        )


def check() -> None:
    _warn_if_untested()
    _check_numpy()
    for name in PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError) as error:
            raise _missing_error(name.replace(":", ".")) from error


@contextlib.contextmanager
def explaining_import_errors() -> Iterator[None]:
    """Wraps the import of Estimator, which needs over a hundred of TensorFlow's private names."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise _missing_error(error) from error
