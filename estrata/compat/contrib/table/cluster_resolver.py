from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.distribute.cluster_resolver": """
            ClusterResolver GCEClusterResolver GceClusterResolver=GCEClusterResolver
            KubernetesClusterResolver SimpleClusterResolver SlurmClusterResolver
            TFConfigClusterResolver TPUClusterResolver UnionClusterResolver=UnionResolver
        """,
    },
    otherwise="`tf.distribute.cluster_resolver`",
    files="python.training.cluster_resolver python.training.tpu_cluster_resolver",
)
