"""The MNIST reader that TensorFlow 1's tutorials, and many programs after them, import."""

from estrata.compat.contrib.learn.datasets import (
    DEFAULT_SOURCE_URL,
    DataSet,
    Datasets,
    read_data_sets,
)

__all__ = ["DEFAULT_SOURCE_URL", "DataSet", "Datasets", "read_data_sets"]
