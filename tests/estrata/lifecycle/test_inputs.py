"""What the trainers compare, to learn whether their input needs sharding."""

import numpy as np
import tensorflow as tf

from estrata.lifecycle.cluster import CHIEF, WORKER, Cluster, Role
from estrata.lifecycle.training import rereading
from estrata.lifecycle.training.inputs import TrainingInput


def test_an_input_that_names_an_absent_gpu_can_still_be_compared(tmp_path):
    def input_fn():
        rows = tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.range(9).batch(3))
        with tf.device("/gpu:7"):
            return rows.get_next() * 2

    estimator = tf.estimator.Estimator(lambda features: None, tmp_path)
    cluster = Cluster({CHIEF: ("127.0.0.1:1",), WORKER: ("127.0.0.1:2",)}, Role(CHIEF))
    rows = TrainingInput(estimator, tf.estimator.TrainSpec(input_fn), estimator.config, cluster)
    assert rows.fingerprint == rereading.digest([np.array([0, 2, 4])])
