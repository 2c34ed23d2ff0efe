"""Tools that run, record, save and convert a model."""

from estrata.compat.contrib.namespace import Namespace

eager = Namespace(
    symbols={
        "tf": """
            GradientTape TensorSpec custom_gradient defun=function enable_eager_execution
            executing_eagerly function in_eager_mode=executing_eagerly make_template
            py_func=py_function
        """,
        "tf.train": "Checkpoint",
        "tensorflow.python.eager.backprop": """
            gradients_function implicit_gradients=implicit_grad
            implicit_value_and_gradients=implicit_val_and_grad
            value_and_gradients_function=val_and_grad_function
        """,
        "tensorflow.python.eager.context": "num_gpus",
        "tensorflow.python.ops.resource_variable_ops": "Variable=ResourceVariable",
        "tensorflow.python.ops.variable_scope": "EagerVariableStore",
    },
    absent={
        "Iterator": "`iter(dataset)`",
        "Network Sequential": "`tf.keras.Model`",
        "Saver restore_variables_on_create": "`tf.train.Checkpoint`",
        "list_devices": "`tf.config.list_logical_devices`",
        "metrics": "`tf.keras.metrics`",
    },
    otherwise="`tf.compat.v1`",
    files="python.tfe",
)

compiler = Namespace(
    otherwise="`tf.xla.experimental`",
    modules={
        "jit": Namespace({"tf.xla.experimental": "experimental_jit_scope=jit_scope"}),
        "xla": Namespace({"tf.xla.experimental": "compile"}),
    },
)

summary = Namespace(
    symbols={
        "tf.summary": "all_summary_ops=all_v2_summary_ops initialize",
        "tensorflow.python.ops.summary_ops_v2": """
            SummaryWriter always_record_summaries audio create_file_writer
            create_summary_file_writer eval_dir flush generic graph=graph_v1 histogram image
            import_event never_record_summaries record_summaries_every_n_global_steps scalar
            should_record_summaries summary_writer_initializer_op
        """,
    },
    absent={"create_db_writer": "`create_file_writer`"},
    otherwise="`tf.summary`",
    files="summary",
)

tensorboard = Namespace(
    otherwise="the `tensorboard` package",
    modules={"plugins.projector": "tensorboard.plugins.projector"},
)

# Many programs import this at the top, and use it only if a flag is set.
tfprof = Namespace(
    absent={
        "ProfileContext": "`tf.train.ProfilerHook`",
        "print_model_analysis": "`tf.profiler.profile`",
    },
    otherwise="`tf.profiler`",
    files="model_analyzer",
)

checkpoint = Namespace(
    symbols={"tf.train": "CheckpointManager"},
    otherwise="`tf.train.Checkpoint`",
)

saved_model = Namespace(
    symbols={
        "tensorflow.python.tools.saved_model_utils": "read_saved_model get_saved_model_tag_sets",
    },
    absent={
        "load_keras_model": "`tf.keras.models.load_model`",
        "save_keras_model": "`tf.keras.models.save_model`",
    },
    otherwise="`tf.saved_model`",
    files="python.saved_model.reader",
)

predictor = Namespace(
    symbols={".predictor": "from_estimator from_saved_model"},
    absent={"from_contrib_estimator": "`from_estimator`, with a `tf.estimator.Estimator`"},
    files="predictor_factories",
)

lite = Namespace(
    symbols={"tf.lite": "Interpreter OpsSet TFLiteConverter TocoConverter constants toco_convert"},
    otherwise="`tf.lite`",
    files="python.interpreter python.lite",
)

# Many programs import this at the top, and use it only if a flag is set.
quantize = Namespace(
    absent={
        """
            create_eval_graph create_training_graph experimental_create_eval_graph
            experimental_create_training_graph
        """: "the `tensorflow-model-optimization` package",
    },
)

util = Namespace(
    symbols={
        "tf": "constant_value=get_static_value make_ndarray make_tensor_proto",
        "tensorflow.python.framework.meta_graph": """
            ops_used_by_graph_def stripped_op_list_for_graph
        """,
    },
    absent={"loader": "`tf.load_op_library`"},
)
