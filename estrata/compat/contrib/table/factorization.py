from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        ".estimator.kmeans": "KMeansClustering",
        "tensorflow.python.ops.clustering_ops": """
            COSINE_DISTANCE KMEANS_PLUS_PLUS_INIT KMeans RANDOM_INIT SQUARED_EUCLIDEAN_DISTANCE
        """,
    },
    absent={
        "GMM": "scikit-learn's `GaussianMixture`",
        "WALSMatrixFactorization WALSModel": "two `tf.feature_column.embedding_column`s",
    },
    files="python.ops.clustering_ops python.ops.kmeans",
)
