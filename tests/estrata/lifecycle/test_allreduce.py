"""All-reduce between threads, over real sockets, against one session on the global batch."""

import concurrent.futures
import contextlib
import socket
import uuid

import numpy as np
import pytest
import tensorflow as tf

from estrata.engines.layout import reserved_port
from estrata.errors import ClusterError, ModelError
from estrata.lifecycle.cluster import CHIEF, Cluster, Role
from estrata.lifecycle.training import graphs, ring, server
from estrata.lifecycle.training.allreduce import Lockstep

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


def dataset_of_fixed(batches):
    return dataset_of(batches).unbatch().batch(len(batches[0]), drop_remainder=True)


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


def count(x):
    return tf.cast(tf.shape(x)[0], tf.float32)


def penalty():
    return 0.1 * tf.add_n([tf.nn.l2_loss(v) for v in v1.trainable_variables()])


def weights_of(errors):
    """Some are zero, and they total differently on each trainer."""
    return tf.stop_gradient(tf.nn.relu(errors + 1) + tf.cast(errors < -2, tf.float32))


LOSSES = {
    "average_loss": lambda e: tf.nn.compute_average_loss(e**2, global_batch_size=8),
    "average_loss_of_rows": lambda e: tf.nn.compute_average_loss(e**2),
    "constant_and_penalty": lambda e: tf.reduce_sum(e**2) / 4 + penalty(),
    "reciprocal": lambda e: tf.reduce_sum(e**2) * (1 / count(e)),
    "each_row_divided": lambda e: tf.reduce_sum(e**2 / count(e)),
    "counted_by_ones": lambda e: tf.reduce_sum(e**2) / tf.reduce_sum(tf.ones([tf.shape(e)[0]])),
    "mixture": lambda e: tf.reduce_mean(e**2) + 0.1 * tf.nn.l2_loss(e) + penalty(),
    "nonzero_weights": lambda e: v1.losses.compute_weighted_loss(e**2, weights_of(e)),
    "weighted_mean": lambda e: v1.losses.compute_weighted_loss(
        e**2, weights_of(e), reduction=v1.losses.Reduction.MEAN
    ),
    "weights_that_total_one": lambda e: tf.reduce_sum(
        e**2 * (tf.exp(e) / tf.reduce_sum(tf.exp(e)))
    ),
    "masked": lambda e: tf.reduce_mean(tf.boolean_mask(e**2, e > -4)),
    "keras": lambda e: tf.keras.__internal__.losses.compute_weighted_loss(e**2, weights_of(e)),
    "root": lambda e: tf.sqrt(tf.reduce_mean(e**2)),
    "columns_first": lambda e: tf.reduce_sum(tf.reduce_mean(tf.stack([e**2, e], 1), 0)),
    "dot_product": lambda e: tf.tensordot(e, e, 1) / 8,
    "worst": lambda e: tf.reduce_logsumexp(e) + tf.reduce_max(e**2),
    "unreduced": lambda e: e**2,
}


def descending(make_loss):
    return lambda errors: (tf.zeros([]), descend(make_loss(errors)))


def weighted_mean_on_a_tape(errors):
    variables = v1.trainable_variables()
    with tf.GradientTape() as tape:
        losses = (tf.stop_gradient(errors) - variables[1][0]) ** 2
        loss = v1.losses.compute_weighted_loss(losses, weights_of(errors)) + penalty()
    return loss, tf.keras.optimizers.legacy.SGD(0.1).minimize(loss, variables[1:], tape=tape)


def clipping(clip):
    def train(errors):
        loss, variables = tf.reduce_mean(errors**2), v1.trainable_variables()
        pairs = zip(clip(tf.gradients(loss, variables)), variables, strict=True)
        return loss, v1.train.GradientDescentOptimizer(0.1).apply_gradients(pairs)

    return train


def by_hand(errors, noise=0.0):
    """As BERT's optimizer does: it assigns to the variables, and knows of no strategy."""
    loss, variables = tf.reduce_mean(errors**2), v1.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    updates = []
    for gradient, variable in zip(gradients, variables, strict=True):
        moment = tf.Variable(tf.zeros(variable.shape), trainable=False)
        step = 0.9 * moment + tf.multiply(0.1, gradient)
        step += tf.random.normal([], stddev=noise) if noise else 0.0
        updates += [variable.assign(variable - step), moment.assign(step)]
    return loss, tf.group(updates)


