"""The columns of `tf.contrib.layers`, as columns that `tf.estimator` takes.

A sparse column's `combiner` was read only by `tf.contrib.learn`'s linear models.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as core


def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: Any = None,
    dtype: tf.DType = tf.float32,
    normalizer: Callable[[tf.Tensor], tf.Tensor] | None = None,
) -> Any:
    return core._numeric_column(column_name, (dimension,), default_value, dtype, normalizer)


def bucketized_column(source_column: Any, boundaries: Sequence[float]) -> Any:
    return core._bucketized_column(source_column, list(dict.fromkeys(boundaries)))


def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: tf.DType = tf.string
) -> Any:
    return core._categorical_column_with_hash_bucket(column_name, hash_bucket_size, dtype)


def sparse_column_with_keys(
    column_name: str,
    keys: Iterable[Any],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> Any:
    return core._categorical_column_with_vocabulary_list(
        column_name, list(keys), dtype, default_value
    )


def sparse_column_with_vocabulary_file(
    column_name: str,
    vocabulary_file: str,
    num_oov_buckets: int = 0,
    vocab_size: int | None = None,
    default_value: int = -1,
    combiner: str = "sum",
    dtype: tf.DType = tf.string,
) -> Any:
    default = None if num_oov_buckets else default_value
    return core._categorical_column_with_vocabulary_file(
        column_name, vocabulary_file, vocab_size, num_oov_buckets, default, dtype
    )


class Integerized(core._HashedCategoricalColumn):
    """A column of integers whose bucket is the value modulo `hash_bucket_size`."""

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        ids = core._to_sparse_input_and_drop_ignore_values(inputs.get(self.key))
        return ids.with_values(tf.cast(ids.values, tf.int64) % self.hash_bucket_size)


def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: tf.DType = tf.int64
) -> Integerized:
    if not dtype.is_integer or bucket_size < 1:
        raise ValueError(f"{column_name} needs an integer dtype and a bucket_size of at least 1.")
    return Integerized(column_name, bucket_size, dtype)


def weighted_sparse_column(
    sparse_id_column: Any, weight_column_name: str, dtype: tf.DType = tf.float32
) -> Any:
    return core._weighted_categorical_column(sparse_id_column, weight_column_name, dtype)


class OneHot(core._IndicatorColumn):
    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_one_hot"


def one_hot_column(sparse_id_column: Any) -> OneHot:
    return OneHot(sparse_id_column)


@dataclasses.dataclass(frozen=True)
class Embedding(core._DenseColumn):
    """An embedding column whose variable is named `weights`, unlike `tf.feature_column`'s."""

    sparse_id_column: Any
    dimension: int
    combiner: str = "mean"
    initializer: Any = dataclasses.field(default=None, compare=False)
    ckpt_to_load_from: str | None = None
    tensor_name_in_ckpt: str | None = None
    max_norm: float | None = None
    trainable: bool = True

    def __post_init__(self) -> None:
        if bool(self.ckpt_to_load_from) != bool(self.tensor_name_in_ckpt):
            raise ValueError("Give both ckpt_to_load_from and tensor_name_in_ckpt, or neither.")

    @property
    def name(self) -> str:
        return f"{self.sparse_id_column.name}_embedding"

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return tf.TensorShape([self.dimension])

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return self.sparse_id_column._parse_example_spec

    def _transform_feature(self, inputs: Any) -> Any:
        return inputs.get(self.sparse_id_column)

    def _get_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        rows = self.sparse_id_column._num_buckets
        normal = tf.truncated_normal_initializer(stddev=1 / math.sqrt(rows))
        default_collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MODEL_VARIABLES]
        table = tf.get_variable(
            "weights",
            [rows, self.dimension],
            initializer=normal if self.initializer is None else self.initializer,
            trainable=bool(trainable and self.trainable),
            collections=list({*default_collections, *(weight_collections or ())}),
        )
        if self.ckpt_to_load_from:
            parts = table if isinstance(table, tf.Variable) else list(table)
            tf.train.init_from_checkpoint(self.ckpt_to_load_from, {self.tensor_name_in_ckpt: parts})
        ids, weights = self.sparse_id_column._get_sparse_tensors(inputs)
        return tf.nn.safe_embedding_lookup_sparse(
            table, ids, weights, self.combiner, max_norm=self.max_norm
        )
