"""Lets a request that can hold neither NaN nor null mark a missing value with a set number."""

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

# Short to write, and within the range of float32, the type of an array column's values.
MISSING = -1e38


def _nodes(name: str, sent: str, dtype: tf.DType) -> list[tf.compat.v1.NodeDef]:
    """The nodes that compute the tensor `name` from the input `sent`."""
    with tf.Graph().as_default() as graph:
        values = tf.compat.v1.placeholder(dtype, name=sent)
        with tf.name_scope(f"{sent}_read"):
            # In float32, since a JSON parser may be off in the last digit of a double.
            is_missing = tf.equal(tf.cast(values, tf.float32), MISSING)
            read = tf.where(is_missing, tf.constant(np.nan, dtype), values)
        tf.identity(read, name)
    return [node for node in graph.as_graph_def().node if node.name != sent]


def with_marker(saved_model: bytes) -> bytes:
    """Rewrites an estrata export's `saved_model.pb` so that float inputs read `MISSING` as NaN."""
    model = saved_model_pb2.SavedModel.FromString(saved_model)
    for meta_graph in model.meta_graphs:
        nodes = {node.name: node for node in meta_graph.graph_def.node}
        for signature in meta_graph.signature_def.values():
            for info in signature.inputs.values():
                name, dtype = info.name.removesuffix(":0"), tf.as_dtype(info.dtype)
                if not dtype.is_floating or name.endswith("_sent"):
                    continue
                # The last new node takes the input's old name, and so feeds all its consumers.
                sent = f"{name}_sent"
                if name in nodes:
                    nodes.pop(name).name = sent
                    meta_graph.graph_def.node.extend(_nodes(name, sent, dtype))
                info.name = f"{sent}:0"
    return bytes(model.SerializeToString(deterministic=True))
