from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf": """
            constant_value=get_static_value make_ndarray make_tensor_proto
        """,
        "tensorflow.python.framework.meta_graph": """
            ops_used_by_graph_def stripped_op_list_for_graph
        """,
    },
    absent={
        "loader": "`tf.load_op_library`",
    },
)
