"""The transformations of `tf.contrib.data` that `tf.data.experimental` did not take over."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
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
    """A function of a dataset's elements is given a plain tuple as several arguments."""
    return arguments if type(dataset.element_spec) is tuple else arguments[0]


def sliding_window_batch(
    window_size: Any, stride: Any = None, window_shift: Any = None, window_stride: Any = 1
) -> Transformation:
    """Each whole window as a batch. `stride` is an older name for `window_shift`."""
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
