"""How rows are held between stages. Each tensor of each row costs time, so fewer are faster."""

import collections
from collections.abc import Sequence

import tensorflow as tf

from estrata.optimization.inputs.values import Dense, Ragged, Sparse, Value, as_ragged, require


def serialize(sparse: tf.SparseTensor) -> tf.Tensor:
    return tf.io.serialize_sparse(sparse, out_type=tf.variant)


class Layout:
    """Rows as the pipeline wrote them: a tensor for each component."""

    def pack(self, rows: Sequence[Value]) -> list[tf.Tensor]:
        require(all(isinstance(row, Dense) and None not in row.shape for row in rows))
        return [row.values for row in rows]

    def unpack(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        return [Dense(tensor) for tensor in tensors]

    def pack_one(self, row: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Takes one row as the pipeline wrote it."""
        return list(row)

    def unpack_one(self, tensors: Sequence[tf.Tensor]) -> tuple[tf.Tensor, ...]:
        """Gives one row as the pipeline wrote it."""
        row = []
        for value in self.unpack([tensor[None] for tensor in tensors]):
            if isinstance(value, Sparse):
                size = tf.size(value.rows.values, tf.int64)
                indices = tf.range(size)[:, None]
                row.append(serialize(tf.SparseTensor(indices, value.rows.values, [size])))
            else:
                row.append(value.values[0] if isinstance(value, Dense) else value.values)
        return tuple(row)


class Indices(Layout):
    """The rows of `from_tensor_slices`, as their numbers. A shuffle ignores what it shuffles."""

    def __init__(self, arrays: Sequence[tf.Tensor]) -> None:
        self._arrays = arrays

    def unpack(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        return [Dense(tf.gather(array, tensors[0])) for array in self._arrays]


class Packed(Layout):
    """Components of one type and shape are stacked, and each of varying length is one variant."""

    def __init__(self, rows: Sequence[Value]) -> None:
        self._count = len(rows)
        self._sparse = {i for i, row in enumerate(rows) if isinstance(row, Sparse)}
        self._lists: dict[int, tf.DType] = {}
        groups = collections.defaultdict(list)
        for i, row in enumerate(rows):
            if isinstance(row, Dense) and None not in row.shape:
                groups[row.values.dtype, tuple(row.shape)].append(i)
            else:
                self._lists[i] = _ragged(row).values.dtype
        self._groups = list(groups.values())

    def pack(self, rows: Sequence[Value]) -> list[tf.Tensor]:
        tensors = [tf.stack([rows[i].values for i in group], 1) for group in self._groups]
        for i in self._lists:
            ragged = _ragged(rows[i])
            variants = tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=[ragged.splits], rt_dense_values=ragged.values, batched_input=True
            )
            variants.set_shape([None])
            tensors.append(variants)
        return tensors

    def unpack(self, tensors: Sequence[tf.Tensor]) -> list[Value]:
        rows: dict[int, Value] = {}
        for group, stacked in zip(self._groups, tensors, strict=False):
            rows |= zip(group, map(Dense, tf.unstack(stacked, len(group), 1)), strict=True)
        for i, variants in zip(self._lists, tensors[len(self._groups) :], strict=True):
            (splits,), values = tf.raw_ops.RaggedTensorFromVariant(
                encoded_ragged=variants,
                input_ragged_rank=0,
                output_ragged_rank=1,
                Tvalues=self._lists[i],
            )
            values.set_shape([None])
            splits.set_shape([None])
            rows[i] = (
                Sparse(Ragged(values, splits)) if i in self._sparse else Ragged(values, splits)
            )
        return [rows[i] for i in range(self._count)]

    def pack_one(self, row: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        rows: list[Value] = []
        for i, tensor in enumerate(row):
            if i in self._sparse:
                parts = tf.raw_ops.DeserializeSparse(serialized_sparse=tensor, dtype=self._lists[i])
                tensor = parts.sparse_values
            if i in self._lists:
                rows.append(Ragged(tensor, tf.stack([0, tf.size(tensor, tf.int64)])))
            else:
                rows.append(Dense(tensor[None]))
        return [tensor[0] for tensor in self.pack(rows)]


def _ragged(row: Value) -> Ragged:
    return row.rows if isinstance(row, Sparse) else as_ragged(row)
