"""Attention mechanisms: from a query of [batch, depth] to weights over [batch, time]."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import depth, size_of


def hardmax(logits: Any, name: str | None = None) -> tf.Tensor:
    """Returns a one-hot vector for the largest logit. The first wins a tie."""
    logits = tf.convert_to_tensor(logits)
    return tf.one_hot(tf.argmax(logits, -1), size_of(logits, -1), dtype=logits.dtype, name=name)


def dense(units: int, name: str, dtype: Any) -> Any:
    return tf.layers.Dense(units, use_bias=False, name=name, dtype=dtype or tf.float32)


def luong_score(query: tf.Tensor, keys: tf.Tensor, scale: Any) -> tf.Tensor:
    if depth(query.shape) != depth(keys.shape):
        raise ValueError(f"num_units is {keys.shape[-1]}, but the query has {query.shape[-1]}.")
    score = tf.linalg.matvec(keys, query)
    return score if scale is None else scale * score


def bahdanau_score(
    processed_query: tf.Tensor,
    keys: tf.Tensor,
    attention_v: Any,
    attention_g: Any = None,
    attention_b: Any = None,
) -> tf.Tensor:
    """Returns additive scores. Normalises `attention_v` if the gain and the bias are given."""
    hidden = keys + processed_query[:, None]
    if attention_g is not None and attention_b is not None:
        attention_v, hidden = attention_g * attention_v / tf.norm(attention_v), hidden + attention_b
    return tf.reduce_sum(attention_v * tf.tanh(hidden), 2)


class AttentionMechanism:
    @property
    def alignments_size(self) -> Any:
        raise NotImplementedError

    @property
    def state_size(self) -> Any:
        raise NotImplementedError


class BaseAttention(AttentionMechanism):
    """Holds the memory, as keys and values, and masks what lies past each row's length.

    `probability_fn` takes the scores and the last state.
    """

    def __init__(
        self,
        query_layer: Any,
        memory: Any,
        probability_fn: Callable[[tf.Tensor, Any], tf.Tensor],
        memory_sequence_length: Any = None,
        memory_layer: Any = None,
        check_inner_dims_defined: bool = True,
        score_mask_value: Any = None,
        custom_key_value_fn: Callable[[Any, Any], Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(probability_fn):
            raise TypeError(f"probability_fn must be a function, not {probability_fn!r}.")
        with tf.name_scope(name, "BaseAttentionMechanismInit"):
            values = tf.convert_to_tensor(memory)
            if check_inner_dims_defined and not values.shape[2:].is_fully_defined():
                raise ValueError(f"memory needs a known depth, but its shape is {values.shape}.")
            self._probability_fn = probability_fn
            if memory_sequence_length is not None:
                is_within = tf.sequence_mask(memory_sequence_length, size_of(values, 1))
                inner_axes = (None,) * ((values.shape.rank or 3) - 2)
                values *= tf.cast(is_within, values.dtype)[(..., *inner_axes)]
                self._probability_fn = lambda score, state: probability_fn(
                    _masked(score, memory_sequence_length, score_mask_value), state
                )
            keys = memory_layer(values) if memory_layer else values
            if custom_key_value_fn:
                keys, values = custom_key_value_fn(keys, values)
            self._batch_size, self._alignments_size = size_of(keys, 0), size_of(keys, 1)
        self._query_layer, self._memory_layer = query_layer, memory_layer
        self._keys, self._values, self._name = keys, values, name
        self.dtype = keys.dtype.base_dtype.name

    query_layer = property(lambda self: self._query_layer)
    memory_layer = property(lambda self: self._memory_layer)
    keys = property(lambda self: self._keys)
    values = property(lambda self: self._values)
    batch_size = property(lambda self: self._batch_size)
    alignments_size = property(lambda self: self._alignments_size)
    state_size = property(lambda self: self._alignments_size)

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.zeros([batch_size, self._alignments_size], dtype)

    def initial_state(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return self.initial_alignments(batch_size, dtype)


def _masked(score: tf.Tensor, lengths: Any, mask_value: Any) -> tf.Tensor:
    message = "Each memory_sequence_length must be at least 1."
    with tf.control_dependencies([tf.assert_positive(lengths, message=message)]):
        is_within = tf.sequence_mask(lengths, tf.shape(score)[1])
    filler = tf.ones_like(score) * (-np.inf if mask_value is None else mask_value)
    return tf.where(is_within, score, filler)


class _Scored(BaseAttention):
    """A mechanism whose state is its last alignments."""

    _scope: str

    def _score(self, query: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def __call__(self, query: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.variable_scope(None, self._scope):
            score = self._score(query)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


def _ignoring_state(probability_fn: Any) -> Callable[[tf.Tensor, Any], tf.Tensor]:
    return lambda score, _: (probability_fn or tf.nn.softmax)(score)


class _Multiplicative(_Scored):
    _scale: bool

    def _score(self, query: tf.Tensor) -> tf.Tensor:
        one = tf.ones_initializer()
        gain = tf.get_variable("attention_g", (), query.dtype, one) if self._scale else None
        return luong_score(query, self._keys, gain)


class _Additive(_Scored):
    _num_units: int
    _normalize: bool

    def _score(self, query: tf.Tensor) -> tf.Tensor:
        units, dtype = self._num_units, query.dtype
        query = self.query_layer(query) if self.query_layer else query
        weights = [tf.get_variable("attention_v", [units], dtype)]
        if self._normalize:
            weights += [
                tf.get_variable("attention_g", (), dtype, tf.constant_initializer(units**-0.5)),
                tf.get_variable("attention_b", [units], dtype, tf.zeros_initializer()),
            ]
        return bahdanau_score(query, self._keys, *weights)


class LuongAttention(_Multiplicative):
    """A score is `query . key`, times a learned gain if `scale`."""

    _scope = "luong_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "LuongAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            _ignoring_state(probability_fn),
            memory_sequence_length,
            dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._scale = num_units, scale


class BahdanauAttention(_Additive):
    """A score is `v . tanh(key + dense(query))`."""

    _scope = "bahdanau_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        probability_fn: Any = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Any = None,
        name: str = "BahdanauAttention",
    ) -> None:
        super().__init__(
            dense(num_units, "query_layer", dtype),
            memory,
            _ignoring_state(probability_fn),
            memory_sequence_length,
            dense(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._normalize = num_units, normalize


def safe_cumprod(x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`tf.cumprod` of probabilities, with a finite gradient at zero."""
    x = tf.convert_to_tensor(x)
    logs = tf.log(tf.clip_by_value(x, np.finfo(x.dtype.as_numpy_dtype).tiny, 1))
    return tf.exp(tf.cumsum(logs, *args, **kwargs))


