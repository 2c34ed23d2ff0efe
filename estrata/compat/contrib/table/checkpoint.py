from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.train": "CheckpointManager",
    },
    otherwise="`tf.train.Checkpoint`",
)
