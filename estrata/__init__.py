"""The life cycle of any TensorFlow Estimator: every run ends, with exactly one model."""

from logging import getLogger
from typing import TYPE_CHECKING, Any

from estrata import compat
from estrata.compat.tf1 import use_tf1
from estrata.errors import ClusterError, EstrataError
from estrata.lifecycle.cluster import Role, current_role, is_chief, normalise_tf_config
from estrata.sampling import sample_files

if TYPE_CHECKING:
    import tensorflow as tf

    from estrata.lifecycle.evaluator.sample import Sample
    from estrata.model_analysis.api import evaluate

__version__ = "0.2.0"
__all__ = [
    "EstrataError",
    "Role",
    "Sample",
    "current_role",
    "evaluate",
    "is_chief",
    "normalise_tf_config",
    "train_and_evaluate",
    "use_tf1",
]


def train_and_evaluate(
    estimator: "tf.estimator.Estimator",
    train_spec: "tf.estimator.TrainSpec",
    eval_spec: "tf.estimator.EvalSpec | list[tf.estimator.EvalSpec]",
) -> tuple[dict[str, Any] | None, list[Any]]:
    """Trains, evaluates and exports a model. A drop-in for `tf.estimator.train_and_evaluate`.

    Every process of a cluster makes this call, and `TF_CONFIG` gives it its role. However training
    ends, the last checkpoint is evaluated and exported once, and the call returns in every role.

    Args:
        estimator: Any Estimator. On a cluster, its `model_dir` must be the same for every role.
        train_spec: The training input, `max_steps` and hooks.
        eval_spec: An `EvalSpec`, or a list of them with different names.

    Returns:
        The final metrics and each exporter's result, on the chief and the evaluator. Workers and
        parameter servers get `(None, [])`. With several `EvalSpec`s, the metrics are the first
        one's, plus each named one's as `name/metric`.

    Example:
        >>> metrics, exports = estrata.train_and_evaluate(
        ...     estimator,
        ...     tf.estimator.TrainSpec(train_input_fn, max_steps=1000),
        ...     tf.estimator.EvalSpec(eval_input_fn),
        ... )
    """
    from estrata.lifecycle.roles import run_role  # Imports TensorFlow.

    return run_role.train_and_evaluate(estimator, train_spec, eval_spec)


def __getattr__(name: str) -> Any:
    """Imports these two on first use, since they need TensorFlow, NumPy or Arrow."""
    if name == "Sample":
        from estrata.lifecycle.evaluator.sample import Sample

        return Sample
    if name == "evaluate":
        from estrata.model_analysis.api import evaluate

        return evaluate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


compat.install()
sample_files.watch()

# Done at import, because a script builds its RunConfig before it calls estrata, and RunConfig
# rejects many valid forms of TF_CONFIG.
try:
    normalise_tf_config()
except ClusterError as error:
    getLogger(__name__).error("%s", error)  # train_and_evaluate raises it.
