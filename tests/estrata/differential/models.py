"""Scripts that differ in their Estimator or their model_fn. Each function is one."""

import tensorflow as tf

from tests.estrata.differential import kit
from tests.estrata.differential.kit import EVAL, PREDICT, TRAIN, finish, straight, v1

estimators, columns = tf.estimator, tf.feature_column
_X = columns.numeric_column("x", [2])
_WORD = columns.categorical_column_with_vocabulary_list("word", ["a", "b", "c"])


def _classify(run, estimator, **options):
    run(estimator, lambda: kit.rows(kit.CLASSES, None), lambda: kit.rows(kit.CLASSES), **options)


def canned_linear_classifier(run):
    _classify(run, estimators.LinearClassifier([_X, _WORD], config=run.config()), steps=10)


def canned_dnn_regressor_with_dropout(run):
    features = [_X, columns.embedding_column(_WORD, 2)]
    run(estimators.DNNRegressor([4], features, dropout=0.2, config=run.config()), steps=10)


def canned_wide_and_deep(run):
    estimator = estimators.DNNLinearCombinedClassifier(
        linear_feature_columns=[_WORD],
        dnn_feature_columns=[_X],
        dnn_hidden_units=[4],
        config=run.config(),
    )
    spec = columns.make_parse_example_spec([_X, _WORD])
    receiver = estimators.export.build_parsing_serving_input_receiver_fn(spec)
    _classify(run, estimator, steps=10, exporters=estimators.FinalExporter("final", receiver))


def canned_v1_with_a_summed_loss(run):
    run(v1.estimator.LinearRegressor([_X], config=run.config()), steps=10)


def from_keras(run):
    model = tf.keras.Sequential([tf.keras.Input(2, name="x")])
    model.add(tf.keras.layers.Dense(1, kernel_initializer="ones", name="out"))
    model.compile(tf.keras.optimizers.legacy.Adam(0.1, name="adam"), "mse", ["mae"])

    def rows():
        return kit.once().map(lambda features, labels: ({"x": features["x"]}, labels))

    estimator = tf.keras.estimator.model_to_estimator(model, config=run.config())
    run(estimator, lambda: rows().repeat(), rows, steps=10)


def multi_head(run):
    def model_fn(features, labels, mode):
        heads = [estimators.RegressionHead(name="y"), estimators.BinaryClassHead(name="sign")]
        optimizer = tf.keras.optimizers.legacy.SGD(0.1)
        optimizer.iterations = v1.train.get_global_step()
        logits = features["x"] @ v1.get_variable("w", [2, 2])
        return estimators.MultiHead(heads).create_estimator_spec(
            features, mode, logits, labels, optimizer, v1.trainable_variables()
        )

    labels = {"y": kit.Y, "sign": kit.CLASSES}
    run(run.estimator(model_fn), lambda: kit.rows(labels, None), lambda: kit.rows(labels), 10)


def added_metrics(run):
    def largest(labels, predictions):
        metric = tf.keras.metrics.RootMeanSquaredError()
        metric.update_state(labels, predictions["predictions"])
        return {"rmse": metric}

    regressor = estimators.LinearRegressor([_X], config=run.config())
    run(estimators.add_metrics(regressor, largest), steps=10)


def warm_start(run):
    earlier = estimators.Estimator(kit.line, config=run.config(model_dir=f"{run.folder}/earlier"))
    earlier.train(kit.endless, steps=5)
    run(run.estimator(warm_start_from=estimators.WarmStartSettings(earlier.model_dir, "w")))


def moving_average(run):
    def model_fn(features, labels, mode):
        spec = kit.line(features, labels, mode)
        average = tf.train.ExponentialMovingAverage(0.9)
        if mode == EVAL:
            saver = v1.train.Saver(average.variables_to_restore())
            return spec._replace(scaffold=v1.train.Scaffold(saver=saver))
        with tf.control_dependencies([spec.train_op]):
            return spec._replace(train_op=average.apply(v1.trainable_variables()))

    run(run.estimator(model_fn))


def batch_norm(run):
    def model_fn(features, labels, mode):
        x = v1.layers.batch_normalization(features["x"], momentum=0.5, training=mode == TRAIN)
        with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
            return finish(mode, straight({"x": x}), labels)

    run(run.estimator(model_fn))


def decaying_rate_and_params(run):
    def model_fn(features, labels, mode, params):
        rate = v1.train.exponential_decay(params["rate"], v1.train.get_global_step(), 5, 0.5)
        return finish(mode, straight(features), labels, v1.train.MomentumOptimizer(rate, 0.9))

    estimator = run.estimator(model_fn, params={"rate": 0.1, "batch": 16})
    run(estimator, lambda params, mode: kit.rows(epochs=None, batch=params["batch"]))


def subclasses_of_estimator_and_config(run):
    class Config(estimators.RunConfig):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.rate = 0.2

    class Mine(estimators.Estimator):
        def __init__(self, config):
            def model_fn(features, labels, mode, config):
                optimizer = v1.train.GradientDescentOptimizer(config.rate * config.scale)
                return finish(mode, straight(features), labels, optimizer)

            super().__init__(model_fn, config=config)

        def _create_and_assert_global_step(self, graph):
            v1.get_variable("made_by_the_subclass", [], trainable=False)
            return super()._create_and_assert_global_step(graph)

    config = run.config(Config)
    config.scale = 0.5
    run(Mine(config), lambda config: kit.rows(epochs=None, batch=int(config.rate * 80)))