def accumulated(errors):
    loss, last = tf.reduce_sum(errors**2) / 8, v1.trainable_variables()[1]
    total = tf.Variable(tf.zeros_like(last), trainable=False)
    with tf.control_dependencies([total.assign_add(tf.gradients(loss, last)[0])]):
        optimizer = v1.train.GradientDescentOptimizer(0.01)
        return loss, optimizer.apply_gradients([(total.read_value(), last)])


def with_a_penalty_on_the_gradient(errors):
    loss, last = tf.reduce_mean(errors**2), v1.trainable_variables()[1]
    return loss, descend(loss + 0.01 * tf.nn.l2_loss(tf.gradients(loss, last)[0]))


TRAINING = {
    **{name: descending(make_loss) for name, make_loss in LOSSES.items()},
    "weighted_tape": weighted_mean_on_a_tape,
    "clipped_together": clipping(lambda each: tf.clip_by_global_norm(each, 0.5)[0]),
    "clipped_by_norm": clipping(lambda each: [tf.clip_by_norm(x, 0.5) for x in each]),
    "clipped_by_value": clipping(lambda each: [tf.clip_by_value(x, -0.1, 0.1) for x in each]),
    "by_hand": by_hand,
    "accumulated": accumulated,
    "second_order": with_a_penalty_on_the_gradient,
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


def in_lockstep(train, shares, make_dataset=dataset_of, scales_as_stock=False):
    def work(own):
        with tf.Graph().as_default():
            lockstep = Lockstep(own, lambda: tf.nest.flatten(batch_of([40, 41])))
            batch = lockstep.stage(make_dataset(shares[own.index]))
            strategy = lockstep.strategy(scales_as_stock)
            with strategy.scope():
                errors = errors_of(*batch, seed=own.index)
                # Only the chief has this gradient, as it might for a summary.
                shown = [] if own.index else tf.gradients(errors, v1.trainable_variables()[1])
                loss, train_op = strategy.extended.call_for_each_replica(train, [errors])
            lockstep.adopt(tf.estimator.EstimatorSpec("train", loss=loss, train_op=train_op))
            with v1.Session(config=ONE_THREAD) as session:
                session.run(v1.global_variables_initializer())
                lockstep.start(session)
                while lockstep.vote(session, False, False).rows:
                    session.run([train_op, shown])
                return session.run(v1.trainable_variables())

    return on_trainers(len(shares), work)


def assert_as_alone(of_trainers, train, dataset, steps):
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        batch = v1.data.make_one_shot_iterator(dataset()).get_next()
        _, train_op = train(errors_of(*batch, seed=0))
        session.run(v1.global_variables_initializer())
        for _ in range(steps):
            session.run(train_op)
        expected = session.run(v1.trainable_variables())
    for weights in of_trainers:
        for found, alone in zip(weights, expected, strict=True):
            np.testing.assert_allclose(found, alone, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", TRAINING)
def test_uneven_shares_give_the_weights_of_one_process(name):
    found = in_lockstep(TRAINING[name], SHARES)
    assert_as_alone(found, TRAINING[name], lambda: dataset_of(GLOBAL_BATCHES), 4)


OF_UNKNOWN_SIZES = {
    **{name: LOSSES[name] for name in ("counted_by_ones", "columns_first")},
    "time_major": lambda e: tf.reduce_sum(e**2) / tf.cast(tf.shape(e[None])[1], tf.float32),
}


@pytest.mark.parametrize("name", OF_UNKNOWN_SIZES)
def test_the_shapes_of_tensorflow_1_give_the_weights_of_one_process(name):
    """In these, an unknown size is a `Dimension`, and is not `None`."""
    train = descending(OF_UNKNOWN_SIZES[name])
    v1.disable_v2_tensorshape()
    try:
        found = in_lockstep(train, SHARES)
    finally:
        v1.enable_v2_tensorshape()
    assert_as_alone(found, train, lambda: dataset_of(GLOBAL_BATCHES), 4)


EVEN_SHARES = [[[0, 1, 2]], [[1, 8, 9]]]
EVEN_BATCHES = [[0, 1, 2, 1, 8, 9]]
OF_FIXED_BATCHES = {
    "static_size": lambda e: tf.reduce_sum(e**2) / e.shape[0],
    **{name: LOSSES[name] for name in ("average_loss", "keras", "reciprocal", "mixture")},
}


@pytest.mark.parametrize("name", OF_FIXED_BATCHES)
def test_batches_of_a_fixed_size_give_the_weights_of_one_process(name):
    train = descending(OF_FIXED_BATCHES[name])
    found = in_lockstep(train, EVEN_SHARES, dataset_of_fixed)
    assert_as_alone(found, train, lambda: dataset_of_fixed(EVEN_BATCHES), 1)


def keras_descending(make_loss):
    def train(errors):
        loss = make_loss(errors)
        updates = tf.keras.optimizers.legacy.SGD(0.01).get_updates(loss, v1.trainable_variables())
        return loss, updates[0]

    return train


def by_a_head(errors):
    spec = tf.estimator.RegressionHead().create_estimator_spec(
        {},
        "train",
        errors[:, None],
        tf.zeros_like(errors)[:, None],
        tf.keras.optimizers.legacy.SGD(0.01),
        v1.trainable_variables(),
    )
    return spec.loss, spec.train_op


# What stock's gradient is over two replicas of three rows, as a multiple of the sum's.
STOCK_SCALES = {
    "v1_mean": (descending(lambda e: tf.reduce_mean(e**2)), 1 / 6),
    "v1_average_loss": (descending(LOSSES["average_loss"]), 1 / 16),
    "v1_sum": (descending(lambda e: v1.losses.compute_weighted_loss(e**2, reduction=SUM)), 1),
    "keras_mean": (keras_descending(lambda e: tf.reduce_mean(e**2)), 1 / 3),
    "keras_average_loss": (keras_descending(LOSSES["average_loss_of_rows"]), 1 / 6),
    "head": (by_a_head, 1 / 6),
}


@pytest.mark.parametrize("name", STOCK_SCALES)
def test_a_script_with_its_own_strategy_gets_the_scaling_of_stock(name):
    train, scale = STOCK_SCALES[name]
    found = in_lockstep(train, EVEN_SHARES, scales_as_stock=True)
    scaled = descending(lambda errors: scale * tf.reduce_sum(errors**2))
    assert_as_alone(found, scaled, lambda: dataset_of(EVEN_BATCHES), 1)


def test_a_loss_that_is_reduced_out_of_sight_is_refused():
    train = descending(tf.function(tf.reduce_sum, autograph=False))
    with pytest.raises(ModelError, match="return a loss for each row"):
        in_lockstep(train, EVEN_SHARES)


@pytest.mark.parametrize(
    "train",
    [
        lambda errors: by_hand(errors, noise=0.1),
        lambda errors: (tf.zeros([]), v1.trainable_variables()[1].assign_sub([errors[:1]] * 4)),
    ],
    ids=["noise", "no_gradient"],
)
def test_an_update_that_differs_between_trainers_is_refused(train):
    with pytest.raises(ModelError, match="would drift apart"):
        in_lockstep(train, EVEN_SHARES)


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_learning_rate_is_of_the_step_before_it_advances(use_resource):
    def train(errors):
        keys = [v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.GLOBAL_STEP]
        step = v1.Variable(np.int64(0), False, collections=keys, use_resource=use_resource)
        loss, last = tf.reduce_mean(errors**2), v1.trainable_variables()[1]
        (gradient,) = tf.gradients(loss, last)
        with tf.control_dependencies([gradient]):  # So that it would lose any race.
            rate = tf.cast(step, tf.float32)
        return loss, tf.group(last.assign_sub(rate * gradient), step.assign(step + 1))

    found = in_lockstep(train, EVEN_SHARES)
    assert_as_alone(found, train, lambda: dataset_of(EVEN_BATCHES), steps=0)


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
def test_a_loss_is_known_for_a_sum_or_a_mean_by_its_graph(losses):
    for name, make in losses.items():
        with tf.Graph().as_default():
            weight = tf.Variable([1.0, 2.0])
            loss = make(v1.placeholder(tf.float32, [None, 2]) * weight, weight)
            assert graphs.is_summed(loss) == (losses is SUMMED), name


def test_a_feature_that_is_always_empty_does_not_count_the_rows():
    assert int(graphs.batch_rows({"a": tf.zeros([0, 5]), "b": tf.zeros([5])})) == 5


@pytest.mark.parametrize(
    "within",
    [
        lambda f: f(),
        lambda f: tf.function(f)(),
        lambda f: tf.cond(v1.placeholder(tf.bool, []), f, f),
    ],
    ids=["plain", "function", "branch"],
)
def test_reading_a_variable_is_told_from_changing_it(within):
    with tf.Graph().as_default():
        read, changed = tf.Variable(0.0), tf.Variable(0.0)
        within(lambda: changed.assign_add(read + 1).read_value())
        assert graphs.writers(changed) and not graphs.writers(read)
