from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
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
            assert_element_shape batch_and_drop_remainder padded_batch_and_drop_remainder
            read_batch_features reduce_dataset sliding_window_batch sloppy_interleave
        """,
        ".old_datasets": """
            Dataset FixedLengthRecordDataset TFRecordDataset TextLineDataset
        """,
    },
    absent={
        "LMDBDataset": "`tf.data.Dataset.from_generator`",
    },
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
