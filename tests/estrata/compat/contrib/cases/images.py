"""tf.contrib.image and nn."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import image, nn

from ._inputs import error_of, numbers, unsized, variable

SHEAR = [1.0, 0.2, 0.3, -0.1, 0.9, 0.6, 0.01, 0.02]


def transforms():
    batch = unsized(variable("batch", 2, 4, 5, 2))
    turns = image.angles_to_projective_transforms([0.3, -1.0], 4.0, 5.0)
    shifts = image.translations_to_projective_transforms([[1.0, 2.0], [-0.4, 0.0]])
    return [
        image.rotate(batch, [0.3, 2.0], "BILINEAR"),
        image.rotate(variable("grey", 4, 5), 0.4),
        image.translate(variable("colour", 4, 5, 3), [1, -2]),
        image.transform(batch, SHEAR, "bilinear", output_shape=[3, 6]),
        image.compose_transforms(turns, shifts),
        image.matrices_to_flat_transforms(2 * image.flat_transforms_to_matrices(SHEAR)),
        error_of(image.rotate, np.float32([1, 2]), 0.1),
    ]


def activations():
    x = variable("x", 4, 6)
    return [
        nn.alpha_dropout(x, 0.7, seed=3),
        nn.alpha_dropout(x, 0.5, [4, 1], seed=4),
        nn.alpha_dropout(x, 1.0),
        nn.scaled_softplus(x, 0.5 + variable("alpha", 6) ** 2),
        nn.scaled_softplus(x, 0.5, clip=variable("clip", 4, 1)),
        error_of(nn.alpha_dropout, x, 0.0),
    ]


def sampled_softmax():
    sampled = np.int64([0, 2, 4]), abs(numbers("true", 3, 1)), abs(numbers("sampled", 3))
    weights, biases, inputs = variable("w", 6, 2), variable("b", 6), variable("x", 3, 2)
    labels = tf.constant([[1], [2], [5]], tf.int64)
    return nn.sampled_sparse_softmax_loss(weights, biases, labels, inputs, 3, 6, sampled)
