"""`tf.contrib.seq2seq`. Programs subclass these, so their `_attributes` keep 1.15's names."""
