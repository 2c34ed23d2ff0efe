"""A helper picks a decoder's sample at each step, and its next input."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import of_rank

Step = tuple[tf.Tensor, Any, Any]


def embedding_fn(embedding: Any) -> Callable[[tf.Tensor], Any]:
    """From a function of ids, or a table."""
    return (
        embedding if callable(embedding) else functools.partial(tf.nn.embedding_lookup, embedding)
    )


def draw(logits: tf.Tensor, seed: int | None) -> tf.Tensor:
    return tf.random.categorical(logits, 1, tf.int32, seed)[:, 0]


class Helper(abc.ABC):
    @property
    @abc.abstractmethod
    def batch_size(self) -> Any: ...

    @property
    def sample_ids_shape(self) -> tf.TensorShape:
        """Without the batch axis."""
        return tf.TensorShape([])

    @property
    def sample_ids_dtype(self) -> tf.DType:
        return tf.int32

    @abc.abstractmethod
    def initialize(self, name: Any = None) -> tuple[tf.Tensor, Any]:
        """Which rows have finished already, and the first inputs."""

    @abc.abstractmethod
    def sample(self, time: Any, outputs: Any, state: Any, name: Any = None) -> tf.Tensor: ...

    @abc.abstractmethod
    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Step:
        """Which rows have now finished, the next inputs, and the next state."""


class GreedyEmbeddingHelper(Helper):
    """Feeds the embedding of the likeliest id, until that is `end_token`."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = embedding_fn(embedding)
        self._start_tokens = of_rank(1, tf.int32, start_tokens=start_tokens)
        self._end_token = of_rank(0, tf.int32, end_token=end_token)
        self._batch_size = tf.size(self._start_tokens)
        self._start_inputs = self._embedding_fn(self._start_tokens)

    batch_size = property(lambda self: self._batch_size)

    def initialize(self, name: Any = None) -> tuple[tf.Tensor, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def sample(self, time: Any, outputs: Any, state: Any, name: Any = None) -> tf.Tensor:
        return tf.argmax(outputs, -1, output_type=tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Step:
        finished = tf.equal(sample_ids, self._end_token)
        # The end token need not have an embedding, if every row gives it at once.
        inputs = tf.cond(
            tf.reduce_all(finished),
            lambda: self._start_inputs,
            lambda: self._embedding_fn(sample_ids),
        )
        return finished, inputs, state


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Draws each id from the softmax of the output."""

    def __init__(
        self,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        softmax_temperature: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding, start_tokens, end_token)
        self._softmax_temperature, self._seed = softmax_temperature, seed

    def sample(self, time: Any, outputs: Any, state: Any, name: Any = None) -> tf.Tensor:
        temperature = self._softmax_temperature
        return draw(outputs if temperature is None else outputs / temperature, self._seed)


class CustomHelper(Helper):
    """A helper made of three functions."""

    def __init__(
        self,
        initialize_fn: Callable[[], Any],
        sample_fn: Callable[..., Any],
        next_inputs_fn: Callable[..., Any],
        sample_ids_shape: Any = None,
        sample_ids_dtype: Any = None,
    ) -> None:
        self._initialize_fn, self._sample_fn = initialize_fn, sample_fn
        self._next_inputs_fn, self._batch_size = next_inputs_fn, None
        self._sample_ids_shape = tf.TensorShape(sample_ids_shape or [])
        self._sample_ids_dtype = sample_ids_dtype or tf.int32

    sample_ids_shape = property(lambda self: self._sample_ids_shape)
    sample_ids_dtype = property(lambda self: self._sample_ids_dtype)

    @property
    def batch_size(self) -> Any:
        if self._batch_size is None:
            raise ValueError("A CustomHelper has no batch_size until initialize() is called.")
        return self._batch_size

    def initialize(self, name: Any = None) -> tuple[tf.Tensor, Any]:
        finished, inputs = self._initialize_fn()
        if self._batch_size is None:
            self._batch_size = tf.size(finished)
        return finished, inputs

    def sample(self, time: Any, outputs: Any, state: Any, name: Any = None) -> tf.Tensor:
        return self._sample_fn(time=time, outputs=outputs, state=state)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Step:
        return self._next_inputs_fn(time=time, outputs=outputs, state=state, sample_ids=sample_ids)


class InferenceHelper(CustomHelper):
    """Feeds back `sample_fn(outputs)`, through `next_inputs_fn`, until `end_fn` of it is true."""

    def __init__(
        self,
        sample_fn: Callable[[Any], Any],
        sample_shape: Any,
        sample_dtype: Any,
        start_inputs: Any,
        end_fn: Callable[[Any], Any],
        next_inputs_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        def step(sample_ids: Any, state: Any, **_: Any) -> Step:
            inputs = next_inputs_fn(sample_ids) if next_inputs_fn else sample_ids
            return end_fn(sample_ids), inputs, state

        start_inputs = tf.convert_to_tensor(start_inputs)
        super().__init__(
            lambda: (tf.fill([self._batch_size], False), start_inputs),
            lambda outputs, **_: sample_fn(outputs),
            step,
            sample_shape,
            sample_dtype,
        )
        self._batch_size = tf.shape(start_inputs)[0]
