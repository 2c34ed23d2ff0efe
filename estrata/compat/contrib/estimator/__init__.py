"""What `tf.contrib.estimator` had, and `tf.estimator` did not take over."""
