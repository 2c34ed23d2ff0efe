"""What the cases share. run_cases.py says what a case is."""

import zlib

import numpy as np
import tensorflow as tf


def numbers(name, *shape):
    """The same float32 values for the same name."""
    return np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)


def variable(name, *shape):
    """An input whose gradient is compared."""
    return tf.get_variable(name, shape, initializer=tf.constant_initializer(numbers(name, *shape)))


def unsized(value, axes=1):
    """Hides the sizes of the first axes, as an input pipeline does."""
    value = tf.convert_to_tensor(value)
    return tf.placeholder_with_default(value, [None] * axes + value.shape.as_list()[axes:])


def in_turn(fetches):
    """For `yield from`, which cannot send a list the results."""
    return (each for each in fetches)


def error_of(function, *arguments, **options):
    """The name of the exception that a call raises."""
    try:
        function(*arguments, **options)
    except Exception as error:
        return type(error).__name__
    raise AssertionError("the call was accepted")
