"""The datasets and transformations of `tf.contrib.data` that `tf.data` did not take over."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.data.ops.dataset_ops import DatasetV1Adapter
from tensorflow.python.data.util import nest

Transformation = Callable[[tf.data.Dataset], tf.data.Dataset]


def batch_and_drop_remainder(batch_size: Any) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: Any, padded_shapes: Any, padding_values: Any = None
) -> Transformation:
    return lambda dataset: dataset.padded_batch(batch_size, padded_shapes, padding_values, True)


def sloppy_interleave(map_func: Any, cycle_length: int, block_length: int = 1) -> Transformation:
    return tf.data.experimental.parallel_interleave(map_func, cycle_length, block_length, True)


def _element(dataset: tf.data.Dataset, arguments: tuple[Any, ...]) -> Any:
    """The element that a `map` function was called with. `tf.data` unpacks a plain tuple."""
    return arguments if type(dataset.element_spec) is tuple else arguments[0]


def sliding_window_batch(
    window_size: Any, stride: Any = None, window_shift: Any = None, window_stride: Any = 1
) -> Transformation:
    """Batches each complete window. `stride` is an older name for `window_shift`."""
    shifts = [shift for shift in (stride, window_shift) if shift is not None] or [1]
    if len(shifts) > 1:
        raise ValueError("Give window_shift or its older name, stride, but not both.")

    def slide(dataset: tf.data.Dataset) -> tf.data.Dataset:
        windows = dataset.window(window_size, shifts[0], window_stride, drop_remainder=True)
        return windows.flat_map(
            lambda *parts: tf.data.Dataset.zip(_element(windows, parts)).batch(window_size)
        )

    return slide


def assert_element_shape(expected_shapes: Any) -> Transformation:
    def check(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(
            lambda *parts: nest.map_structure_up_to(
                dataset.element_spec, tf.ensure_shape, _element(dataset, parts), expected_shapes
            )
        )

    return check


def reduce_dataset(dataset: tf.data.Dataset, reducer: Any) -> Any:
    """The reducer's last state. As in 1.15, its `finalize_func` is not applied."""
    return dataset.reduce(reducer.init_func(tf.constant(0, tf.int64)), reducer.reduce_func)


def read_batch_features(
    file_pattern: Any,
    batch_size: int,
    features: Mapping[str, Any],
    reader: Any = tf.data.TFRecordDataset,
    reader_args: Sequence[Any] | None = None,
    randomize_input: bool = True,
    num_epochs: int | None = None,
    capacity: int = 10000,
) -> dict[str, Any]:
    batches = tf.data.experimental.make_batched_features_dataset(
        file_pattern,
        batch_size,
        features,
        reader,
        reader_args=reader_args,
        num_epochs=num_epochs,
        shuffle=randomize_input,
        shuffle_buffer_size=capacity,
    )
    return tf.data.make_one_shot_iterator(batches).get_next()


class Dataset(DatasetV1Adapter):
    """The `Dataset` of TensorFlow 1.2 to 1.6. Its methods return this class, so calls chain."""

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
    def chaining(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        return Dataset(result) if isinstance(result, tf.compat.v2.data.Dataset) else result

    return chaining


# Make every inherited method return contrib's `Dataset`.
for _name, _method in inspect.getmembers(tf.data.Dataset, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(Dataset):
        _is_static = isinstance(inspect.getattr_static(Dataset, _name), staticmethod)
        _wrapped = _chaining(getattr(Dataset, _name))
        setattr(Dataset, _name, staticmethod(_wrapped) if _is_static else _wrapped)


class TextLineDataset(Dataset):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(tf.data.TextLineDataset(*arguments, **keywords))


class TFRecordDataset(Dataset):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(tf.data.TFRecordDataset(*arguments, **keywords))


class FixedLengthRecordDataset(Dataset):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(tf.data.FixedLengthRecordDataset(*arguments, **keywords))
