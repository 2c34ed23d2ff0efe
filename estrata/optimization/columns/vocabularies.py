"""Looks a feature up once, where the wide and the deep part each have a copy of its vocabulary.

Exact for tables that cannot change, are filled from equal constants or the same file, and are given
the same keys and default. Every table is still made, so exports and initialisers are as they were.
"""

from collections.abc import Hashable

import tensorflow as tf

from estrata.optimization.editing import consumers, operations, producer, replace, source

_INITIALIZERS = ("LookupTableImportV2", "InitializeTableV2", "InitializeTableFromTextFileV2")
_PURE = ("Const", "Cast", "ExpandDims", "Range", "Reshape", "Size")


def share_vocabulary_lookups() -> None:
    initialized = set(tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS))
    first: dict[Hashable, tf.Tensor] = {}
    for find in operations("LookupTableFindV2"):
        table = producer(find.inputs[0], "HashTableV2")
        initializers = consumers(table.outputs[0], *_INITIALIZERS) if table else []
        if len(initializers) != 1 or initializers[0] not in initialized or find.control_inputs:
            continue
        found = find.outputs[0]
        earlier = first.setdefault((_call(initializers[0], 1), _call(find, 1), find.device), found)
        if earlier is not found:
            replace(found, earlier)


def _call(op: tf.Operation, first_input: int = 0) -> Hashable:
    """A value that is equal for two ops only if they do the same with the same inputs."""
    attributes = sorted(
        (key, value.SerializeToString()) for key, value in op.node_def.attr.items() if key[0] != "_"
    )
    return op.type, *attributes, *map(_expression, op.inputs[first_input:])


def _expression(tensor: tf.Tensor) -> Hashable:
    op = producer(tensor, *_PURE)
    return _call(op) if op else source(tensor).name
