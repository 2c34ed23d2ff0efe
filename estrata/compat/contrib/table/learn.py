from estrata.compat.contrib.namespace import Namespace

_CSV = "Dataset Datasets load_csv_with_header load_csv_without_header maybe_download"
_EXPORT = Namespace({".learn.experiment": "make_export_strategy"})
_TEXT = Namespace({".learn.text": "CategoricalVocabulary VocabularyProcessor tokenizer"})
_MODULES = {
    "datasets": Namespace(
        {".learn.datasets": "load_dataset"},
        absent={"load_boston load_iris": "`sklearn.datasets`"},
    ),
    "datasets.base": Namespace({".learn.datasets": _CSV}),
    "datasets.mnist": Namespace({".learn.datasets": "DataSet load_mnist read_data_sets"}),
    "learn_runner": Namespace({".learn.experiment": "run"}),
    "preprocessing": _TEXT,
    "preprocessing.categorical_vocabulary": _TEXT,
    "preprocessing.text": _TEXT,
    "utils": _EXPORT,
    "utils.saved_model_export_utils": _EXPORT,
}

NAMESPACE = Namespace(
    symbols={
        "tf.train": "NanLossDuringTrainingError",
        ".learn.config": "ModeKeys RunConfig TaskType",
        ".learn.experiment": "Experiment make_export_strategy",
    },
    absent={
        """
            DNNClassifier DNNLinearCombinedClassifier DNNLinearCombinedRegressor DNNRegressor
            Estimator LinearClassifier LinearRegressor
        """: "the class of that name in `tf.estimator`, whose `train` replaces `fit`",
        "KMeansClustering": "`tf.contrib.factorization.KMeansClustering`",
        "InputFnOps": "`tf.estimator.export.ServingInputReceiver`",
        "MetricSpec": "`tf.estimator.add_metrics`",
        "ModelFnOps": "`tf.estimator.EstimatorSpec`",
        "SKCompat io": "`tf.estimator.inputs`",
        "build_parsing_serving_input_fn": "`tf.estimator.export`",
        "infer_real_valued_columns_from_input": "`tf.feature_column.numeric_column`",
        "ValidationMonitor": "`tf.estimator.train_and_evaluate` and hooks",
        "read_batch_examples read_batch_features read_batch_record_features": (
            "`tf.data.experimental.make_batched_features_dataset`"
        ),
    },
    otherwise="`tf.estimator`",
    files="""
        monitors python.learn.estimators.estimator python.learn.estimators.model_fn
        python.learn.estimators.run_config python.learn.experiment python.learn.metric_spec
        python.learn.monitors python.learn.utils.input_fn_utils utils.input_fn_utils
    """,
    modules={**_MODULES, **{f"python.learn.{path}": each for path, each in _MODULES.items()}},
)
