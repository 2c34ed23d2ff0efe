from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tensorflow.python.ops.nccl_ops": """
            all_max all_min all_prod all_sum broadcast reduce_sum
        """,
    },
    otherwise="`tf.distribute`",
)
