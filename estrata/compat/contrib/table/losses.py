from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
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
