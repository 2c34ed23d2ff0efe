"""Works out which sizes are equal in every step, from the ops that compute them."""

import tensorflow as tf

from estrata.optimization.editing import constant, producer, source

# A number, or a name for a size that is known only at run time.
Size = int | str

SEGMENT_REDUCTIONS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
SEGMENT_GRADIENTS = tuple(f"{reduction}Grad" for reduction in SEGMENT_REDUCTIONS)
_INTEGERS = (tf.int32, tf.int64)


def sizes(tensor: tf.Tensor) -> list[Size] | None:
    """The elements of a shape, or of a single size. None if their number is unknown."""
    tensor = source(tensor)
    traced = None if tensor.op.control_inputs else _traced_sizes(tensor)
    if traced is not None:
        return traced
    count = tensor.shape.num_elements()
    if count is None or count > 8:
        return None
    return [f"{tensor.name}[{index}]" for index in range(count)]


def dimensions(tensor: tf.Tensor) -> list[Size] | None:
    """The tensor's shape. None if its rank is unknown."""
    tensor = source(tensor)
    if tensor.shape.rank is None:
        return None
    return [
        size if size is not None else _rows(tensor) if axis == 0 else f"{tensor.name}.shape[{axis}]"
        for axis, size in enumerate(tensor.shape.as_list())
    ]


def keeps_shape(old: list[Size] | None, new: list[Size] | None) -> bool:
    """Whether reshaping from `old` to `new`, which may have a -1, changes nothing."""
    if old is None or new is None or len(old) != len(new) or new.count(-1) > 1:
        return False
    return all(after in (before, -1) for before, after in zip(old, new, strict=True))


def filled_rows(segment_ids: tf.Tensor) -> tf.Operation | None:
    """The `SparseFillEmptyRows` of whose indices these are the first column."""
    column = producer(segment_ids, "StridedSlice")
    if column is None or _masks(column) != [1, 1, 0, 0, 2]:
        return None
    begin, _, strides = (constant(tensor) for tensor in column.inputs[1:])
    if begin != [0, 0] or strides != [1, 1]:
        return None
    return producer(column.inputs[0], "SparseFillEmptyRows")


def _traced_sizes(tensor: tf.Tensor) -> list[Size] | None:
    op = tensor.op
    match op.type:
        case "Const":
            value = constant(tensor) if tensor.shape.rank <= 1 else None
            return [value] if isinstance(value, int) else value
        case "Shape":
            return dimensions(op.inputs[0])
        case "Cast" if op.inputs[0].dtype in _INTEGERS and tensor.dtype in _INTEGERS:
            return sizes(op.inputs[0])
        case "Pack" | "ConcatV2" if tensor.shape.rank == 1:
            parts = [sizes(part) for part in op.inputs[: op.get_attr("N")]]
            return None if None in parts else [size for part in parts for size in part or ()]
        case "Prod":
            factors = sizes(op.inputs[0])
            return factors if factors and len(factors) == 1 else None
        case "Slice" | "GatherV2" | "StridedSlice" if op.inputs[0].shape.rank == 1:
            whole, part = sizes(op.inputs[0]), _part(op)
            return None if whole is None or part is None else whole[part] or None
    return None


def _part(op: tf.Operation) -> slice | None:
    """The elements of a vector that the op takes."""
    match op.type, [constant(tensor) for tensor in op.inputs[1:]]:
        case "Slice", [[int(begin)], [int(size)]]:
            return slice(begin, None if size == -1 else begin + size)
        case "GatherV2", [int(index), 0] if index >= 0:
            return slice(index, index + 1)
        case "StridedSlice", [[int(index)], _, [1]] if _masks(op) == [0, 0, 0, 0, 1]:
            return slice(index, index + 1 or None)
    return None


def _masks(strided_slice: tf.Operation) -> list[int]:
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    return [strided_slice.get_attr(f"{name}_mask") for name in names]


def _rows(tensor: tf.Tensor) -> Size:
    """The size of the first axis. A safe lookup has a row for each row of its ids."""
    op = source(tensor.op.inputs[2]).op if tensor.op.type == "Select" else tensor.op
    fill = filled_rows(op.inputs[2]) if op.type in SEGMENT_REDUCTIONS else None
    shape = sizes(fill.inputs[2]) if fill else None
    return shape[0] if shape else f"{tensor.name}.shape[0]"
