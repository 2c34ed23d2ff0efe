"""What a tensor of a function on one record becomes when the function runs on many at once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf


class UnsupportedError(Exception):
    """No rule shows that the rewrite would be exact, so the input stays as it was written."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """A tensor of one shape in every row, stacked along a new first axis.

    `source` is the op that last computed its numbers, which `elementwise` needs to know.
    """

    values: tf.Tensor
    source: str = ""

    @property
    def shape(self) -> list[int | None]:
        require(self.values.shape.rank is not None)
        return list(self.values.shape.as_list()[1:])


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """A vector whose length varies: row i is `values[splits[i]:splits[i + 1]]`."""

    values: tf.Tensor
    splits: tf.Tensor
    source: str = ""

    @classmethod
    def of(cls, tensor: tf.RaggedTensor, source: str = "") -> "Ragged":
        return cls(tensor.values, tensor.row_splits, source)

    def tensor(self) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_row_splits(self.values, self.splits, validate=False)

    def lengths(self) -> tf.Tensor:
        return self.splits[1:] - self.splits[:-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """A serialized `SparseTensor` of rank 1 with no gaps, as a `VarLenFeature` gives."""

    rows: Ragged


@dataclasses.dataclass(frozen=True, eq=False)
class SparseIndices:
    """The `indices` of such a `SparseTensor`."""

    splits: tf.Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class SparseShape:
    """The `dense_shape` of such a `SparseTensor`."""

    splits: tf.Tensor


# One of the classes above, or a plain tensor, which is the same for every row.
Value: TypeAlias = Any
# Takes an op of the function on one record, and its inputs. Gives its output, or a list of them.
# If it succeeds, each row has the bits that the op would give. If the op would fail for some row,
# it fails too.
Rule: TypeAlias = Callable[..., Value]


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def is_shared(*values: Value) -> bool:
    return all(isinstance(value, tf.Tensor) for value in values)


def constant(value: Value) -> Any:
    """The Python value of a tensor that is known before the graph runs."""
    known: Any = tf.get_static_value(value) if is_shared(value) else None
    require(known is not None)
    return known.tolist() if hasattr(known, "tolist") else known


def row_shape(value: Value) -> list[int | None]:
    if isinstance(value, Dense):
        return value.shape
    if isinstance(value, Ragged):
        return [None]
    require(is_shared(value) and value.shape.rank is not None)
    return list(value.shape.as_list())


def row_count(values: Sequence[Value]) -> tf.Tensor:
    first = next(value for value in values if not is_shared(value))
    if isinstance(first, Dense):
        return tf.shape(first.values)[0]
    return tf.size((first.rows if isinstance(first, Sparse) else first).splits) - 1


def checked(condition: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    check = tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=["Not for a whole batch"])
    with tf.control_dependencies([check]):
        return tf.identity(tensor)


def as_dense(value: Value, length: int | None = None) -> Dense:
    """A `Ragged` becomes a `Dense` that fails unless all its rows have the same length."""
    if isinstance(value, Ragged):
        lengths = value.lengths()
        width = lengths[0] if length is None else tf.constant(length, tf.int64)
        values = checked(tf.equal(lengths, width), value.values)
        return Dense(tf.reshape(values, [tf.size(lengths, tf.int64), width]), value.source)
    require(isinstance(value, Dense))
    return Dense(value.values, value.source)


def as_ragged(value: Value) -> Ragged:
    if isinstance(value, Ragged):
        return value
    require(isinstance(value, Dense) and len(value.shape) == 1)
    rows, width = tf.unstack(tf.shape(value.values, tf.int64))
    return Ragged(tf.reshape(value.values, [-1]), tf.range(rows + 1) * width, value.source)


def for_each_row(value: Value, others: Sequence[Value]) -> Value:
    """Repeats a shared tensor for as many rows as the others have."""
    if not is_shared(value):
        return value
    shape = row_shape(value)
    require(None not in shape)
    repeated = tf.broadcast_to(value, [row_count(others), *shape])
    repeated.set_shape([None, *shape])
    return Dense(repeated)


def copy_op(op: tf.Operation, inputs: Sequence[tf.Tensor], **changed: Any) -> list[tf.Tensor]:
    """Adds an op like this one to the default graph, with other inputs and changed attributes."""
    attrs = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    for name, value in changed.items():
        attrs[name] = tf.compat.v1.AttrValue(i=value) if isinstance(value, int) else value
    copied = tf.compat.v1.get_default_graph().create_op(
        op.type, list(inputs), [x.dtype for x in op.outputs], name=op.name, attrs=attrs
    )
    return list(copied.outputs)
