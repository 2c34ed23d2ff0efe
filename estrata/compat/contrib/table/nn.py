from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.nn": "conv1d_transpose",
        "tensorflow.python.ops.nn_ops": "nth_element",
        ".nn": """
            alpha_dropout sampled_sparse_softmax_loss scaled_softplus
        """,
    },
    absent={
        "rank_sampled_softmax_loss": "`tf.nn.sampled_softmax_loss`",
    },
    otherwise="`tf.nn`",
)
