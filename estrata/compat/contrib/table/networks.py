"""Layers, variables, losses and metrics, most of which `tf-slim` has kept."""

from estrata.compat.contrib.namespace import Namespace, modules_of

_SCOPES_AND_VARIABLES = {
    "tf_slim.ops.arg_scope": """
        add_arg_scope arg_scope arg_scope_func_key arg_scoped_arguments current_arg_scope
        has_arg_scope
    """,
    "tf_slim.ops.variables": """
        VariableDeviceChooser add_model_variable assert_global_step assert_or_get_global_step
        assign_from_checkpoint assign_from_checkpoint_fn assign_from_values
        assign_from_values_fn create_global_step filter_variables get_global_step
        get_local_variables get_model_variables get_or_create_global_step
        get_trainable_variables get_unique_variable get_variable_full_name get_variables
        get_variables_by_name get_variables_by_suffix get_variables_to_restore global_variable
        local_variable model_variable variable
    """,
}

framework = Namespace(
    symbols={
        **_SCOPES_AND_VARIABLES,
        "tf_slim.ops.framework_ops": "get_graph_from_inputs get_name_scope",
        "tf": """
            TensorSpec argsort assert_same_float_dtype assert_scalar
            convert_to_tensor_or_sparse_tensor is_tensor sort CriticalSection
        """,
        "tensorflow.python.framework.ops": "prepend_name_scope strip_name_scope",
        "tensorflow.python.framework.smart_cond": "smart_case smart_cond smart_constant_value",
        "tensorflow.python.framework.tensor_spec": "BoundedTensorSpec",
        "tensorflow.python.ops.data_flow_ops": "RecordInput",
        "tensorflow.python.ops.init_ops": """
            convolutional_delta_orthogonal convolutional_orthogonal_1d convolutional_orthogonal_2d
            convolutional_orthogonal_3d
        """,
        "tensorflow.python.util": "nest",
        "tensorflow.python.util.deprecation": "deprecated deprecated_arg_values deprecated_args",
        ".framework": """
            assert_scalar_int init_from_checkpoint list_variables load_checkpoint load_variable
            reduce_sum_n remove_squeezable_dimensions with_same_shape with_shape
        """,
    },
    absent={
        "py_func": "`tf.py_func`",
        "zero_initializer": "`tf.zeros_initializer`",
        """
            load_and_remap_matrix_initializer load_embedding_initializer
        """: "`tf.estimator.WarmStartSettings`",
    },
    otherwise="`tf.compat.v1`",
    files="""
        python.framework.checkpoint_utils python.framework.tensor_util python.ops.ops
        python.ops.sort_ops
    """,
    modules={
        # The function `arg_scope` hides the file of that name.
        "python.ops": Namespace(_SCOPES_AND_VARIABLES),
        "python.ops.arg_scope": "tf_slim.ops.arg_scope",
        "python.ops.variables": "tf_slim.ops.variables",
    },
)

_LAYERS = "initializers layers normalization optimizers regularizers utils"

layers = Namespace(
    symbols={
        "tf_slim.layers.layers": """
            GDN avg_pool2d avg_pool3d batch_norm bias_add conv1d conv2d conv2d_in_plane
            conv2d_transpose conv3d conv3d_transpose convolution convolution1d convolution2d
            convolution2d_in_plane convolution2d_transpose convolution3d convolution3d_transpose
            dense_to_sparse dropout elu flatten fully_connected gdn images_to_sequence layer_norm
            legacy_fully_connected legacy_linear legacy_relu linear max_pool2d max_pool3d maxout
            one_hot_encoding pool relu relu6 repeat scale_gradient separable_conv2d
            separable_convolution2d sequence_to_images softmax spatial_softmax stack unit_norm
        """,
        "tf_slim.layers.initializers": """
            variance_scaling_initializer xavier_initializer xavier_initializer_conv2d
        """,
        "tf_slim.layers.normalization": "group_norm instance_norm",
        "tf_slim.layers.optimizers": """
            OPTIMIZER_CLS_NAMES OPTIMIZER_SUMMARIES adaptive_clipping_fn optimize_loss
        """,
        "tf_slim.layers.regularizers": """
            apply_regularization l1_l2_regularizer l1_regularizer l2_regularizer sum_regularizer
        """,
        "tf_slim.layers.rev_block_lib": "RevBlock recompute_grad rev_block",
        "tf_slim.layers.summaries": """
            summarize_activation summarize_activations summarize_biases summarize_collection
            summarize_tensor summarize_tensors summarize_variables summarize_weights
        """,
        "tf_slim.layers.bucketization_op": "bucketize",
        ".columns.crosses": "SPARSE_FEATURE_CROSS_DEFAULT_HASH_KEY crossed_column",
        ".columns.inputs": "create_feature_spec_for_parsing input_from_feature_columns",
        ".columns.simple": """
            bucketized_column embedding_column=Embedding one_hot_column real_valued_column
            sparse_column_with_hash_bucket sparse_column_with_integerized_feature
            sparse_column_with_keys sparse_column_with_vocabulary_file weighted_sparse_column
        """,
        ".embeddings": """
            bow_encoder embed_sequence embedding_lookup_unique safe_embedding_lookup_sparse
        """,
    },
    absent={
        """
            joint_weighted_sum_from_feature_columns weighted_sum_from_feature_columns
        """: "`tf.feature_column.linear_model`",
        "sequence_input_from_feature_columns": "`tf.contrib.feature_column.sequence_input_layer`",
        """
            shared_embedding_columns scattered_embedding_column
        """: "`tf.feature_column.shared_embedding_columns`",
        "parse_feature_columns_from_examples": "`tf.parse_example`",
        "multi_class_target regression_target": "the heads of `tf.contrib.estimator`",
    },
    otherwise="`tf.layers` and `tf.feature_column`",
    files="""
        python.layers.embedding_ops python.layers.encoders python.layers.feature_column
        python.layers.feature_column_ops feature_column
    """,
    modules={
        "summaries": "tf_slim.layers.summaries",
        **modules_of("tf_slim.layers", f"{_LAYERS} rev_block_lib summaries", "python.layers."),
    },
)

