"""Points each iterator of the finished graph at a faster pipeline with the same elements.

The graph is finished, so no op of the user's gets another random seed. The original pipeline stays
in it unused: an input's identity and length are the same with this rewrite and without.
"""

import tensorflow as tf

from estrata.optimization import switch
from estrata.optimization.inputs import stages
from estrata.optimization.inputs.planning import Planner

# With more, each pipeline is short, and rewriting them all takes longer than it saves.
_MAX_PIPELINES = 4
# A one-shot iterator holds a copy of its constants, and a graph is limited to 2 GB.
_MAX_COPIED_BYTES = 1 << 25
_STARTS = ("MakeIterator", "MultiDeviceIteratorInit", "OneShotIterator")


def _one_shot_dataset(iterator: tf.Operation) -> tf.Tensor | None:
    """The dataset of which a one-shot iterator's function holds a copy, under the same name."""
    function = stages.definition(iterator.get_attr("dataset_factory").name)
    if function.ByteSize() > _MAX_COPIED_BYTES:
        return None
    nodes = {node.name: node for node in function.node_def}

    def is_copy(name: str, original: tf.Tensor) -> bool:
        node, op = nodes[name.partition(":")[0]], original.op
        attrs = op.node_def.attr
        return (
            node.op == op.type
            and all(node.attr[key] == attrs[key] for key in attrs if not key.startswith("_"))
            and all(map(is_copy, node.input, op.inputs))
        )

    (result,) = function.ret.values()
    variant = iterator.graph.get_operation_by_name(result.partition(":")[0]).outputs[0]
    return variant if is_copy(result, variant) else None


def _rewrite(start: tf.Operation) -> None:
    is_one_shot = start.type == "OneShotIterator"
    original = _one_shot_dataset(start) if is_one_shot else start.inputs[0]
    planner = Planner()
    if original is None or (faster := planner.rewrite(original)) is original:
        return
    if is_one_shot:
        iterator = tf.compat.v1.data.make_one_shot_iterator(stages.as_dataset(faster))
        for op in start.outputs[0].consumers():
            op._update_input(list(op.inputs).index(start.outputs[0]), iterator._iterator_resource)
    else:
        start._update_input(0, faster)
    for note in planner.notes:
        switch.note(note)


def rewrite() -> None:
    graph = tf.compat.v1.get_default_graph()
    ops = graph.get_operations()
    starts = [op for op in ops if op.type in _STARTS]
    # A saved position fits only the pipeline that it was saved from.
    if len(starts) > _MAX_PIPELINES or any(op.type == "SerializeIterator" for op in ops):
        return
    for start in starts:
        with graph.name_scope("batched_input/"), graph.colocate_with(start, ignore_existing=True):
            try:
                _rewrite(start)
            except Exception:  # An input that is not understood still runs as it was written.
                tf.get_logger().debug("The input was not rewritten.", exc_info=True)
