from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        ".predictor": "from_estimator from_saved_model",
    },
    absent={
        "from_contrib_estimator": "`from_estimator`, with a `tf.estimator.Estimator`",
    },
    files="predictor_factories",
)
