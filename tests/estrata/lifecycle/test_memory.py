import sys

import pytest

from tests.support import run

# Python's own collections are off, as they in effect are once a process holds many objects.
SCRIPT = """
import gc, sys, weakref
import numpy as np, tensorflow as tf

tf1, graphs, counts = tf.compat.v1, weakref.WeakSet(), []
ROUNDS = 5

def rows():
    graph = tf1.get_default_graph()
    graph.ballast = np.ones(10_000_000)  # As large constants would be, but quicker to make.
    graphs.add(graph)
    counts.append(len(graphs))
    return tf.data.Dataset.from_tensors(([[1.0]], [[2.0]])).repeat(100)

def model_fn(features, labels, mode):
    y = features * tf1.get_variable("w", [])
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, y)
    loss = tf.reduce_mean((y - labels) ** 2)
    step = tf1.train.GradientDescentOptimizer(0.1).minimize(loss, tf1.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

gc.freeze()
gc.disable()
config = tf.estimator.RunConfig(sys.argv[1], save_checkpoints_steps=1)
estimator = tf.estimator.Estimator(model_fn, config=config)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(rows, ROUNDS),
    tf.estimator.EvalSpec(rows, steps=1, throttle_secs=0),
)
for call in (estimator.train, estimator.evaluate):
    for _ in range(ROUNDS):
        call(rows, steps=1)
for _ in range(ROUNDS):
    list(estimator.predict(rows))
print(len(counts), max(counts))
"""


@pytest.mark.slow
def test_the_graphs_of_earlier_calls_and_evaluations_are_released(tmp_path):
    built, most_alive = run(sys.executable, "-m", "estrata", "-c", SCRIPT, tmp_path).stdout.split()
    assert int(built) >= 20
    assert int(most_alive) <= 5
