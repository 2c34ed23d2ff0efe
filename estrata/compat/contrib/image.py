"""Projective transforms of images.

A transform is the first eight entries of a 3 by 3 matrix whose last is 1. The matrix maps an
output pixel (x, y, 1) to the input position that the pixel is copied from.
"""

import functools
from typing import Any

import tensorflow.compat.v1 as tf

# By rank: the index that turns a grey image, a colour image or a batch into a batch, and back.
_AS_BATCH = {2: (None, ..., None), 3: (None, ...), 4: (...,)}
_FROM_BATCH = {2: (0, ..., 0), 3: (0, ...), 4: (...,)}


def _rank(images: tf.Tensor) -> int:
    if images.shape.rank not in _AS_BATCH:
        raise TypeError(f"Images must have 2, 3 or 4 axes, but their shape is {images.shape}.")
    return images.shape.rank


def _to_2d(values: Any, width: int) -> tf.Tensor:
    values = tf.convert_to_tensor(values, tf.float32)
    values.shape.with_rank_at_most(2)[-1:].assert_is_compatible_with([width])
    return tf.reshape(values, [-1, width])


def flat_transforms_to_matrices(transforms: Any) -> tf.Tensor:
    entries = tf.pad(_to_2d(transforms, 8), [[0, 0], [0, 1]], constant_values=1)
    return tf.reshape(entries, [-1, 3, 3])


def matrices_to_flat_transforms(transform_matrices: Any) -> tf.Tensor:
    entries = tf.reshape(transform_matrices, [-1, 9])
    return entries[:, :8] / entries[:, 8:]


def compose_transforms(*transforms: Any) -> tf.Tensor:
    matrices = map(flat_transforms_to_matrices, transforms)
    return matrices_to_flat_transforms(functools.reduce(tf.matmul, matrices))


def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: str | None = None
) -> tf.Tensor:
    """Returns transforms that rotate anticlockwise about the centre. `angles` are in radians."""
    with tf.name_scope(name, "angles_to_projective_transforms"):
        angles = tf.reshape(tf.convert_to_tensor(angles, tf.float32), [-1])
        cos, sin, zero = tf.cos(angles), tf.sin(angles), tf.zeros_like(angles)
        x, y = (image_width - 1) / 2, (image_height - 1) / 2
        shift_x, shift_y = x - (cos * x - sin * y), y - (sin * x + cos * y)
        return tf.stack([cos, -sin, shift_x, sin, cos, shift_y, zero, zero], axis=1)


def translations_to_projective_transforms(translations: Any, name: str | None = None) -> tf.Tensor:
    with tf.name_scope(name, "translations_to_projective_transforms"):
        x, y = tf.unstack(_to_2d(translations, 2), axis=1)
        one, zero = tf.ones_like(x), tf.zeros_like(x)
        return tf.stack([one, zero, -x, zero, one, -y, zero, zero], axis=1)


def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    with tf.name_scope(name, "transform"):
        images = tf.convert_to_tensor(images)
        batch = images[_AS_BATCH[_rank(images)]]
        output = tf.raw_ops.ImageProjectiveTransformV2(
            images=batch,
            transforms=_to_2d(transforms, 8),
            output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
            interpolation=interpolation.upper(),
        )
        if output_shape is None:
            output.set_shape(batch.shape)
        return output[_FROM_BATCH[_rank(images)]]


def rotate(
    images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    with tf.name_scope(name, "rotate"):
        images = tf.convert_to_tensor(images)
        sizes = tf.cast(tf.shape(images[_AS_BATCH[_rank(images)]]), tf.float32)
        rotations = angles_to_projective_transforms(angles, sizes[1], sizes[2])
        return transform(images, rotations, interpolation)


def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    with tf.name_scope(name, "translate"):
        return transform(images, translations_to_projective_transforms(translations), interpolation)
