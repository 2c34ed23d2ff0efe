"""Tensors with a row for each beam."""

from typing import Any

import tensorflow.compat.v1 as tf

from estrata.compat.contrib.rnn.base import size_of


def reshape_front(tensor: tf.Tensor, axes: int, sizes: list[Any]) -> tf.Tensor:
    """Replaces the first `axes` axes, and keeps what is known of the others."""
    if tensor.shape.rank is None:
        raise ValueError(f"A beam search needs to know the rank of {tensor.name}.")
    return tf.reshape(tensor, sizes + [size_of(tensor, i) for i in range(axes, tensor.shape.rank)])


def tile_batch(t: Any, multiplier: Any, name: str | None = None) -> Any:
    """Repeats each row of each tensor in a nest: a, b becomes a, a, b, b."""

    def repeat(value: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(value)
        if not tensor.shape.rank:
            raise ValueError(f"tile_batch needs a batch axis, but got the shape {tensor.shape}.")
        copies = tf.tile(tensor[:, None], [1, multiplier] + [1] * (tensor.shape.rank - 1))
        return reshape_front(copies, 2, [size_of(tensor, 0) * multiplier])

    with tf.name_scope(name, "tile_batch"):
        return tf.nest.map_structure(repeat, t)


def _steps(ids: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(ids)[0])[:, None, None]


def _ancestors(parent_ids: tf.Tensor, longest: Any) -> tf.Tensor:
    """For [time, batch, beam], which beam each final one descends from."""
    has_next = _steps(parent_ids) + 1 < tf.minimum(longest, tf.shape(parent_ids)[0])[:, None]
    own = tf.zeros_like(parent_ids) + tf.range(tf.shape(parent_ids)[2])
    links = tf.where_v2(has_next, tf.roll(parent_ids, -1, 0), own)

    def step_back(beams: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        return tf.gather(parents, beams, batch_dims=1)

    return tf.scan(step_back, links, own[0], back_prop=False, reverse=True)


def gather_tree(
    step_ids: Any, parent_ids: Any, max_sequence_lengths: Any, end_token: Any, name: Any = None
) -> tf.Tensor:
    """Each final beam's ids, as [time, batch, beam]. After its first `end_token`, all are that."""
    with tf.name_scope(name, "GatherTree"):
        step_ids, longest = tf.convert_to_tensor(step_ids), tf.cast(max_sequence_lengths, tf.int32)
        ids = tf.gather(
            step_ids, _ancestors(tf.convert_to_tensor(parent_ids), longest), batch_dims=2
        )
        has_ended = tf.cumsum(tf.cast(tf.equal(ids, end_token), tf.int32)) > 0
        ids = tf.where_v2(has_ended | (_steps(ids) >= longest[:, None]), end_token, ids)
        ids.set_shape(step_ids.shape)
        return ids


def gather_tree_from_array(t: tf.Tensor, parent_ids: tf.Tensor, sequence_length: Any) -> tf.Tensor:
    """Puts values of [time, batch * beam, ...] in the order of the final beams."""
    lengths = tf.cast(sequence_length, tf.int32)
    beams = _ancestors(parent_ids, tf.reduce_max(lengths, 1))
    beams = tf.where_v2(_steps(beams) < lengths, beams, tf.range(tf.shape(beams)[2]))
    values = tf.reshape(t, tf.concat([tf.shape(beams), [-1]], 0))
    ordered = tf.reshape(tf.gather(values, beams, batch_dims=2), tf.shape(t))
    ordered.set_shape(t.shape)
    return ordered