def monotonic_attention(p_choose_i: Any, previous_attention: Any, mode: str) -> tf.Tensor:
    """The chance of stopping at each position, having started from `previous_attention`.

    The chance of reaching position i is `reach[i - 1] * (1 - p[i - 1]) + previous_attention[i]`.
    "recursive" computes just that, "parallel" its closed form, and "hard" needs p of 0 or 1.
    """
    p, previous = tf.convert_to_tensor(p_choose_i), tf.convert_to_tensor(previous_attention)
    if mode == "recursive":
        passes = tf.transpose(tf.pad(1 - p[:, :-1], [[0, 0], [1, 0]]))
        per_position, start = (passes, tf.transpose(previous)), tf.zeros_like(previous[:, 0])
        reach = tf.scan(lambda before, here: before * here[0] + here[1], per_position, start)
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
    """Attention that only moves forward through the memory, from its first position."""

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self._alignments_size, dtype=dtype)


def _probability_fn(noise: float, mode: str, seed: Any) -> Any:
    return functools.partial(monotonic_probability_fn, sigmoid_noise=noise, mode=mode, seed=seed)


def _add_score_bias(score: tf.Tensor, start: Any) -> tf.Tensor:
    initializer = tf.constant_initializer(start)
    return score + tf.get_variable("attention_score_bias", (), score.dtype, initializer)


class BahdanauMonotonicAttention(_Additive, BaseMonotonicAttention):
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
        return _add_score_bias(super()._score(query), self._score_bias_init)


class LuongMonotonicAttention(_Multiplicative, BaseMonotonicAttention):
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
        return _add_score_bias(super()._score(query), self._score_bias_init)
