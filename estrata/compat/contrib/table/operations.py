"""Input pipelines, and operations on tensors."""

from estrata.compat.contrib.namespace import Namespace

data = Namespace(
    symbols={
        "tf.data": "Iterator",
        "tf.data.experimental": """
            AUTOTUNE CheckpointInputPipelineHook Counter CsvDataset Optional RandomDataset Reducer
            SqlDataset TFRecordWriter bucket_by_sequence_length choose_from_datasets copy_to_device
            dense_to_sparse_batch enumerate_dataset get_next_as_optional get_single_element
            group_by_reducer group_by_window ignore_errors make_batched_features_dataset
            make_csv_dataset make_saveable_from_iterator map_and_batch parallel_interleave
            parse_example_dataset prefetch_to_device rejection_resample sample_from_datasets scan
            shuffle_and_repeat unbatch unique
        """,
        ".data": """
            Dataset FixedLengthRecordDataset TFRecordDataset TextLineDataset assert_element_shape
            batch_and_drop_remainder padded_batch_and_drop_remainder read_batch_features
            reduce_dataset sliding_window_batch sloppy_interleave
        """,
    },
    absent={"LMDBDataset": "`tf.data.Dataset.from_generator`"},
    otherwise="`tf.data.experimental`",
    files="""
        python.ops.batching python.ops.counter python.ops.dataset_ops python.ops.enumerate_ops
        python.ops.error_ops python.ops.get_single_element python.ops.grouping
        python.ops.interleave_ops python.ops.iterator_ops python.ops.parsing_ops
        python.ops.prefetching_ops python.ops.random_ops python.ops.readers
        python.ops.resampling python.ops.scan_ops python.ops.shuffle_ops python.ops.sliding
        python.ops.unique python.ops.writers
    """,
)

staging = Namespace(symbols={"tensorflow.python.ops.data_flow_ops": "StagingArea"})

feature_column = Namespace(
    symbols={
        "tf.feature_column": """
            sequence_categorical_column_with_hash_bucket sequence_categorical_column_with_identity
            sequence_categorical_column_with_vocabulary_file
            sequence_categorical_column_with_vocabulary_list sequence_numeric_column
        """,
        ".columns.inputs": "sequence_input_layer",
    },
    otherwise="`tf.feature_column`",
    files="python.feature_column.sequence_feature_column",
)

lookup = Namespace(
    symbols={
        "tensorflow.python.ops.lookup_ops": """
            FastHashSpec HasherSpec IdTableWithHashBuckets
            InitializableLookupTableBase=InitializableLookupTableBaseV1 KeyValueTensorInitializer
            LookupInterface MutableDenseHashTable=DenseHashTable MutableHashTable StrongHashSpec
            TableInitializerBase TextFileIdTableInitializer TextFileIndex TextFileInitializer
            TextFileStringTableInitializer index_table_from_file index_to_string_table_from_file
        """,
        ".lookup": """
            HashTable index_table_from_tensor index_to_string index_to_string_table_from_tensor
            string_to_index string_to_index_table_from_file string_to_index_table_from_tensor
        """,
    },
    otherwise="`tf.lookup`",
    files="lookup_ops",
)

image = Namespace(
    symbols={
        ".image": """
            angles_to_projective_transforms compose_transforms flat_transforms_to_matrices
            matrices_to_flat_transforms rotate transform translate
            translations_to_projective_transforms
        """,
    },
    otherwise="`tf.image`, or the `tensorflow-addons` package",
    files="python.ops.image_ops",
)

signal = Namespace(
    symbols={
        "tf.signal": """
            frame hamming_window hann_window inverse_stft inverse_stft_window_fn
            linear_to_mel_weight_matrix mfccs_from_log_mel_spectrograms overlap_and_add stft
        """,
    },
    otherwise="`tf.signal`",
    files="""
        python.ops.mel_ops python.ops.mfcc_ops python.ops.shape_ops python.ops.spectral_ops
        python.ops.window_ops
    """,
)

linalg = Namespace(
    symbols={
        "tf.linalg": """
            LinearOperator LinearOperatorDiag LinearOperatorFullMatrix LinearOperatorIdentity
            LinearOperatorLowerTriangular LinearOperatorTriL=LinearOperatorLowerTriangular
        """,
    },
    otherwise="`tf.linalg`",
)

stateless = Namespace(
    symbols={
        "tf.random": """
            stateless_multinomial stateless_random_normal=stateless_normal
            stateless_random_uniform=stateless_uniform stateless_truncated_normal
        """,
    },
    otherwise="`tf.random`",
)

distributions = Namespace(
    symbols={
        "tf.distributions": """
            Bernoulli Beta Categorical Dirichlet DirichletMultinomial Distribution Exponential
            FULLY_REPARAMETERIZED Gamma Laplace Multinomial NOT_REPARAMETERIZED Normal RegisterKL
            ReparameterizationType StudentT Uniform kl_divergence
        """,
        "tensorflow.python.ops.distributions.normal": "NormalWithSoftplusScale",
        "tensorflow.python.ops.distributions.util": """
            fill_triangular fill_triangular_inverse matrix_diag_transform reduce_weighted_logsumexp
            softplus_inverse tridiag
        """,
    },
    otherwise="the `tensorflow-probability` package",
)
