import tensorflow as tf

ROWS, BATCH = 48, 8


def batches(features, labels):
    return tf.data.Dataset.from_tensor_slices((features, labels)).repeat().batch(BATCH)


def config(model_dir):
    return tf.estimator.RunConfig(model_dir, tf_random_seed=1)


def classify(mode, logits, labels, minimize):
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    loss += tf.losses.get_regularization_loss()
    if mode == tf.estimator.ModeKeys.TRAIN:
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=minimize(loss))
    metrics = {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}
    return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)


def by(optimizer):
    def minimize(loss):
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return optimizer.minimize(loss, tf.train.get_global_step())

    return minimize
