"""Feature columns give the same outputs and weights with fewer ops."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from estrata.optimization import rewrites, switch
from tests.estrata.optimization.random_columns import Model

tf1, fc = tf.compat.v1, tf.feature_column
CONFIG = tf1.ConfigProto(device_count={"CPU": 2})


def ops_of_step(session, fetches, feed):
    """Runs a step, and gives the nodes that were left of it after Grappler."""
    metadata = tf1.RunMetadata()
    session.run(fetches, feed, tf1.RunOptions(output_partition_graphs=True), metadata)
    return [node for part in metadata.partition_graphs for node in part.node if node.op != "Const"]


def count_types(nodes):
    return collections.Counter(node.op for node in nodes)


def train(seed):
    """The losses, outputs and variables, and the ops of a step."""
    with tf.Graph().as_default() as graph:
        model = Model(seed)
        fetches = [model.loss, model.outputs, model.train_op]
        start = [tf1.variables_initializer(model.variables), tf1.tables_initializer()]
        rewrites.finish()
        assert bool(switch.notes()) == switch.is_enabled()
        with tf1.Session(config=CONFIG) as session:
            session.run(start)
            first, *batches = model.batches()
            ops = count_types(ops_of_step(session, fetches, first))
            steps = [session.run(fetches, feed)[:2] for feed in batches]
            values = tf.nest.flatten([steps, session.run(model.variables)])
    with tf.Graph().as_default():
        tf.import_graph_def(graph.as_graph_def(add_shapes=True))
    return values, ops


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))]
)
def test_random_columns_train_to_the_same_weights_with_fewer_ops(seed, monkeypatch):
    values, ops = train(seed)
    monkeypatch.setenv(switch.VARIABLE, "0")
    expected, stock_ops = train(seed)
    for found, wanted in zip(values, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-7, equal_nan=False)
    assert ops.total() < 0.9 * stock_ops.total()
    assert ops["_Send"] <= stock_ops["_Send"]


def test_a_wide_sum_is_rounded_as_in_stock(monkeypatch):
    def logits():
        with tf.Graph().as_default():
            words = tf1.placeholder(tf.string, [None])
            features = {f"c{index}": words for index in range(12)}
            columns = [fc.categorical_column_with_hash_bucket(key, 50) for key in features]
            total = tf1.feature_column.linear_model(
                features, [*columns, fc.crossed_column(["c0", "c1"], 50)]
            )
            draw = np.random.default_rng(0)
            start = [v.assign(draw.normal(size=v.shape)) for v in tf1.global_variables()]
            rewrites.finish()
            with tf1.Session() as session:
                session.run(start)
                return session.run(total, {words: [str(index) for index in range(50)]})

    found = logits()
    monkeypatch.setenv(switch.VARIABLE, "0")
    np.testing.assert_array_equal(found, logits())


def embed(column, ids, optimizer):
    rows = tf1.feature_column.input_layer({"id": ids}, [fc.embedding_column(column, 2)])
    loss = tf.reduce_sum(rows)
    return loss, optimizer.minimize(loss)


def test_an_id_beyond_the_table_is_still_an_error_and_updates_nothing():
    with tf.Graph().as_default():
        ids = tf1.placeholder(tf.int64, [None])
        column = fc.categorical_column_with_identity("id", 5)
        _, train_op = embed(column, ids, tf1.train.GradientDescentOptimizer(1.0))
        rewrites.finish()
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            before = session.run(tf1.trainable_variables())
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"= 7 is not in \[0, 5\)"):
                session.run(train_op, {ids: [1, 7]})
            np.testing.assert_array_equal(session.run(tf1.trainable_variables()), before)


@pytest.mark.parametrize("optimizer", [tf1.train.AdagradOptimizer, tf1.train.AdamOptimizer])
def test_a_step_copies_no_table(optimizer):
    with tf.Graph().as_default():
        words = tf1.sparse_placeholder(tf.string, [None, None])
        fetches = embed(fc.categorical_column_with_hash_bucket("id", 5), words, optimizer(0.1))
        rewrites.finish()
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            nodes = ops_of_step(session, fetches, {words: ([[0, 0]], ["a"], [2, 1])})
    # Reading a whole variable copies it, once any op has used it by rows.
    whole = {node.input[0] for node in nodes if node.op == "ReadVariableOp"}
    by_rows = {node.input[0] for node in nodes if node.op.startswith(("ResourceG", "ResourceS"))}
    assert by_rows
    assert not whole & by_rows
