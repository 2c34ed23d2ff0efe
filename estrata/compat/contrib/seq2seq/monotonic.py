"""Attention that only moves forward through the memory."""

import functools
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from estrata.compat.contrib.seq2seq.attention import Additive, BaseAttention, Multiplicative, dense


def safe_cumprod(x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`tf.cumprod` of probabilities, with a finite gradient at zero."""
    x = tf.convert_to_tensor(x)
    logs = tf.log(tf.clip_by_value(x, np.finfo(x.dtype.as_numpy_dtype).tiny, 1))
    return tf.exp(tf.cumsum(logs, *args, **kwargs))


def monotonic_attention(p_choose_i: Any, previous_attention: Any, mode: str) -> tf.Tensor:
    """The chance of stopping at each place, having started from `previous_attention`.

    The chance of reaching place i is `reach[i - 1] * (1 - p[i - 1]) + previous_attention[i]`.
    "recursive" computes just that, "parallel" its closed form, and "hard" needs p of 0 or 1.
    """
    p, previous = tf.convert_to_tensor(p_choose_i), tf.convert_to_tensor(previous_attention)
    if mode == "recursive":
        passes = tf.transpose(tf.pad(1 - p[:, :-1], [[0, 0], [1, 0]]))
        places, start = (passes, tf.transpose(previous)), tf.zeros_like(previous[:, 0])
        reach = tf.scan(lambda before, here: before * here[0] + here[1], places, start)
        return p * tf.transpose(reach)
    if mode == "parallel":
        passes = safe_cumprod(1 - p, axis=1, exclusive=True)
        return p * passes * tf.cumsum(previous / tf.clip_by_value(passes, 1e-10, 1), axis=1)
    if mode == "hard":
        stops = p * tf.cumsum(previous, axis=1)
        return stops * tf.cumprod(1 - stops, axis=1, exclusive=True)
    raise ValueError(f"mode must be 'recursive', 'parallel' or 'hard', not {mode!r}.")


def monotonic_probability_fn(
    score: tf.Tensor, previous_alignments: Any, sigmoid_noise: float, mode: str, seed: Any = None
) -> tf.Tensor:
    if sigmoid_noise > 0:
        score += tf.random.normal(tf.shape(score), 0, sigmoid_noise, score.dtype, seed)
    p = tf.cast(score > 0, score.dtype) if mode == "hard" else tf.sigmoid(score)
    return monotonic_attention(p, previous_alignments, mode)


class BaseMonotonicAttention(BaseAttention):
    """Starts at the memory's first place."""

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self._alignments_size, dtype=dtype)


def _probability_fn(noise: float, mode: str, seed: Any) -> Any:
    return functools.partial(monotonic_probability_fn, sigmoid_noise=noise, mode=mode, seed=seed)


def _biased(score: tf.Tensor, start: Any) -> tf.Tensor:
    initializer = tf.constant_initializer(start)
    return score + tf.get_variable("attention_score_bias", (), score.dtype, initializer)


class BahdanauMonotonicAttention(Additive, BaseMonotonicAttention):
    _scope = "bahdanau_monotonic_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "BahdanauMonotonicAttention",
    ) -> None:
        super().__init__(
            dense(num_units, "query_layer", dtype),
            memory,
            _probability_fn(sigmoid_noise, mode, sigmoid_noise_seed),
            memory_sequence_length,
            dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            name=name,
        )
        self._num_units, self._normalize = num_units, normalize
        self._score_bias_init = score_bias_init

    def _score(self, query: tf.Tensor) -> tf.Tensor:
        return _biased(super()._score(query), self._score_bias_init)


class LuongMonotonicAttention(Multiplicative, BaseMonotonicAttention):
    _scope = "luong_monotonic_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "LuongMonotonicAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            _probability_fn(sigmoid_noise, mode, sigmoid_noise_seed),
            memory_sequence_length,
            dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            name=name,
        )
        self._num_units, self._scale, self._score_bias_init = num_units, scale, score_bias_init

    def _score(self, query: tf.Tensor) -> tf.Tensor:
        return _biased(super()._score(query), self._score_bias_init)