_SLIM_DATA = """
    data_decoder data_provider dataset dataset_data_provider parallel_reader prefetch_queue
    tfexample_decoder
"""
_SLIM_NETS = """
    alexnet inception inception_v1 inception_v2 inception_v3 overfeat resnet_utils resnet_v1
    resnet_v2 vgg
"""
_SLIM_MODULES = {
    **modules_of("tf_slim", "evaluation learning losses metrics model_analyzer queues summaries"),
    **modules_of("tf_slim.layers", _LAYERS),
    **modules_of("tf_slim.data", _SLIM_DATA),
    **modules_of("tf_slim.data", _SLIM_DATA, "data."),
    **modules_of("tf_slim.nets", _SLIM_NETS, "nets."),
    "nets": "tf_slim.nets",
    "nn": "tensorflow.python.ops.nn",
    "variables": "tf_slim.ops.variables",
}

slim = Namespace(
    symbols={**layers.symbols, **_SCOPES_AND_VARIABLES},
    absent=layers.absent,
    otherwise="the `tf_slim` package",
    modules={
        **_SLIM_MODULES,
        **{f"python.slim.{path}": home for path, home in _SLIM_MODULES.items()},
    },
)

losses = Namespace(
    symbols={
        "tf_slim.losses.loss_ops": """
            absolute_difference add_loss compute_weighted_loss cosine_distance get_losses
            get_regularization_losses get_total_loss hinge_loss log_loss
            mean_pairwise_squared_error mean_squared_error sigmoid_cross_entropy
            softmax_cross_entropy sparse_softmax_cross_entropy
        """,
    },
    otherwise="`tf.losses`",
    files="python.losses.loss_ops",
    modules={
        "metric_learning": "tf_slim.losses.metric_learning",
        "python.metric_learning.metric_loss_ops": "tf_slim.losses.metric_learning",
    },
)

metrics = Namespace(
    symbols={
        "tf": "confusion_matrix",
        "tf.sets": "set_difference set_intersection set_size set_union",
        "tf_slim.metrics": """
            accuracy aggregate_metric_map aggregate_metrics auc_using_histogram
            auc_with_confidence_intervals cohen_kappa count f1_score precision_at_recall
            precision_recall_at_equal_thresholds recall_at_precision sparse_recall_at_top_k
            streaming_accuracy streaming_auc streaming_concat streaming_covariance
            streaming_curve_points streaming_dynamic_auc streaming_false_negative_rate
            streaming_false_negative_rate_at_thresholds streaming_false_negatives
            streaming_false_negatives_at_thresholds streaming_false_positive_rate
            streaming_false_positive_rate_at_thresholds streaming_false_positives
            streaming_false_positives_at_thresholds streaming_mean streaming_mean_absolute_error
            streaming_mean_cosine_distance streaming_mean_iou streaming_mean_relative_error
            streaming_mean_squared_error streaming_mean_tensor streaming_pearson_correlation
            streaming_percentage_less streaming_precision streaming_precision_at_thresholds
            streaming_recall streaming_recall_at_k streaming_recall_at_thresholds
            streaming_root_mean_squared_error streaming_sensitivity_at_specificity
            streaming_sparse_average_precision_at_k streaming_sparse_average_precision_at_top_k
            streaming_sparse_precision_at_k streaming_sparse_precision_at_top_k
            streaming_sparse_recall_at_k streaming_specificity_at_sensitivity
            streaming_true_negatives streaming_true_negatives_at_thresholds
            streaming_true_positives streaming_true_positives_at_thresholds
        """,
    },
    otherwise="`tf.metrics`",
    files="""
        python.metrics.classification python.ops.confusion_matrix_ops python.ops.histogram_ops
        python.ops.metric_ops python.ops.set_ops
    """,
)

nn = Namespace(
    symbols={
        "tf.nn": "conv1d_transpose",
        "tensorflow.python.ops.nn_ops": "nth_element",
        ".nn": "alpha_dropout sampled_sparse_softmax_loss scaled_softplus",
    },
    absent={"rank_sampled_softmax_loss": "`tf.nn.sampled_softmax_loss`"},
    otherwise="`tf.nn`",
)

_KERAS_MODULES = """
    activations applications backend callbacks constraints datasets initializers layers losses
    metrics models optimizers preprocessing preprocessing.image preprocessing.sequence
    preprocessing.text regularizers utils
"""

keras = Namespace(
    otherwise="`tf.keras`",
    modules={
        **modules_of("tf.keras", _KERAS_MODULES),
        **modules_of("tf.keras", _KERAS_MODULES, "api.keras."),
        **modules_of("tf.keras", _KERAS_MODULES, "python.keras."),
    },
)
