"""The built-in trainer: turns a table into a trained, evaluated SavedModel."""

import estrata  # noqa: F401  (Restores tf.estimator. Fastest if imported before TensorFlow.)
