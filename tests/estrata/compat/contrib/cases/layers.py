"""tf.contrib.layers, slim and framework: what estrata wrote, and what tf-slim supplies."""

import tempfile

import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib import framework, layers
from tensorflow.contrib.framework.python.ops import arg_scope
from tensorflow.contrib.layers.python.layers import initializers, utils
from tensorflow.contrib.slim.nets import resnet_utils, resnet_v2

from ._inputs import error_of, in_turn, numbers, unsized, variable

IDS = [[3, 1, 0, 0], [0, 0, 0, 0], [2, 2, 4, 1]]


def _sparse(values):
    return tf.SparseTensor([[0, 0], [0, 1], [2, 0], [2, 1]], values, [3, 2])


def embeddings():
    ids = unsized(IDS)
    parts = [variable("first", 3, 2), variable("second", 2, 2)]
    sparse, weights = _sparse(np.int64([4, -1, 1, 3])), _sparse([0.5, 1.0, 2.0, 3.0])
    return [
        layers.embed_sequence(ids, 5, 3),
        layers.embed_sequence(ids, 5, 3, unique=True, scope="words"),
        layers.embed_sequence(ids, scope="words", reuse=True),
        layers.bow_encoder(ids, 5, 3),
        layers.bow_encoder(sparse, 5, 3, initializer=initializers.xavier_initializer()),
        layers.bow_encoder(ids, 5, 3, sparse_lookup=False),
        layers.embedding_lookup_unique(parts, ids),
        layers.safe_embedding_lookup_sparse(parts, sparse),
        layers.safe_embedding_lookup_sparse(parts, sparse, weights, "sqrtn", 2, max_norm=0.5),
        [each.op.name for each in slim.get_model_variables()],
        error_of(layers.embed_sequence, ids),
        error_of(layers.bow_encoder, sparse, 5, 3, False, scope="bow_encoder", reuse=True),
    ]


def slim_layers():
    images, rows = unsized(variable("images", 2, 4, 4, 2)), unsized(variable("rows", 3, 4))
    with arg_scope([slim.conv2d], weights_regularizer=slim.l2_regularizer(0.1)):
        convolved = slim.repeat(images, 2, slim.conv2d, 3, 3, scope="conv")
    return [
        slim.flatten(slim.max_pool2d(convolved, 2)),
        slim.stack(rows, slim.fully_connected, [3, 2]),
        slim.separable_conv2d(images, 3, 3, 1),
        slim.conv2d_transpose(images, 2, 3, 2),
        layers.linear(rows, 2),
        layers.layer_norm(rows),
        layers.instance_norm(images),
        layers.group_norm(images, 2),
        layers.dropout(rows, 0.5, is_training=tf.placeholder_with_default(False, [])),
        layers.maxout(rows, 2),
        layers.spatial_softmax(images),
        layers.sequence_to_images(layers.images_to_sequence(variable("sized", 2, 3, 4, 2)), 3),
        layers.legacy_fully_connected(variable("deep", 2, 3, 4), 2),
        layers.one_hot_encoding([1, 2], 3),
        layers.apply_regularization(layers.l1_l2_regularizer(0.1, 0.2), [rows]),
        tf.losses.get_regularization_loss(),
        slim.losses.mean_squared_error(rows, tf.constant(numbers("labels", 3, 4))),
        tf.contrib.losses.metric_learning.triplet_semihard_loss(tf.constant([0, 1, 0]), rows),
        framework.local_variable(2.0).read_value(),
    ]


def batch_norm():
    is_training = tf.placeholder_with_default(True, [])
    outputs = [
        layers.batch_norm(variable(f"x{i}{len(shape)}", *shape), decay=0.9, scale=True, **options)
        for shape in ([4, 3], [4, 2, 3], [2, 2, 2, 3])
        for i, options in enumerate(
            [
                {},
                {"is_training": False},
                {"is_training": is_training},
                {"is_training": is_training, "updates_collections": None},
            ]
        )
    ]
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return [tf.identity(each) for each in outputs]


def resnet():
    blocks = [resnet_v2.resnet_v2_block("block1", base_depth=1, num_units=2, stride=2)]
    with slim.arg_scope(resnet_utils.resnet_arg_scope()):
        logits, ends = resnet_v2.resnet_v2(variable("images", 2, 8, 8, 1), blocks, 3, False)
    return logits, sorted(ends), utils.last_dimension(logits.shape)


def train_ops():
    step = tf.train.create_global_step()

    def loss(name):
        return tf.reduce_sum(tf.gather(variable(name, 4, 2), [0, 2, 2]) ** 2)

    def optimize(name, optimizer, **options):
        return layers.optimize_loss(loss(name), step, tf.constant(0.1), optimizer, **options)

    momentum = tf.train.MomentumOptimizer(0.1, 0.9)
    clip = tf.contrib.training.clip_gradient_norms_fn(0.5)
    ops = [
        optimize("a", "Adagrad", clip_gradients=0.5, summaries=layers.OPTIMIZER_SUMMARIES),
        optimize("b", "SGD", gradient_multipliers={"b:0": 0.5}),
        slim.learning.create_train_op(loss("c"), momentum, clip_gradient_norm=0.5),
        tf.contrib.training.create_train_op(loss("d"), momentum, transform_grads_fn=clip),
    ]
    yield from in_turn(ops * 2)


def decoding():
    decoders = slim.tfexample_decoder
    png = tf.image.encode_png(np.arange(12, dtype=np.uint8).reshape(2, 2, 3))
    yield decoders.Image().tensors_to_item({"image/encoded": png, "image/format": "png"})


def shapes():
    x = variable("x", 3, 2)
    return [
        framework.reduce_sum_n([x, x[0] * 2]),
        framework.remove_squeezable_dimensions(x[:, :1], x[:, 1]),
        framework.remove_squeezable_dimensions(x[:, 0], x[:, 1:]),
        framework.assert_scalar_int(3),
        framework.with_shape([3, 2], unsized(x)),
        framework.with_shape([], x[0, :1]),
        framework.with_same_shape(unsized(x), x * 2),
        framework.nest.is_sequence([]),
        error_of(framework.assert_scalar_int, 3.0),
        error_of(framework.with_shape, [2, 3], x),
        error_of(tf.Session().run, framework.with_same_shape(unsized([1, 2]), unsized([1]))),
    ]


def checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        with tf.Graph().as_default(), tf.Session() as session:
            session.run(variable("old/weights", 2, 3).initializer)
            tf.train.Saver().save(session, folder + "/model")
        with tf.Graph().as_default(), tf.Session() as session:
            new = tf.get_variable("new/weights", [2, 3])
            framework.init_from_checkpoint(checkpoint_dir=folder, assignment_map={"old/": "new/"})
            session.run(new.initializer)
            restored = session.run(new)
        return [
            restored,
            framework.list_variables(checkpoint_dir=folder),
            framework.load_variable(checkpoint_dir=folder, name="old/weights:0"),
            framework.load_checkpoint(filepattern=folder).get_variable_to_shape_map(),
        ]
