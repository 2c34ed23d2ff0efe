"""A helper picks a decoder's sample at each step, and its next input."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import depth, tensor_of_rank, transpose_batch_time

Step = tuple[tf.Tensor, Any, Any]


def embedding_fn(embedding: Any) -> Callable[[tf.Tensor], Any]:
    """Returns a function from ids to embeddings. `embedding` is a table, or such a function."""
    if callable(embedding):
        return embedding
    return functools.partial(tf.nn.embedding_lookup, embedding)


def _draw(logits: tf.Tensor, seed: int | None) -> tf.Tensor:
    return tf.random.categorical(logits, 1, tf.int32, seed)[:, 0]


class Helper(abc.ABC):
    @property
    @abc.abstractmethod
    def batch_size(self) -> Any: ...

    @property
    def sample_ids_shape(self) -> tf.TensorShape:
        """The shape of one row's sample."""
        return tf.TensorShape([])

    @property
    def sample_ids_dtype(self) -> tf.DType:
        return tf.int32

    @abc.abstractmethod
    def initialize(self, name: Any = None) -> tuple[tf.Tensor, Any]:
        """Returns which rows have finished already, and the first inputs."""

    @abc.abstractmethod
    def sample(self, time: Any, outputs: Any, state: Any, name: Any = None) -> tf.Tensor: ...

    @abc.abstractmethod
    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: Any = None
    ) -> Step:
        """Returns which rows have now finished, the next inputs, and the next state."""


class GreedyEmbeddingHelper(Helper):
    """Feeds the embedding of the likeliest id, until that is `end_token`."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = embedding_fn(embedding)
        self._start_tokens = tensor_of_rank(1, tf.int32, start_tokens=start_tokens)
        self._end_token = tensor_of_rank(0, tf.int32, end_token=end_token)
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
        return _draw(outputs if temperature is None else outputs / temperature, self._seed)


class CustomHelper(Helper):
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
    """Feeds `next_inputs_fn(sample_fn(outputs))` back in, until `end_fn(sample)` is true."""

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


def unstack_ta(steps: tf.Tensor) -> tf.TensorArray:
    size, shape = tf.shape(steps)[0], steps.shape[1:]
    return tf.TensorArray(steps.dtype, size, element_shape=shape).unstack(steps)


class TrainingHelper(Helper):
    """Feeds the given inputs. A sample is the likeliest id."""

    def __init__(
        self, inputs: Any, sequence_length: Any, time_major: bool = False, name: Any = None
    ) -> None:
        with tf.name_scope(name, "TrainingHelper"):
            self._inputs = tf.convert_to_tensor(inputs)
            self._sequence_length = tensor_of_rank(1, sequence_length=sequence_length)
            self._batch_size = tf.size(self._sequence_length)
            steps = self._inputs if time_major else transpose_batch_time(self._inputs)
            self._input_tas, self._zero_inputs = unstack_ta(steps), tf.zeros_like(steps[0])

    inputs = property(lambda self: self._inputs)
    sequence_length = property(lambda self: self._sequence_length)
    batch_size = property(lambda self: self._batch_size)

    def _read(self, time: Any) -> tuple[tf.Tensor, tf.Tensor]:
        finished = tf.cast(time, self._sequence_length.dtype) >= self._sequence_length
        is_over = tf.reduce_all(finished)
        inputs = tf.cond(is_over, lambda: self._zero_inputs, lambda: self._input_tas.read(time))
        return finished, inputs

    def initialize(self, name: Any = None) -> tuple[tf.Tensor, Any]:
        return self._read(0)

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return tf.argmax(outputs, -1, output_type=tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Step:
        return *self._read(time + 1), state


class _ScheduledHelper(TrainingHelper):
    """Scheduled sampling: randomly chosen rows are fed the decoder's own output."""

    def _schedule(self, probability: Any, seed: int | None) -> None:
        self._sampling_probability = tf.convert_to_tensor(probability)
        self._scheduling_seed = seed
        if self._sampling_probability.shape.rank not in (0, 1):
            raise ValueError(f"sampling_probability must be a scalar or vector: {probability}.")

    def _choose_rows(self) -> tf.Tensor:
        chance, seed = self._sampling_probability, self._scheduling_seed
        return tf.random.uniform([self.batch_size], dtype=chance.dtype, seed=seed) < chance

    def _mix_inputs(self, time: Any, is_chosen: tf.Tensor, make_inputs: Callable[..., Any]) -> Any:
        """Returns (finished, next inputs). Chosen rows get `make_inputs(indices, given_inputs)`."""
        finished, given = self._read(time + 1)

        def replace() -> tf.Tensor:
            # A sparse gradient leaves a cond only if its indices are int32.
            rows = tf.cast(tf.where(is_chosen), tf.int32)
            return tf.tensor_scatter_nd_update(
                given, rows, make_inputs(rows, tf.gather_nd(given, rows))
            )

        is_needed = tf.reduce_any(is_chosen) & ~tf.reduce_all(finished)
        return finished, tf.cond(is_needed, replace, lambda: given)


class ScheduledEmbeddingTrainingHelper(_ScheduledHelper):
    """A chosen row gets the embedding of an id drawn from its output. The others' sample is -1."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        embedding: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        scheduling_seed: int | None = None,
        name: Any = None,
    ) -> None:
        super().__init__(inputs, sequence_length, time_major, name)
        self._schedule(sampling_probability, scheduling_seed)
        self._embedding_fn, self._seed = embedding_fn(embedding), seed

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return tf.where_v2(self._choose_rows(), _draw(outputs, self._seed), -1)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Step:
        def embed(rows: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
            return self._embedding_fn(tf.gather_nd(sample_ids, rows))

        return *self._mix_inputs(time, sample_ids >= 0, embed), state


class ScheduledOutputTrainingHelper(_ScheduledHelper):
    """A chosen row gets its own output, and its sample is 1. Every row keeps `auxiliary_inputs`."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        next_inputs_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
        auxiliary_inputs: Any = None,
        name: Any = None,
    ) -> None:
        self._auxiliary_depth = 0
        if auxiliary_inputs is not None:
            self._auxiliary_depth = depth(tf.convert_to_tensor(auxiliary_inputs).shape)
            inputs = tf.concat([inputs, auxiliary_inputs], -1)
        super().__init__(inputs, sequence_length, time_major, name)
        self._schedule(sampling_probability, seed)
        self._next_inputs_fn = next_inputs_fn or tf.identity

    def sample(self, time: Any, outputs: Any, state: Any = None, name: Any = None) -> tf.Tensor:
        return tf.cast(self._choose_rows(), tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Step:
        def feed_back(rows: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
            fed_back = self._next_inputs_fn(tf.gather_nd(outputs, rows))
            extra = self._auxiliary_depth
            return tf.concat([fed_back, given[..., -extra:]], -1) if extra else fed_back

        return *self._mix_inputs(time, tf.cast(sample_ids, tf.bool), feed_back), state
