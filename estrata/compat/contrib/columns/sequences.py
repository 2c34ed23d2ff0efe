"""The input layer of sequence columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column, feature_column_v2


def sequence_input_layer(
    features: Mapping[str, Any],
    feature_columns: Any,
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The columns side by side in order of name, as [batch, steps, width], and the lengths."""
    is_one = hasattr(feature_columns, "name")
    columns: Iterable[Any] = [feature_columns] if is_one else feature_columns
    inputs = feature_column._LazyBuilder(features)
    parts, lengths = [], []
    with tf.variable_scope(None, "sequence_input_layer"):
        for column in sorted(columns, key=lambda column: column.name):
            if hasattr(column, "_get_sequence_dense_tensor"):
                with tf.variable_scope(None, column._var_scope_name):
                    values, length = column._get_sequence_dense_tensor(
                        inputs, weight_collections, trainable
                    )
                width = column._variable_shape.num_elements()
            elif hasattr(column, "get_sequence_dense_tensor"):  # Numbers, which have no variable.
                cache = feature_column_v2.FeatureTransformationCache(features)
                values, length = column.get_sequence_dense_tensor(cache, None)
                width = column.variable_shape.num_elements()
            else:
                raise ValueError(
                    f"{column.name} is no dense sequence column. Use sequence_numeric_column, or "
                    "an embedding_column or indicator_column of a sequence_categorical_column."
                )
            parts.append(tf.reshape(values, [tf.shape(values)[0], tf.shape(values)[1], width]))
            lengths.append(length)
        message = "The sequence columns of a row must be equally long."
        checks = [tf.assert_equal(lengths[0], other, message=message) for other in lengths[1:]]
        with tf.control_dependencies(checks):
            return tf.concat(parts, -1), tf.identity(lengths[0])
