"""Scripts that differ in their input, or in how often they call. Each function is one."""

import gc

import numpy as np
import pandas as pd
import tensorflow as tf

from tests.estrata.differential import kit
from tests.estrata.differential.kit import Dataset, X, Y, v1


def shuffled_tfrecords(run):
    path = f"{run.folder}/rows.tfrecord"
    with tf.io.TFRecordWriter(path) as writer:
        for x, y in zip(X, Y, strict=True):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend(x)
            example.features.feature["y"].float_list.value.extend(y)
            writer.write(example.SerializeToString())
    spec = {name: tf.io.FixedLenFeature([n], tf.float32) for name, n in (("x", 2), ("y", 1))}

    def read(mode):
        return tf.data.experimental.make_batched_features_dataset(
            path, 8, spec, label_key="y", num_epochs=None if mode == kit.TRAIN else 1
        )

    run(run.estimator(), read, read)


def numpy_queue(run):
    def feed(epochs):
        return v1.estimator.inputs.numpy_input_fn({"x": X}, Y, 8, epochs, shuffle=False)

    run(run.estimator(), feed(None), feed(1))


def pandas_queue_that_runs_out(run):
    def model_fn(features, labels, mode):
        x = tf.stack([features["a"], features["b"]], 1)
        return kit.line({"x": x}, labels[:, None], mode)

    frame, labels = pd.DataFrame(X, columns=["a", "b"]), pd.Series(Y[:, 0])
    feed = v1.estimator.inputs.pandas_input_fn(frame, labels, 8, shuffle=False)
    run(run.estimator(model_fn), feed, feed, steps=None)


def generator(run):
    def batches():
        for start in range(0, 64, 8):
            yield {"x": X[start : start + 8]}, Y[start : start + 8]

    def rows():
        signature = {"x": tf.TensorSpec([None, 2])}, tf.TensorSpec([None, 1])
        return Dataset.from_generator(batches, output_signature=signature)

    run(run.estimator(), lambda: rows().repeat(), rows)


def one_shot_iterator(run):
    run(run.estimator(), lambda: v1.data.make_one_shot_iterator(kit.endless()).get_next())


def iterator_started_by_a_hook(run):
    class Start(tf.estimator.SessionRunHook):
        def after_create_session(self, session, coord):
            session.run(self.iterator.initializer, {self.x: X})

    start = Start()

    def rows():
        start.x = v1.placeholder(tf.float32, X.shape)
        dataset = Dataset.from_tensor_slices(({"x": start.x}, Y)).repeat().batch(8)
        start.iterator = v1.data.make_initializable_iterator(dataset)
        return start.iterator.get_next()

    run(run.estimator(), rows, hooks=[start])


def seed_set_in_the_input_fn(run):
    def rows():
        v1.set_random_seed(7)
        return kit.endless().shuffle(8)

    run(tf.estimator.Estimator(kit.line, config=run.config(tf_random_seed=None)), rows)


def input_fn_with_effects(run):
    random = np.random.default_rng(0)

    def rows():
        run.notes.append("called")
        order = random.permutation(64)
        return Dataset.from_tensor_slices(({"x": X[order]}, Y[order])).batch(8)

    for _ in range(2):
        run(run.estimator(), rows, steps=None)


def epoch_loop(run):
    estimator = run.estimator()
    for _ in range(3):
        run(estimator, kit.once, steps=None)


def epoch_loop_under_one_max_steps(run):
    for _ in range(3):
        run(run.estimator(), kit.once, steps=20)


def more_steps_on_new_data(run):
    run(run.estimator(), lambda: kit.rows(Y), steps=5)
    run(run.estimator(), lambda: kit.rows(-Y), steps=10)


def more_steps_after_plain_train(run):
    estimator = run.estimator()
    run(estimator, steps=3)
    estimator.train(lambda: kit.rows(-Y), steps=2)
    run(estimator, steps=10)


def input_pipeline_checkpoints(run):
    for steps in (5, 10):
        estimator = run.estimator()
        hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
        run(estimator, steps=steps, hooks=[hook])


def python_functions_whose_datasets_are_collected(run):
    def rows():
        shapes = ({"x": [8, 2]}, [8, 1])
        batches = Dataset.from_generator(
            lambda: iter([({"x": X[:8]}, Y[:8])]), ({"x": tf.float32}, tf.float32), shapes
        )
        doubled = batches.repeat().map(
            lambda x, y: (x, tf.reshape(tf.numpy_function(lambda y: 2 * y, [y], y.dtype), [8, 1]))
        )
        return v1.data.make_one_shot_iterator(doubled).get_next()

    def model_fn(features, labels, mode):
        negated = tf.cond(
            tf.size(labels) > v1.placeholder_with_default(0, []),
            lambda: tf.reshape(tf.numpy_function(lambda y: -y, [labels], labels.dtype), [-1, 1]),
            lambda: labels,
        )
        return kit.line(features, negated, mode)

    class Collect(tf.estimator.SessionRunHook):
        def after_create_session(self, session, coord):
            gc.collect()

    run(run.estimator(model_fn), rows, hooks=[Collect()])


def iterator_saved_with_the_model(run):
    def rows():
        iterator = v1.data.make_one_shot_iterator(kit.endless())
        saveable = tf.data.experimental.make_saveable_from_iterator(iterator)
        v1.add_to_collection(v1.GraphKeys.SAVEABLE_OBJECTS, saveable)
        return iterator.get_next()

    for steps in (3, 6):
        run(run.estimator(), rows, steps=steps)


def hundred_steps_of_an_endless_queue(run):
    feed = v1.estimator.inputs.numpy_input_fn({"x": X}, Y, 8, None, shuffle=False)
    run(run.estimator(), evaluate=feed, steps=10, eval_steps=100)


def three_evaluation_steps_and_a_name(run):
    run(run.estimator(), evaluate=kit.endless, eval_steps=3, name="part")
