"""The ready model_fn and input_fn package: a table goes in, an evaluated SavedModel comes out."""

import estrata  # noqa: F401  (It restores tf.estimator, and is quickest before TensorFlow loads.)
