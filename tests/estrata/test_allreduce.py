"""All-reduce between threads, over real sockets, against one session on the global batch."""

import concurrent.futures
import contextlib
import socket
import uuid

import numpy as np
import pytest
import tensorflow as tf

from estrata.cluster import CHIEF, Cluster, Role
from estrata.engines.layout import reserved_port
from estrata.errors import ClusterError
from estrata.training import graphs, ring, server
from estrata.training.allreduce import Lockstep

v1 = tf.compat.v1
SUM = v1.losses.Reduction.SUM
# Each trainer has a thread of its own, as if it were a process, and none to spare.
ONE_THREAD = v1.ConfigProto(use_per_session_threads=True, inter_op_parallelism_threads=1)


def listen(port, is_port_taken=False):
    return ring.listen(Cluster({CHIEF: (f"127.0.0.1:{port}",)}, Role(CHIEF)), is_port_taken)


def on_trainers(count, work, timeout=30):
    """What `work(ring)` returns on each trainer."""
    addresses, name = [], uuid.uuid4().hex
    with contextlib.ExitStack() as ports:
        for _ in range(count):
            addresses.append(("127.0.0.1", listen(ports.enter_context(reserved_port()))))

    def run(index):
        own = ring.Ring(name, addresses, index, timeout)
        with own.opened:
            return work(own)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("size", [5, 3_000_001], ids=["small", "beyond_any_buffer"])
def test_every_trainer_gets_the_same_sums_and_joined_rows(count, size):
    def arrays(index):
        numbers = np.random.default_rng(index).random(size, np.float32)
        return [numbers, np.array(2**40 + index)], [np.full((index, 3), index, np.float64)]

    results = on_trainers(count, lambda own: own.link().combine(*arrays(own.index)))
    everyones = [arrays(index) for index in range(count)]
    for (numbers, whole), (rows,) in results:
        assert numbers.tobytes() == results[0][0][0].tobytes()
        assert np.abs(numbers - sum(summed[0] for summed, _ in everyones)).max() < 1e-6
        assert whole.shape == () and whole == sum(summed[1] for summed, _ in everyones)
        np.testing.assert_array_equal(rows, np.concatenate([x for _, (x,) in everyones]))


@pytest.mark.parametrize("hangs_up", [True, False], ids=["gone", "silent"])
def test_a_lost_neighbour_breaks_the_ring(hangs_up):
    failed = concurrent.futures.Future()

    def work(own):
        link = own.link()
        link.gather([np.ones(1)])
        if own.index == 0:
            with pytest.raises(ring.BrokenRingError):
                link.gather([np.ones(1)])
            failed.set_result(None)
        elif not hangs_up:
            failed.result(60)
        return own.is_broken

    assert on_trainers(2, work, timeout=60 if hangs_up else 2) == [True, False]


def test_the_port_is_on_loopback_and_a_taken_one_is_named_or_avoided():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ClusterError, match=f"could not listen on 127.0.0.1:{port}"):
            listen(port)
        other = listen(port, is_port_taken=True)
    assert other != port and server.is_reachable(f"127.0.0.1:{other}")
    assert not server.is_reachable(f"127.0.0.2:{other}")


