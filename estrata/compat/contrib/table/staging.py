from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tensorflow.python.ops.data_flow_ops": "StagingArea",
    },
)
