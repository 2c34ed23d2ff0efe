"""The cells and wrappers of `tf.contrib.rnn` that TensorFlow no longer has."""
