"""How much of an evaluation input to read, when `EvalSpec.steps` is at stock's default of 100."""

from collections.abc import Sequence
from typing import Any, Literal

import tensorflow as tf

from estrata.lifecycle.training import graphs

DEFAULT_STEPS = 100
# An input that may be endless is taken to be so after this many batches.
MOST_BATCHES_OF_DOUBT = 10_000

Extent = Literal["finite", "endless", "unknown"]


class ExactSteps(tf.estimator.EvalSpec):
    """Of a call of `evaluate`, where `steps` has no default, and so 100 means 100."""


def is_default(spec: tf.estimator.EvalSpec) -> bool:
    return spec.steps == DEFAULT_STEPS and not isinstance(spec, ExactSteps)


def _repeats_for_ever(nodes: Sequence[Any]) -> bool:
    """Given the nodes of a graph, or of one of its functions."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == "RepeatDataset" or node.op.startswith("ShuffleAndRepeatDataset"):
            source = node.input[1 if node.op == "RepeatDataset" else 4].partition(":")[0]
            if source in constants and tf.make_ndarray(constants[source]) < 0:
                return True
    return False


def extent_of(session: graphs.Session, length: tf.Tensor | None) -> Extent:
    """`length` is the cardinality of the input, if that is a dataset."""
    batches = tf.data.UNKNOWN_CARDINALITY if length is None else session.run(length)
    if batches != tf.data.UNKNOWN_CARDINALITY:
        return "finite" if batches >= 0 else "endless"
    graph = session.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    kinds = {node.op for body in bodies for node in body}
    if session.graph.get_collection(tf.compat.v1.GraphKeys.QUEUE_RUNNERS):
        return "unknown"
    if any(map(_repeats_for_ever, bodies)):
        return "unknown" if "TakeDataset" in kinds else "endless"
    if "IteratorGetNext" not in kinds:
        return "endless"
    sources = ("GeneratorDataset", "RandomDataset")
    return "unknown" if any(kind.startswith(sources) for kind in kinds) else "finite"
