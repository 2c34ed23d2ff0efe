"""The functions of `tf.contrib.nn` that `tf.nn` lacks."""

from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.signatures import Redeclared

_SELU_FLOOR = -1.7580993408473766  # SELU's limit at minus infinity, which is -scale * alpha.

sampled_sparse_softmax_loss = Redeclared(
    tf.nn.sampled_softmax_loss, without=["num_true", "seed"], name="sampled_sparse_softmax_loss"
)


def alpha_dropout(
    x: Any, keep_prob: Any, noise_shape: Any = None, seed: Any = None, name: str | None = None
) -> tf.Tensor:
    """Dropout for SELU, which keeps a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    if isinstance(keep_prob, int | float) and not 0 < keep_prob <= 1:
        raise ValueError(f"keep_prob must be above 0 and at most 1, not {keep_prob}.")
    with tf.name_scope(name, "alpha_dropout"):
        x = tf.convert_to_tensor(x)
        rate = 1 - tf.cast(keep_prob, x.dtype)
        shape = tf.shape(x) if noise_shape is None else noise_shape
        is_kept = tf.random.uniform(shape, seed=seed, dtype=x.dtype) >= rate
        mean, variance = rate * _SELU_FLOOR, (1 - rate) * (1 + rate * _SELU_FLOOR**2)
        dropped = tf.where_v2(is_kept, x, tf.constant(_SELU_FLOOR, x.dtype))
        return (dropped - mean) * tf.rsqrt(variance)


def scaled_softplus(x: Any, alpha: Any, clip: Any = None, name: str | None = None) -> tf.Tensor:
    """`min(alpha * log(1 + exp(x / alpha)), clip)`."""
    with tf.name_scope(name, "scaled_softplus"):
        x = tf.convert_to_tensor(x)
        smooth = tf.nn.softplus(x / alpha) * alpha
        return smooth if clip is None else tf.minimum(smooth, clip)
