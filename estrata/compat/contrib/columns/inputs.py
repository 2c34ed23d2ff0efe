"""From the columns of `tf.contrib.layers` to a network's input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as core

from estrata.compat.contrib.columns import crosses, simple

# The order of the input's parts, which the next layer's weights in a checkpoint depend on.
_KINDS = (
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


def _place(column: Any) -> list[Any]:
    """By kind, then by the columns that it is made from, then by name."""
    if type(column) not in _KINDS:
        raise ValueError(f"For {column!r}, use tf.feature_column.input_layer.")
    sources = [getattr(column, name, None) for name in ("source_column", "categorical_column")]
    sources = [*filter(None, sources), *getattr(column, "columns", ())]
    return [_KINDS.index(type(column)), [_place(source) for source in sources], column.name]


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
        for column in sorted(feature_columns, key=_place):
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
