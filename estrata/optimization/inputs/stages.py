"""The ops of a `tf.data` pipeline: what kind each is, and how to build it on another input."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from estrata.optimization.inputs.values import copy_op

# The name of each stage that estrata adds and that must not pass for the user's.
OWN = "estrata"
MAPS = ("Map", "ParallelMap", "MapAndBatch")
BATCHES = ("Batch", "ParallelBatch", "PaddedBatch", "MapAndBatch")
# The stateful ops that give the same result however often, and whenever, they run.
LOOKUPS = ("LookupTableFindV2", "LookupTableSizeV2")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_REPEATABLE = re.compile(
    r"(?!Generator|DataService|Sql)\w+Dataset(V\d)?|Dummy\w+|HashTableV2|Assert|MatchingFiles"
    r"|Anonymous\w*SeedGenerator|ReadFile|If|While"
)


def kind(op: tf.Operation) -> str:
    """Such as "Batch" for a BatchDatasetV2. It is empty if the op makes no dataset."""
    match = re.fullmatch(r"(?:Experimental)?(\w+)Dataset(?:V\d)?", op.type)
    return match[1] if match else ""


def is_own(node: Any) -> bool:
    return "metadata" in node.attr and bool(node.attr["metadata"].s[2:] == OWN.encode())


def specs(op: tf.Operation) -> tuple[tf.TensorSpec, ...]:
    """The tensors of one element. Readers of files do not declare theirs."""
    attrs = op.node_def.attr
    if kind(op) in ("TFRecord", "TextLine", "FixedLengthRecord"):
        return (tf.TensorSpec([], tf.string),)
    dtypes = op.get_attr("output_types" if "output_types" in attrs else "Toutput_types")
    shapes = map(tf.TensorShape, op.get_attr("output_shapes"))
    return tuple(map(tf.TensorSpec, shapes, dtypes))


def as_dataset(variant: tf.Tensor) -> tf.data.Dataset:
    """A dataset whose elements are flat tuples of tensors."""
    return tf.data.experimental.from_variant(variant, specs(variant.op))


def declared(dataset: tf.data.Dataset, elements: Sequence[tf.TensorSpec]) -> tf.data.Dataset:
    """The same dataset, with these static shapes."""
    variant = tf.data.experimental.to_variant(dataset)
    return tf.data.experimental.from_variant(variant, tuple(elements))


def unbatched(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """`Dataset.unbatch`, without the map that it adds for sparse tensors."""
    return as_dataset(
        tf.raw_ops.UnbatchDataset(
            input_dataset=tf.data.experimental.to_variant(dataset),
            output_types=[spec.dtype for spec in dataset.element_spec],
            output_shapes=[spec.shape[1:] for spec in dataset.element_spec],
        )
    )


def copy_onto(op: tf.Operation, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same stage, on an input whose elements are like those of its own."""
    return as_dataset(copy_op(op, [tf.data.experimental.to_variant(dataset), *op.inputs[1:]])[0])


def move_onto(op: tf.Operation, dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The same stage, which never looks into an element, on elements of another kind."""
    types, shapes = tf.compat.v1.AttrValue(), tf.compat.v1.AttrValue()
    for spec in dataset.element_spec:
        types.list.type.append(spec.dtype.as_datatype_enum)
        shapes.list.shape.append(spec.shape.as_proto())
    inputs = [tf.data.experimental.to_variant(dataset), *op.inputs[1:]]
    return as_dataset(copy_op(op, inputs, output_types=types, output_shapes=shapes)[0])


def unfused(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Adds a stage that does nothing, so that `tf.data` does not fuse those on either side of it.

    A shuffle and a repeat give another order once fused, and a map and a batch another error.
    """
    return dataset.take(1 << 62, name=OWN)


def batch_size(op: tf.Operation) -> int:
    """The size of a stage's batches, or 0 if it is known only when the graph runs."""
    return int(tf.get_static_value(op.inputs[-3 if kind(op) == "MapAndBatch" else 1]) or 0)


def drops_remainder(op: tf.Operation) -> bool | None:
    known = op.inputs[-1].dtype == tf.bool and tf.get_static_value(op.inputs[-1])
    return None if known is None else bool(known)


def captures(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The tensors that a stage passes to its function after the element."""
    return list(op.inputs[1 : 1 + len(op.get_attr("Targuments"))])


def definition(name: str) -> Any:
    """The `FunctionDef` of this name, in the default graph or one that encloses it."""
    graph = tf.compat.v1.get_default_graph()
    while not graph._is_function(name):
        graph = graph.outer_graph
    return graph._get_function(name).cached_definition


def function_name(op: tf.Operation) -> str:
    return str(op.get_attr("predicate" if kind(op) == "Filter" else "f").name)


def upstream(tensors: Sequence[tf.Tensor]) -> set[tf.Operation]:
    seen, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        if (op := pending.pop()) not in seen:
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return seen


def _op_types(node: Any) -> Iterator[str]:
    yield node.op
    for value in node.attr.values():
        for function in (value.func, *value.list.func):
            for inner in definition(function.name).node_def if function.name else ():
                yield from _op_types(inner)


def has_state(op_type: str) -> bool:
    op_def = tf.compat.v1.get_default_graph().op_def_for_type(op_type)
    return "PyFunc" in op_type or (op_def.is_stateful and op_type not in (*LOOKUPS, *CALLS))


def can_read_ahead(variant: tf.Tensor) -> bool:
    """Whether a dataset can be read early unnoticed: it calls no Python, and draws nothing."""
    # Other ops run once, before the first element is read.
    stages = [op for op in upstream([variant]) if kind(op)]
    types = {each for op in stages for each in _op_types(op.node_def)}
    return all(_REPEATABLE.fullmatch(each) or not has_state(each) for each in types)
