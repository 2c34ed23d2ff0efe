"""Helpers that feed a decoder the true inputs, or some of them."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import depth, of_rank, transpose_batch_time
from estrata.compat.contrib.seq2seq.helpers import Helper, Step, draw, embedding_fn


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
            self._sequence_length = of_rank(1, sequence_length=sequence_length)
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
    """Feeds some rows what the decoder gave, in place of the given inputs."""

    def _schedule(self, probability: Any, seed: int | None) -> None:
        self._sampling_probability = tf.convert_to_tensor(probability)
        self._scheduling_seed = seed
        if self._sampling_probability.shape.rank not in (0, 1):
            raise ValueError(f"sampling_probability must be a scalar or vector: {probability}.")

    def _choose_rows(self) -> tf.Tensor:
        chance, seed = self._sampling_probability, self._scheduling_seed
        return tf.random.uniform([self.batch_size], dtype=chance.dtype, seed=seed) < chance

    def _mixed(self, time: Any, is_chosen: tf.Tensor, inputs_of: Callable[..., Any]) -> Any:
        """`inputs_of` takes the chosen rows' numbers and their given inputs."""
        finished, given = self._read(time + 1)

        def replace() -> tf.Tensor:
            # A sparse gradient leaves a cond only if its indices are int32.
            rows = tf.cast(tf.where(is_chosen), tf.int32)
            return tf.tensor_scatter_nd_update(
                given, rows, inputs_of(rows, tf.gather_nd(given, rows))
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
        return tf.where_v2(self._choose_rows(), draw(outputs, self._seed), -1)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: Any = None
    ) -> Step:
        def embed(rows: tf.Tensor, given: tf.Tensor) -> tf.Tensor:
            return self._embedding_fn(tf.gather_nd(sample_ids, rows))

        return *self._mixed(time, sample_ids >= 0, embed), state


class ScheduledOutputTrainingHelper(_ScheduledHelper):
    """A chosen row gets its own output, and its sample is 1. Auxiliary inputs follow either."""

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
            own = self._next_inputs_fn(tf.gather_nd(outputs, rows))
            extra = self._auxiliary_depth
            return tf.concat([own, given[..., -extra:]], -1) if extra else own

        return *self._mixed(time, tf.cast(sample_ids, tf.bool), feed_back), state
