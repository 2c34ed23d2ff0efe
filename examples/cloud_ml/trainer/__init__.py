"""A training package in the usual Cloud ML shape. It uses stock TensorFlow and nothing else."""
