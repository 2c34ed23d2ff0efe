"""The embedding functions of `tf.contrib.layers`, which tf-slim left out."""

from typing import Any

import tensorflow.compat.v1 as tf
import tf_slim

from estrata.compat.contrib.signatures import Redeclared

# A combiner of None means "mean".
safe_embedding_lookup_sparse = Redeclared(tf.nn.safe_embedding_lookup_sparse, combiner=None)


def embedding_lookup_unique(
    params: Any, ids: Any, partition_strategy: str = "mod", name: str | None = None
) -> tf.Tensor:
    """`tf.nn.embedding_lookup`, but a repeated id is fetched only once."""
    with tf.name_scope(name, "EmbeddingLookupUnique"):
        ids = tf.convert_to_tensor(ids)
        distinct, indices = tf.unique(tf.reshape(ids, [-1]))
        indices = tf.ensure_shape(tf.reshape(indices, tf.shape(ids)), ids.shape)
        return tf.gather(tf.nn.embedding_lookup(params, distinct, partition_strategy), indices)


def embed_sequence(
    ids: Any,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: Any = None,
    reuse: Any = None,
) -> tf.Tensor:
    """Maps ids of shape [batch, length] to embeddings of shape [batch, length, embed_dim]."""
    shape = [vocab_size, embed_dim] if vocab_size and embed_dim else None
    if not shape and not reuse:
        raise ValueError("embed_sequence needs vocab_size and embed_dim, unless reuse is set.")
    options = {"initializer": initializer, "regularizer": regularizer, "trainable": trainable}
    with tf.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        table = tf_slim.model_variable("embeddings", shape, **options)
        return (embedding_lookup_unique if unique else tf.nn.embedding_lookup)(table, ids)


def bow_encoder(
    ids: Any,
    vocab_size: int,
    embed_dim: int,
    sparse_lookup: bool = True,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: Any = None,
    reuse: Any = None,
) -> tf.Tensor:
    """The mean embedding of each row's ids. With `sparse_lookup`, a dense id of 0 is padding."""
    is_sparse = isinstance(ids, tf.SparseTensor)
    if not (vocab_size and embed_dim):
        raise ValueError("bow_encoder needs vocab_size and embed_dim.")
    if is_sparse and not sparse_lookup:
        raise TypeError("The ids are a SparseTensor, so sparse_lookup must be True.")
    options = {"initializer": initializer, "regularizer": regularizer, "trainable": trainable}
    with tf.variable_scope(scope, "bow_encoder", [ids], reuse=reuse):
        table = tf_slim.model_variable("embeddings", [vocab_size, embed_dim], **options)
        if not sparse_lookup:
            return tf.reduce_mean(tf.nn.embedding_lookup(table, ids), axis=1)
        ids = ids if is_sparse else tf.sparse.from_dense(ids)
        return safe_embedding_lookup_sparse(table, ids, default_id=0)
