"""The parts of `tf.contrib.learn` that programs use with a `tf.estimator.Estimator`."""