def tpu_estimator_on_a_cpu(run):
    tpu = v1.estimator.tpu

    def model_fn(features, labels, mode, params):
        if (note := (mode, params.get("batch_size"))) not in run.notes:
            run.notes.append(note)
        spec = kit.line(features, labels, mode)
        return tpu.TPUEstimatorSpec(mode, spec.predictions or None, spec.loss, spec.train_op)

    def rows(params):
        return kit.rows(epochs=None, batch=params["batch_size"])

    sizes = {"train_batch_size": 8, "eval_batch_size": 16}
    config = run.config(tpu.RunConfig)
    estimator = tpu.TPUEstimator(
        model_fn, None, config, use_tpu=False, export_to_tpu=False, **sizes
    )
    exporter = estimators.FinalExporter("final", kit.receiver)
    run(estimator, rows, rows, eval_steps=4, exporters=exporter)


def scaffold_with_an_init_fn_and_a_saver(run):
    def model_fn(features, labels, mode):
        spec = kit.line(features, labels, mode)
        start = v1.trainable_variables()[0].assign([[5.0], [5.0]])
        saver = v1.train.Saver(max_to_keep=2)
        scaffold = v1.train.Scaffold(init_fn=lambda _, session: session.run(start), saver=saver)
        return spec._replace(scaffold=scaffold)

    run(run.estimator(model_fn), steps=30)


def lookup_table_with_an_asset(run):
    path = f"{run.folder}/words.txt"
    with open(path, "w") as file:
        file.write("a\nb\nc\n")

    def model_fn(features, labels, mode):
        source = tf.lookup.TextFileInitializer(path, tf.string, -2, tf.int64, -1)
        ids = tf.lookup.StaticHashTable(source, 0).lookup(features["word"])
        output = straight(features) + tf.gather(v1.get_variable("table", [3, 1]), ids)
        return finish(mode, output, labels, v1.train.AdagradOptimizer(0.3))

    exporter = estimators.FinalExporter("final", kit.receiver, assets_extra={"more.txt": path})
    run(run.estimator(model_fn), exporters=exporter)


def updates_and_steps_made_by_a_hook(run):
    class Update(estimators.SessionRunHook):
        def __init__(self, op):
            self._op = op

        def before_run(self, context):
            context.session.run(self._op)

    def model_fn(features, labels, mode):
        spec = kit.line(features, labels, mode)
        if mode != TRAIN:
            return spec
        return spec._replace(train_op=tf.no_op(), training_hooks=[Update(spec.train_op)])

    run(run.estimator(model_fn))


def gradients_gathered_over_two_steps(run):
    def model_fn(features, labels, mode):
        output = straight(features)
        if mode != TRAIN:
            return finish(mode, output, labels)
        loss, step = tf.reduce_mean(tf.square(output - labels)), v1.train.get_global_step()
        (weights,) = v1.trainable_variables()
        total = v1.get_variable("total", initializer=tf.zeros([2, 1]), trainable=False)

        def apply():
            with tf.control_dependencies([weights.assign_sub(0.05 * total)]):
                return tf.group(total.assign(tf.zeros([2, 1])))

        with tf.control_dependencies([total.assign_add(tf.gradients(loss, weights)[0])]):
            applied = tf.cond(tf.equal(step % 2, 1), apply, tf.no_op)
        with tf.control_dependencies([applied]):
            return estimators.EstimatorSpec(mode, loss=loss, train_op=step.assign_add(1))

    run(run.estimator(model_fn))


def local_variable_that_is_no_metric(run):
    def model_fn(features, labels, mode):
        local = [v1.GraphKeys.LOCAL_VARIABLES]
        frozen = v1.get_variable("frozen", initializer=3.0, trainable=False, collections=local)
        return finish(mode, straight(features) + frozen, labels)

    run(run.estimator(model_fn), evaluate=lambda: kit.rows(epochs=640, batch=4096), steps=10)


def mirrored_strategy(run):
    config = run.config(train_distribute=tf.distribute.MirroredStrategy(["/cpu:0"]))
    run(estimators.Estimator(kit.line, config=config))


def prediction_after_the_call(run):
    estimator = run.estimator()
    run(estimator)
    run.notes += [row["y"] for row in estimator.predict(lambda: kit.rows().take(1))]
    run.notes += [estimator.model_dir == run.model_dir, estimator.config.save_checkpoints_steps]


def exports_of_several_signatures(run):
    def model_fn(features, labels, mode):
        spec = kit.line(features, labels, mode)
        if mode != PREDICT:
            return spec
        output = estimators.export.PredictOutput(spec.predictions)
        return spec._replace(export_outputs={"serving_default": output, "other": output})

    run(run.estimator(model_fn), exporters=estimators.FinalExporter("final", kit.receiver))
