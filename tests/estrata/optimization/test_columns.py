"""Feature columns give the same outputs and weights with fewer ops."""

import numpy as np
import pytest
import tensorflow as tf

from estrata.optimization import rewrites, switch
from tests.estrata.optimization.random_columns import Model

tf1, fc = tf.compat.v1, tf.feature_column
CONFIG = tf1.ConfigProto(device_count={"CPU": 2})


def needed_ops(*fetches):
    """The ops that a step would run, if Grappler left it alone."""
    found, waiting = set(), [getattr(fetch, "op", fetch) for fetch in tf.nest.flatten(fetches)]
    while waiting:
        op = waiting.pop()
        if op not in found:
            found.add(op)
            waiting += [*op.control_inputs, *(tensor.op for tensor in op.inputs)]
    return found


def train(model):
    """Each step's loss, then the outputs and the variables."""
    with tf1.Session(config=CONFIG) as session:
        session.run([tf1.variables_initializer(model.variables), tf1.tables_initializer()])
        batches = list(model.batches())
        losses = [session.run([model.loss, model.train_op], feed)[0] for feed in batches]
        return [losses, *session.run([*model.outputs, *model.variables], batches[2])]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 24))]
)
def test_random_columns_train_to_the_same_weights_with_fewer_ops(seed):
    with tf.Graph().as_default():
        expected = train(Model(seed))
    with tf.Graph().as_default():
        model = Model(seed)
        before = len(needed_ops(model.train_op))
        rewrites.finish()
        assert switch.notes()
        assert len(needed_ops(model.train_op)) < 0.9 * before
        saved = tf1.get_default_graph().as_graph_def(add_shapes=True)
        for found, wanted in zip(train(model), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, equal_nan=False)
    with tf.Graph().as_default():
        tf.import_graph_def(saved)
