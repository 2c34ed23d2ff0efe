from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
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
