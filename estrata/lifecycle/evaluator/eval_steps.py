"""How much of an evaluation input to read, when `EvalSpec.steps` is at stock's default of 100."""

from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from estrata.lifecycle.training import graphs

DEFAULT_STEPS = 100
# An input of unknown length counts as endless after this many batches.
MAX_BATCHES_IF_UNKNOWN = 10_000

InputLength = Literal["finite", "endless", "unknown"]


class ExactSteps(tf.estimator.EvalSpec):
    """The spec of a direct `evaluate` call. Its `steps` has no default, so 100 means 100."""


def is_default(spec: tf.estimator.EvalSpec) -> bool:
    return spec.steps == DEFAULT_STEPS and not isinstance(spec, ExactSteps)


def _repeats_for_ever(nodes: Sequence[Any]) -> bool:
    """Whether the nodes of a graph, or of one function, call `repeat()` with no count."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "RepeatDataset" or node.op.startswith("ShuffleAndRepeatDataset"):
            count = node.input[1 if node.op == "RepeatDataset" else 4].partition(":")[0]
            if count in constants and tf.make_ndarray(constants[count]) < 0:
                return True
    return False


def input_length(session: graphs.Session, length: tf.Tensor | None) -> InputLength:
    """Whether the session's input ends. `length` is its cardinality, if it is a dataset."""
    batches = tf.data.UNKNOWN_CARDINALITY if length is None else session.run(length)
    if batches != tf.data.UNKNOWN_CARDINALITY:
        return "finite" if batches >= 0 else "endless"
    graph = session.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    op_types = {node.op for body in bodies for node in body}
    if session.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS):
        return "unknown"
    if any(map(_repeats_for_ever, bodies)):
        return "unknown" if "TakeDataset" in op_types else "endless"
    if "IteratorGetNext" not in op_types:
        return "endless"
    open_ended = ("GeneratorDataset", "RandomDataset")
    return "unknown" if any(op.startswith(open_ended) for op in op_types) else "finite"
