from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.feature_column": """
            sequence_categorical_column_with_hash_bucket sequence_categorical_column_with_identity
            sequence_categorical_column_with_vocabulary_file
            sequence_categorical_column_with_vocabulary_list sequence_numeric_column
        """,
        ".columns.sequences": "sequence_input_layer",
    },
    otherwise="`tf.feature_column`",
    files="python.feature_column.sequence_feature_column",
)
