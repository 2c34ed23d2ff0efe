"""Wrappers that extend an existing Estimator or optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.opt.wrappers import clip_gradients_by_global_norm
from estrata.compat.contrib.signatures import Redeclared

_KMeans: Any = tf.estimator.experimental.KMeans


class KMeansClustering(_KMeans):
    __init__ = Redeclared(_KMeans.__init__, {"seed": "random_seed"}, seed=0)


class WrappedOptimizer(tf.train.Optimizer):
    """Delegates to `self.inner`, so the variables are named after that optimizer."""

    inner: tf.train.Optimizer

    def compute_gradients(self, *arguments: Any, **keywords: Any) -> Any:
        return self.inner.compute_gradients(*arguments, **keywords)

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self.inner.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self.inner.get_slot_names()

    def variables(self) -> list[tf.Variable]:
        return self.inner.variables()


class ClippingOptimizer(WrappedOptimizer):
    """Clips the gradients to a global norm of `clip_norm` before applying them."""

    def __init__(self, optimizer: tf.train.Optimizer, clip_norm: Any) -> None:
        super().__init__(use_locking=False, name=f"ClipByNorm{optimizer.get_name()}")
        self.inner, self._clip_norm = optimizer, clip_norm

    def apply_gradients(
        self, grads_and_vars: Iterable[Any], global_step: Any = None, name: str | None = None
    ) -> tf.Operation:
        clipped, _ = clip_gradients_by_global_norm(grads_and_vars, self._clip_norm)
        return self.inner.apply_gradients(clipped, global_step, name)


def _forwarded(features: Mapping[str, Any], key: str, defaults: Mapping[str, Any]) -> tf.Tensor:
    if key not in features:
        raise ValueError(f"Cannot forward {key!r}: the features are {sorted(features)}.")
    feature = tf.convert_to_tensor_or_sparse_tensor(features[key])
    if isinstance(feature, tf.SparseTensor) != (key in defaults):
        raise ValueError(f"sparse_default_values must have {key!r} if, and only if, it is sparse.")
    return tf.sparse.to_dense(feature, defaults[key]) if key in defaults else feature


def forward_features(
    estimator: Any,
    keys: str | Sequence[str] | None = None,
    sparse_default_values: Mapping[str, Any] | None = None,
) -> Any:
    """Returns an Estimator whose predictions include the features in `keys`, by default all."""
    names = [keys] if isinstance(keys, str) else keys
    if names is not None and not (
        isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    ):
        raise TypeError(f"keys must be a string or a list of strings, not {keys!r}.")

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
        spec = estimator.model_fn(features, labels, mode, config)
        if spec.predictions is None:
            return spec
        if not isinstance(spec.predictions, dict):
            raise ValueError("To forward features, the model's predictions must be a dictionary.")
        extra = {
            key: _forwarded(features, key, sparse_default_values or {})
            for key in (features if names is None else names)
        }
        if taken := sorted(extra.keys() & spec.predictions.keys()):
            raise ValueError(f"Cannot forward {taken}: the predictions have those names already.")
        outputs = dict(spec.export_outputs or {})
        for key in ("predict", tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY):
            if isinstance(outputs.get(key), tf.estimator.export.PredictOutput):
                outputs[key] = tf.estimator.export.PredictOutput(outputs[key].outputs | extra)
        return spec._replace(predictions=spec.predictions | extra, export_outputs=outputs or None)

    return tf.estimator.Estimator(
        model_fn,
        estimator.model_dir,
        estimator.config,
        warm_start_from=estimator._warm_start_settings,
    )


def export_saved_model_for_mode(
    estimator: Any,
    export_dir_base: str,
    input_receiver_fn: Any,
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    checkpoint_path: str | None = None,
    mode: str = "infer",
) -> bytes:
    options = (assets_extra, as_text, checkpoint_path)
    return export_all_saved_models(estimator, export_dir_base, {mode: input_receiver_fn}, *options)


def export_all_saved_models(
    estimator: Any,
    export_dir_base: str,
    input_receiver_fn_map: Mapping[str, Any],
    assets_extra: Mapping[str, str] | None = None,
    as_text: bool = False,
    checkpoint_path: str | None = None,
) -> bytes:
    return estimator.experimental_export_all_saved_models(
        export_dir_base, input_receiver_fn_map, assets_extra, as_text, checkpoint_path
    )
