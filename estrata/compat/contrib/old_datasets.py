"""`tf.contrib.data.Dataset` of TensorFlow 1.2 to 1.6, with the methods that `tf.data` dropped."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.data.ops.dataset_ops import DatasetV1Adapter


class Dataset(DatasetV1Adapter):
    """Wraps a `tf.data.Dataset`. Each method returns another of these, so that calls chain."""

    def map(
        self,
        map_func: Callable[..., Any],
        num_threads: Any = None,
        output_buffer_size: Any = None,
        num_parallel_calls: Any = None,
    ) -> "Dataset":
        mapped = super().map(map_func, num_parallel_calls if num_threads is None else num_threads)
        if output_buffer_size is not None:
            mapped = mapped.prefetch(output_buffer_size)
        return Dataset(mapped)

    def dense_to_sparse_batch(self, batch_size: Any, row_shape: Any) -> "Dataset":
        return self.apply(tf.data.experimental.dense_to_sparse_batch(batch_size, row_shape))


def _chaining(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def chaining(*arguments: Any, **named: Any) -> Any:
        result = method(*arguments, **named)
        return Dataset(result) if isinstance(result, tf.compat.v2.data.Dataset) else result

    return chaining


for _name, _method in inspect.getmembers(tf.data.Dataset, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(Dataset):
        _is_static = isinstance(inspect.getattr_static(Dataset, _name), staticmethod)
        _wrapped = _chaining(getattr(Dataset, _name))
        setattr(Dataset, _name, staticmethod(_wrapped) if _is_static else _wrapped)


class TextLineDataset(Dataset):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(tf.data.TextLineDataset(*arguments, **named))


class TFRecordDataset(Dataset):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(tf.data.TFRecordDataset(*arguments, **named))


class FixedLengthRecordDataset(Dataset):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(tf.data.FixedLengthRecordDataset(*arguments, **named))