def batch_of(rows):
    """Ids repeat within a batch and across trainers, and most of the table is never used."""
    rows = np.array(rows, np.int64)
    return {"ids": np.stack([rows % 3, rows // 2], 1)}, np.sin(rows).astype(np.float32)


def dataset_of(batches):
    signature = {"ids": tf.TensorSpec([None, 2], tf.int64)}, tf.TensorSpec([None])
    return tf.data.Dataset.from_generator(
        lambda: map(batch_of, batches), output_signature=signature
    )


def errors_of(features, labels, seed):
    random = np.random.default_rng(seed)
    table = tf.Variable(random.normal(size=(50, 4)), dtype=tf.float32)
    last = tf.Variable(random.normal(size=(4, 1)), dtype=tf.float32)
    return (tf.reduce_sum(tf.gather(table, features["ids"]), 1) @ last)[:, 0] - labels


def minimizing(make_optimizer):
    def train(errors):
        loss, variables = tf.reduce_mean(errors**2), v1.trainable_variables()
        pairs = zip(tf.gradients(loss, variables), variables, strict=True)
        return loss, make_optimizer().apply_gradients(pairs)

    return train


def descend(loss):
    return v1.train.GradientDescentOptimizer(0.01).minimize(loss)


def sum_then_a_reported_mean(errors):
    loss = v1.losses.compute_weighted_loss(errors**2, reduction=SUM)
    return v1.losses.compute_weighted_loss(tf.abs(errors)), descend(loss)


def mean_then_a_reported_sum(errors):
    loss = v1.losses.compute_weighted_loss(errors**2)
    reported = v1.losses.compute_weighted_loss(tf.abs(errors), reduction=SUM)
    return reported, descend(loss)


def sum_on_a_tape(errors):
    variables = v1.trainable_variables()
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((tf.stop_gradient(errors) - variables[1][0]) ** 2)
    optimizer = tf.keras.optimizers.legacy.SGD(0.01)
    return loss, optimizer.minimize(loss, variables[1:], tape=tape)


def a_reduction_for_each_of_many_values(errors):
    loss, last = tf.reduce_mean(errors**2), v1.trainable_variables()[1]
    (gradient,) = tf.gradients(loss, last)
    context = tf.distribute.get_replica_context()
    parts = [context.all_reduce("MEAN", gradient * i) for i in range(8)]
    return loss, last.assign_sub(1e-3 * tf.add_n(parts))


TRAINING = {
    "sgd": minimizing(lambda: v1.train.GradientDescentOptimizer(0.05)),
    "momentum": minimizing(lambda: v1.train.MomentumOptimizer(0.02, 0.9)),
    "adagrad": minimizing(lambda: v1.train.AdagradOptimizer(0.1)),
    "adam": minimizing(lambda: v1.train.AdamOptimizer(0.1)),
    "keras_adam": minimizing(lambda: tf.keras.optimizers.legacy.Adam(0.1)),
    "summed": sum_then_a_reported_mean,
    "averaged": mean_then_a_reported_sum,
    "tape": sum_on_a_tape,
    "many": a_reduction_for_each_of_many_values,
}
# By trainer and step. One has an empty batch, one ends early, and one has no rows at all.
SHARES = [
    [[0, 1, 2, 3], [4, 5, 6], [], [7]],
    [[1, 8, 9], [10], [11, 12]],
    [],
]
GLOBAL_BATCHES = [[0, 1, 2, 3, 1, 8, 9], [4, 5, 6, 10], [11, 12], [7]]


@pytest.mark.parametrize("name", TRAINING)
def test_uneven_shares_give_the_weights_of_one_process(name):
    def in_lockstep(own):
        with tf.Graph().as_default():
            lockstep = Lockstep(own, lambda: tf.nest.flatten(batch_of([40, 41])))
            batch = lockstep.stage(dataset_of(SHARES[own.index]))
            strategy = lockstep.strategy()
            with strategy.scope():
                loss, train_op = strategy.extended.call_for_each_replica(
                    lambda: TRAINING[name](errors_of(*batch, seed=own.index))
                )
            lockstep.adopt(tf.estimator.EstimatorSpec("train", loss=loss, train_op=train_op))
            with v1.Session(config=ONE_THREAD) as session:
                session.run(v1.global_variables_initializer())
                lockstep.start(session)
                while lockstep.vote(session, False, False).rows:
                    session.run(train_op)
                return session.run(v1.trainable_variables())

    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        batch = v1.data.make_one_shot_iterator(dataset_of(GLOBAL_BATCHES)).get_next()
        _, train_op = TRAINING[name](errors_of(*batch, seed=0))
        session.run(v1.global_variables_initializer())
        for _ in GLOBAL_BATCHES:
            session.run(train_op)
        expected = session.run(v1.trainable_variables())
    for weights in on_trainers(3, in_lockstep):
        for found, alone in zip(weights, expected, strict=True):
            np.testing.assert_allclose(found, alone, atol=1e-5)


def test_a_sparse_gradient_travels_as_its_distinct_rows():
    """A table of this size could not be made dense."""

    def work(own):
        with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
            rows = tf.constant([7, 10**12 - own.index, 7], tf.int64)
            gradient = tf.IndexedSlices(
                tf.ones([3, 2], tf.bfloat16), rows, tf.constant([10**13, 2])
            )
            strategy = Lockstep(own, list).strategy()
            with strategy.scope():
                return session.run(strategy.extended.reduce_to("SUM", gradient, "/cpu:0"))

    for total in on_trainers(2, work):
        assert total.indices.tolist() == [7, 10**12, 7, 10**12 - 1]
        assert total.values.astype(float).tolist() == [[2, 2], [1, 1]] * 2


def test_text_and_sparse_and_ragged_features_reach_the_step_unchanged():
    def work(own):
        with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
            ragged = tf.ragged.constant([["a", "é"], []])
            lockstep = Lockstep(own, list)
            batch = lockstep.stage(tf.data.Dataset.from_tensors((ragged.to_sparse(), ragged)))
            lockstep.strategy()
            step = v1.train.create_global_step()
            lockstep.adopt(tf.estimator.EstimatorSpec("train", loss=tf.zeros([]), train_op=step.op))
            session.run(step.initializer)
            lockstep.start(session)
            assert lockstep.vote(session, False, False) == (4, False, False)
            read = session.run([tf.sparse.to_dense(batch[0]), batch[1].to_tensor()])
            assert lockstep.vote(session, own.index == 1, False) == (0, True, False)
            return [each.tolist() for each in read]

    assert on_trainers(2, work) == [[[[b"a", "é".encode()], [b"", b""]]] * 2] * 2


def count(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


SUMMED = {
    "reduce_sum": lambda x, w: tf.reduce_sum(x),
    "losses": lambda x, w: v1.losses.compute_weighted_loss(x, x, reduction=SUM),
    "keras": lambda x, w: tf.keras.losses.MeanSquaredError("sum")(x, x * w),
    "scaled_and_penalised": lambda x, w: 0.5 * tf.reduce_sum(x) + tf.reduce_mean(w**2),
    "of_each_rows_mean": lambda x, w: tf.reduce_sum(tf.reduce_mean(x, 1)),
    "list_of_sums": lambda x, w: tf.reduce_sum([tf.reduce_sum(x), tf.nn.l2_loss(x)]),
}
AVERAGED = {
    "reduce_mean": lambda x, w: tf.reduce_mean(tf.reduce_sum(x, 1)),
    "losses": lambda x, w: v1.losses.compute_weighted_loss(x, x),
    "keras": lambda x, w: tf.keras.losses.MeanSquaredError()(x, x * w),
    "penalised": lambda x, w: tf.reduce_mean(x) + tf.nn.l2_loss(w),
    "with_a_penalty_on_rows": lambda x, w: tf.reduce_mean(x) + 1e-4 * tf.nn.l2_loss(x * w),
    "divided": lambda x, w: tf.reduce_sum(x) / 32,
    "times_a_reciprocal": lambda x, w: tf.reduce_sum(x) * (1 / count(x)),
    "weights_that_total_one": lambda x, w: tf.reduce_sum(x * (x / tf.reduce_sum(x))),
    "of_each_columns_mean": lambda x, w: tf.reduce_sum(tf.reduce_mean(x, 0)),
    "list_of_means": lambda x, w: tf.reduce_sum([tf.reduce_mean(x), tf.reduce_mean(x**2)]),
}


@pytest.mark.parametrize("losses", [SUMMED, AVERAGED], ids=["sums", "means"])
def test_a_loss_is_known_for_a_sum_or_a_mean_by_its_graph_and_by_its_gradient(losses):
    for name, make in losses.items():
        with tf.Graph().as_default():
            weight = tf.Variable([1.0, 2.0])
            loss = make(v1.placeholder(tf.float32, [None, 2]) * weight, weight)
            trained = graphs.differentiated(tf.gradients(loss, weight))
            assert graphs.is_summed(loss) == graphs.is_summed(*trained) == (losses is SUMMED), name


def test_a_feature_that_is_always_empty_does_not_count_the_rows():
    assert int(graphs.batch_rows({"a": tf.zeros([0, 5]), "b": tf.zeros([5])})) == 5
