"""Each graph is placed on a trainer and two ps, rewritten, and then run in this process."""

import numpy as np
import pytest
import tensorflow as tf

from estrata.optimization import ps_traffic, switch

tf1 = tf.compat.v1
TABLES = 4
# Within one device, TensorFlow would reorder sums, which changes their rounding.
AS_BUILT = tf1.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})


def plain(net):
    return net


def with_branches(net):
    weights = [tf1.get_variable(f"branch{i}", [4]) for i in range(4)]
    return tf1.cond(
        tf.equal(tf1.train.get_global_step() % 2, 0),
        lambda: net * weights[0] + weights[1],
        lambda: net * weights[2] - weights[3],
    )


def with_loop(net):
    scale, shift = (tf1.get_variable(name, [4]) for name in ("scale", "shift"))
    return tf1.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, x * scale + shift), (0, net))[1]


def with_lookup_of_a_lookup(net):
    ids = tf.argmax(net, 1)
    return net + sum(tf.gather(tf1.get_variable(f"second{i}", [4, 4]), ids) for i in range(4))


def with_variable_from_variables(net):
    first, second = (tf1.get_variable(name, [4]) for name in ("first", "second"))
    total = first + second
    return net * total + tf1.get_variable("third", initializer=total)


def with_imported_loop(net):
    with tf.Graph().as_default() as other:
        x = tf1.placeholder(tf.float32, [4], "x")
        tf.identity(tf1.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + 1), (0, x))[1], "y")
    return net + tf.import_graph_def(other.as_graph_def(), {"x": tf.ones([4])}, ["y:0"])[0]


def build(middle):
    tf1.set_random_seed(1)
    step = tf1.train.create_global_step()
    ids = np.random.default_rng(0).integers(50, size=(18, TABLES))
    batch = tf1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(ids).batch(4))
    batch = tf.unstack(batch.get_next(), axis=1)
    net = sum(tf.gather(tf1.get_variable(f"table{i}", [50, 4]), x) for i, x in enumerate(batch))
    penalty = sum(tf.nn.l2_loss(tf1.get_variable(f"dense{i}", [3, 3])) for i in range(4))
    loss = tf.reduce_sum(tf.nn.dropout(middle(net), 0.2) ** 2) + penalty
    return tf1.train.AdagradOptimizer(0.1).minimize(loss, step), penalty


def tensors_between_tasks(train_op):
    ops = ps_traffic._upstream([train_op])
    on_ps = {op: "/job:ps" in task for op, task in ps_traffic._tasks(ops).items()}
    return len({x for op in ops for x in op.inputs if on_ps[x.op] != on_ps[op]})


def train(middle, bundles, resources=True, tasks=2):
    setter = tf1.train.replica_device_setter(tasks, worker_device="/job:chief/task:0")
    with tf.Graph().as_default() as graph:
        with tf1.device(setter), tf1.variable_scope("model", use_resource=resources):
            train_op, penalty = build(middle)
            if bundles:
                ps_traffic.bundle_tensors(train_op)
        crossing = tensors_between_tasks(train_op)
        for op in graph.get_operations():
            op._set_device("")
        with tf1.Session(config=AS_BUILT) as session:
            for variable in tf1.global_variables():
                session.run(variable.initializer)
            for _ in range(5):
                session.run(penalty)  # As a hook might. It must not take one of the five batches.
                session.run(train_op)
            return session.run(tf1.global_variables()), crossing


@pytest.fixture
def control_flow_v1():
    tf1.disable_control_flow_v2()
    yield
    tf1.enable_control_flow_v2()


@pytest.mark.usefixtures("control_flow_v1")
@pytest.mark.parametrize(
    ("middle", "resources"),
    [
        (plain, False),
        (with_branches, True),
        (with_loop, True),
        (with_lookup_of_a_lookup, True),
        (with_variable_from_variables, True),
    ],
)
def test_fewer_tensors_cross_and_the_weights_are_the_same(middle, resources):
    (expected, before), (weights, after) = (train(middle, x, resources) for x in (False, True))
    np.testing.assert_equal(weights, expected)
    assert after < before * 0.7


def test_a_step_with_one_ps_sends_a_handful_of_tensors():
    assert train(plain, True, tasks=1)[1] <= 6


@pytest.mark.usefixtures("control_flow_v1")
def test_an_imported_loop_is_left_alone():
    assert train(with_imported_loop, True)[1] == train(with_imported_loop, False)[1]


def test_the_switch_turns_it_off(monkeypatch):
    monkeypatch.setenv(switch.VARIABLE, "0")
    assert train(plain, True, tasks=1)[1] > 4 * TABLES
