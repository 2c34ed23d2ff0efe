"""Crossed columns. Without a `hash_key`, contrib mixed hashes in a way that TensorFlow dropped."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as core

SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY = 0xDECAFCAFFE
_HASH_CONSTANT = 0x9E3779B97F4A7800 - 2**64  # As an int64. The hash overflows on purpose.


def _to_sparse(values: Any) -> tf.SparseTensor:
    if isinstance(values, tf.SparseTensor):
        return values
    shape = tf.shape(values, out_type=tf.int64)
    return tf.SparseTensor(tf.where(tf.fill(shape, True)), tf.reshape(values, [-1]), shape)


def _fingerprints(values: tf.Tensor) -> tf.Tensor:
    if values.dtype == tf.string:
        return tf.bitcast(tf.fingerprint(values), tf.int64)
    return tf.cast(values, tf.int64)


def _old_cross(inputs: Sequence[Any], buckets: int) -> tf.SparseTensor:
    sparse_first = sorted(inputs, key=lambda each: not isinstance(each, tf.SparseTensor))
    parts = [_to_sparse(each) for each in sparse_first]
    # Crossing the values' positions, as text, lists each row's combinations.
    combined = tf.sparse.cross(
        [p.with_values(tf.as_string(tf.range(tf.size(p.values)))) for p in parts]
    )
    positions = tf.strings.to_number(tf.string_split(combined.values, "_X").values, tf.int32)
    positions = tf.reshape(positions, [-1, len(parts)])
    total = tf.constant(SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY, tf.int64)
    for i, part in enumerate(parts):
        shifted = tf.bitwise.left_shift(total, 10) + tf.bitwise.right_shift(total, 4)
        fingerprints = tf.gather(_fingerprints(part.values), positions[:, i])
        total = tf.bitwise.bitwise_xor(total, fingerprints + shifted + _HASH_CONSTANT)
    return combined.with_values(tf.cast(tf.bitcast(total, tf.uint64) % buckets, tf.int64))


@dataclasses.dataclass(frozen=True)
class Crossed(core._CategoricalColumn):
    columns: tuple[Any, ...]
    hash_bucket_size: int
    hash_key: int | None

    @property
    def name(self) -> str:
        return "_X_".join(column.name for column in self.columns)

    @property
    def _num_buckets(self) -> int:
        return self.hash_bucket_size

    @property
    def _parse_example_spec(self) -> dict[str, Any]:
        return tf.feature_column.make_parse_example_spec(self.columns)

    def _inputs(self, inputs: Any) -> Iterator[Any]:
        """Yields the tensors to cross: bucket ids for a bucketized column, or else raw values."""
        for column in self.columns:
            if isinstance(column, Crossed):
                yield from column._inputs(inputs)
            elif hasattr(column, "boundaries"):
                yield column._get_sparse_tensors(inputs).id_tensor
            else:
                yield inputs.get(column.name)

    def _transform_feature(self, inputs: Any) -> tf.SparseTensor:
        parts = list(self._inputs(inputs))
        if self.hash_key:
            return tf.sparse.cross_hashed(parts, self.hash_bucket_size, self.hash_key)
        return _old_cross(parts, self.hash_bucket_size)

    def _get_sparse_tensors(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        return self.IdWeightPair(inputs.get(self), None)


def crossed_column(
    columns: Sequence[Any],
    hash_bucket_size: int,
    combiner: str = "sum",
    ckpt_to_load_from: str | None = None,
    tensor_name_in_ckpt: str | None = None,
    hash_key: int | None = None,
) -> Crossed:
    """As in 1.15, `tf.estimator`'s linear models read neither `combiner` nor the checkpoint."""
    if len(columns) < 2 or hash_bucket_size < 2:
        raise ValueError("A crossed column needs at least two columns and two buckets.")
    for column in columns:
        if not hasattr(column, "_num_buckets") or hasattr(column, "weight_feature_key"):
            raise TypeError(f"Only sparse, bucketized and crossed columns cross, not {column!r}.")
    by_name = tuple(sorted(columns, key=lambda column: column.name))
    return Crossed(by_name, hash_bucket_size, hash_key)
