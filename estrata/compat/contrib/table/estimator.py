from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.estimator": """
            BaselineEstimator DNNEstimator DNNLinearCombinedEstimator LinearEstimator add_metrics
        """,
        "tf.estimator.experimental": """
            InMemoryEvaluatorHook LinearSDCA build_raw_supervised_input_receiver_fn call_logit_fn
            dnn_logit_fn_builder linear_logit_fn_builder make_early_stopping_hook
            make_stop_at_checkpoint_step_hook stop_if_higher_hook stop_if_lower_hook
            stop_if_no_decrease_hook stop_if_no_increase_hook
        """,
        "tensorflow_estimator.python.estimator.canned.saved_model_estimator": "SavedModelEstimator",
        "tensorflow_estimator.python.estimator.early_stopping": "read_eval_metrics",
        "tensorflow_estimator.python.estimator.export.export": """
            build_supervised_input_receiver_fn_from_input_fn
        """,
        ".estimator.extenders": """
            clip_gradients_by_norm export_all_saved_models export_saved_model_for_mode
            forward_features
        """,
        ".estimator.heads": """
            binary_classification_head logistic_regression_head multi_class_head
            poisson_regression_head regression_head
        """,
        ".estimator.multi_head": "multi_head",
        ".estimator.multi_label": "multi_label_head",
        ".estimator.towers": "TowerOptimizer replicate_model_fn",
    },
    absent={
        "RNNClassifier RNNEstimator": "the class of that name in `tf.estimator.experimental`",
        """
            DNNClassifierWithLayerAnnotations DNNRegressorWithLayerAnnotations
        """: "`tf.estimator.DNNClassifier` or `DNNRegressor`",
        """
            boosted_trees_classifier_train_in_memory boosted_trees_regressor_train_in_memory
        """: "the `ydf` package",
    },
    otherwise="`tf.estimator`",
    files="""
        python.estimator.early_stopping python.estimator.export python.estimator.extenders
        python.estimator.head python.estimator.hooks python.estimator.logit_fns
        python.estimator.multi_head python.estimator.replicate_model_fn
        python.estimator.saved_model_estimator
    """,
)
