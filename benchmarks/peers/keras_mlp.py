"""estrata's network under Keras 2's `fit` with `steps_per_execution`, in memory. Prints rows/s."""

import json
import sys
import time

import numpy as np
import tensorflow as tf
import tf_keras as keras

data = dict(np.load(sys.argv[1]))
batch_size, steps, threads = map(int, sys.argv[2:])
tf.config.threading.set_intra_op_parallelism_threads(threads)
tf.config.threading.set_inter_op_parallelism_threads(threads)
widths = data["widths"].tolist()
quantities = int(data["quantities"])
size = data["gains"].shape[1] // quantities


class Network(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.increments = self.add_weight("increments", data["gains"].shape)
        self.ids = self.add_weight("ids", (int(data["id_rows"]), size))
        hidden = [keras.layers.Dense(width, "relu") for width in widths[1:-1]]
        self.dense = keras.Sequential([*hidden, keras.layers.Dense(widths[-1])])

    def call(self, inputs: tuple[tf.Tensor, ...]) -> tf.Tensor:
        rows, shares = inputs
        knots = tf.cumsum(self.increments * data["gains"])
        knots -= tf.reduce_sum(knots * data["averaging"], 0, keepdims=True)
        table = tf.concat([tf.reshape(knots, [-1, size]), self.ids], 0)
        terms = tf.reshape(tf.gather(table, rows) * shares[..., None], [-1, rows.shape[1] * size])
        *parts, ids = tf.split(terms, [quantities * size] * 3 + [-1], 1)
        return self.dense(tf.concat([tf.add_n(parts), ids], 1))


network = Network()
# The legacy Adam is the fused op, and the faster of Keras's two on a CPU.
network.compile(keras.optimizers.legacy.Adam(1e-3), "mse", steps_per_execution=100)
count = len(data["targets"]) // batch_size
rows, shares, targets = (
    data[name][: count * batch_size].reshape(count, batch_size, *data[name].shape[1:])
    for name in ("rows", "shares", "targets")
)
batches = tf.data.Dataset.from_tensor_slices(((rows, shares), targets)).cache().repeat()
marks: list[float] = []
clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(time.perf_counter()))
network.fit(batches, epochs=3, steps_per_epoch=steps // 2, verbose=0, callbacks=[clock])
print(json.dumps(steps * batch_size / (marks[-1] - marks[0])))
