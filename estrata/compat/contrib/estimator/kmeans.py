"""`tf.estimator.experimental.KMeans`, with the seed that it had in contrib."""

from typing import Any

import tensorflow.compat.v1 as tf


class KMeansClustering(tf.estimator.experimental.KMeans):
    def __init__(
        self,
        num_clusters: int,
        model_dir: str | None = None,
        initial_clusters: Any = "random",
        distance_metric: str = "squared_euclidean",
        random_seed: int = 0,
        *arguments: Any,
        **named: Any,
    ) -> None:
        first = num_clusters, model_dir, initial_clusters, distance_metric, random_seed
        super().__init__(*first, *arguments, **named)
