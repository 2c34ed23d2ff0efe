from estrata.compat.contrib.namespace import Namespace

_FILES = "initializers layers normalization optimizers regularizers rev_block_lib summaries utils"

NAMESPACE = Namespace(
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
            bucketized_column embedding_column one_hot_column real_valued_column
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
        **{f"python.layers.{name}": f"tf_slim.layers.{name}" for name in _FILES.split()},
    },
)
