"""The optimizers of `tf.contrib.opt`. Their slots are named as in its checkpoints."""
