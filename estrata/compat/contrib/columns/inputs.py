"""Builds a network's input layer from feature columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as core
from tensorflow.python.feature_column import feature_column_v2

from estrata.compat.contrib.columns import crosses, simple

# 1.15 joined the columns in this order, and a checkpoint's next layer depends on it.
_COLUMN_ORDER = (
    core._BucketizedColumn,
    crosses.Crossed,
    simple.Embedding,
    simple.OneHot,
    core._NumericColumn,
    core._HashedCategoricalColumn,
    simple.Integerized,
    core._VocabularyListCategoricalColumn,
    core._VocabularyFileCategoricalColumn,
    core._WeightedCategoricalColumn,
)


def _sort_key(column: Any) -> list[Any]:
    """Orders columns by class, then by their source columns, then by name."""
    if type(column) not in _COLUMN_ORDER:
        raise ValueError(f"For {column!r}, use tf.feature_column.input_layer.")
    attributes = ("source_column", "categorical_column", "sparse_id_column")
    sources = [getattr(column, name, None) for name in attributes]
    sources = [*filter(None, sources), *getattr(column, "columns", ())]
    return [_COLUMN_ORDER.index(type(column)), list(map(_sort_key, sources)), column.name]


def input_from_feature_columns(
    columns_to_tensors: Mapping[str, Any],
    feature_columns: Iterable[Any],
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
    scope: Any = None,
    cols_to_outs: dict[Any, tf.Tensor] | None = None,
) -> tf.Tensor:
    inputs, parts = core._LazyBuilder(columns_to_tensors), {}
    with tf.variable_scope(scope, "input_from_feature_columns"):
        for column in sorted(feature_columns, key=_sort_key):
            if column in parts:
                raise ValueError(f"The column {column.name} is listed twice.")
            if not isinstance(column, core._DenseColumn):
                raise ValueError(f"Wrap {column.name} in an embedding_column or a one_hot_column.")
            with tf.variable_scope(None, column.name):
                values = column._get_dense_tensor(inputs, weight_collections, trainable)
            # As in 1.15, numbers keep their width, whatever `dimension` says.
            parts[column] = tf.layers.flatten(values)
        if cols_to_outs is not None:
            cols_to_outs.update(parts)
        return tf.concat(list(parts.values()), 1)


def create_feature_spec_for_parsing(feature_columns: Any) -> dict[str, Any]:
    is_dict = isinstance(feature_columns, dict)
    columns = feature_columns.values() if is_dict else feature_columns
    return tf.feature_column.make_parse_example_spec(columns)


def sequence_input_layer(
    features: Mapping[str, Any],
    feature_columns: Any,
    weight_collections: Sequence[str] | None = None,
    trainable: bool = True,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the columns concatenated in name order, as [batch, steps, width], and the lengths."""
    is_single_column = hasattr(feature_columns, "name")
    columns: Iterable[Any] = [feature_columns] if is_single_column else feature_columns
    inputs = core._LazyBuilder(features)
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
                    f"{column.name} is not a dense sequence column. Use sequence_numeric_column, "
                    "or an embedding_column or indicator_column of a sequence_categorical_column."
                )
            parts.append(tf.reshape(values, [tf.shape(values)[0], tf.shape(values)[1], width]))
            lengths.append(length)
        message = "The sequence columns of a row must be equally long."
        checks = [tf.assert_equal(lengths[0], other, message=message) for other in lengths[1:]]
        with tf.control_dependencies(checks):
            return tf.concat(parts, -1), tf.identity(lengths[0])
