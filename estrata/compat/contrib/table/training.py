"""Estimators, optimizers, and training on several devices."""

from estrata.compat.contrib.namespace import Namespace, modules_of

estimator = Namespace(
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
            clip_gradients_by_norm=ClippingOptimizer export_all_saved_models
            export_saved_model_for_mode forward_features
        """,
        ".estimator.heads": """
            binary_classification_head logistic_regression_head multi_class_head
            multi_head=MultiHead multi_label_head=MultiLabelHead poisson_regression_head
            regression_head
        """,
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

factorization = Namespace(
    symbols={
        ".estimator.extenders": "KMeansClustering",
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

_CSV = "Dataset Datasets load_csv_with_header load_csv_without_header maybe_download"
_EXPORT = Namespace({".learn.experiment": "make_export_strategy"})
_TEXT = Namespace({".learn.text": "CategoricalVocabulary VocabularyProcessor tokenizer"})
_LEARN_MODULES = {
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

learn = Namespace(
    symbols={
        "tf.train": "NanLossDuringTrainingError",
        ".learn.experiment": "Experiment ModeKeys RunConfig TaskType make_export_strategy",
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
    modules={
        **_LEARN_MODULES,
        **{f"python.learn.{path}": each for path, each in _LEARN_MODULES.items()},
    },
)

training = Namespace(
    symbols={
        "tf_slim.training.evaluation": """
            StopAfterNEvalsHook SummaryAtEndHook checkpoints_iterator evaluate_once
            evaluate_repeatedly get_or_create_eval_step wait_for_new_checkpoint
        """,
        "tf_slim.training.training": """
            add_gradients_summaries clip_gradient_norms clip_gradient_norms_fn create_train_op
            multiply_gradients train
        """,
        ".hparams": "HParams parse_values",
        ".distribute": "GreedyLoadBalancingStrategy RandomStrategy byte_size_load_fn",
    },
    absent={
        "bucket bucket_by_sequence_length": "`tf.data.experimental.bucket_by_sequence_length`",
        """
            rejection_sample resample_at_rate stratified_sample weighted_resample
        """: "`tf.data.experimental.rejection_resample`",
        "SequenceQueueingStateSaver batch_sequences_with_states": "`tf.data.Dataset.window`",
    },
    otherwise="`tf.train`",
    files="python.training.device_setter python.training.hparam",
    modules=modules_of("tf_slim.training", "evaluation training", "python.training."),
)

opt = Namespace(
    symbols={
        ".opt.rules": """
            AdaMaxOptimizer AddSignOptimizer LARSOptimizer LazyAdamOptimizer NadamOptimizer
            PowerSignOptimizer
        """,
        ".opt.wrappers": """
            AdamWOptimizer DecoupledWeightDecayExtension MomentumWOptimizer MovingAverageOptimizer
            clip_gradients_by_global_norm extend_with_decoupled_weight_decay
        """,
    },
    absent={
        "AdamGSOptimizer": "`tf.train.AdamOptimizer`",
        "LazyAdamGSOptimizer": "`tf.contrib.opt.LazyAdamOptimizer`",
        "GGTOptimizer RegAdagradOptimizer ShampooOptimizer": "`tf.train.AdagradOptimizer`",
        """
        AGNCustomGetter AGNOptimizer DelayCompensatedGradientDescentOptimizer
        DropStaleGradientOptimizer ElasticAverageCustomGetter ElasticAverageOptimizer
        ModelAverageCustomGetter ModelAverageOptimizer
        """: "a plain optimizer, which `estrata launch` keeps in step by all-reduce",
        "ExternalOptimizerInterface ScipyOptimizerInterface": (
            "`scipy.optimize.minimize`, with a function that runs the loss and its gradients"
        ),
        "MultitaskOptimizerWrapper": "an optimizer for each task",
        "VariableClippingOptimizer": "the `constraint` argument of `tf.get_variable`",
    },
    otherwise="`tf.train`",
    files="""
        python.training.adamax python.training.addsign python.training.lars_optimizer
        python.training.lazy_adam_optimizer python.training.moving_average_optimizer
        python.training.multitask_optimizer_wrapper python.training.nadam_optimizer
        python.training.powersign python.training.weight_decay_optimizers
    """,
)

distribute = Namespace(
    symbols={
        "tf.distribute": """
            CrossDeviceOps DistributionStrategy=Strategy OneDeviceStrategy ReplicaContext
            TowerContext=ReplicaContext get_distribution_strategy=get_strategy get_loss_reduction
            get_replica_context get_strategy get_tower_context=get_replica_context
            has_distribution_strategy=has_strategy has_strategy in_cross_replica_context
        """,
        "tf.distribute.experimental": "TPUStrategy",
        "tf.tpu.experimental": "initialize_tpu_system",
        "tensorflow.python.distribute.cross_device_ops": """
            ReductionToOneDeviceCrossDeviceOps=ReductionToOneDevice
            ReductionToOneDeviceCrossTowerOps=ReductionToOneDevice
        """,
        "tensorflow.python.distribute.distribute_config": "DistributeConfig",
        "tensorflow.python.distribute.distribute_lib": """
            get_cross_replica_context require_replica_context
        """,
        ".distribute": """
            AllReduceCrossDeviceOps AllReduceCrossTowerOps=AllReduceCrossDeviceOps
            CollectiveAllReduceStrategy MirroredStrategy ParameterServerStrategy
        """,
    },
    absent={"MultiWorkerAllReduce run_standard_tensorflow_server": "`estrata launch`"},
    otherwise="`tf.distribute`",
    files="""
        python.collective_all_reduce_strategy python.cross_tower_ops python.mirrored_strategy
        python.one_device_strategy python.parameter_server_strategy
    """,
)

cluster_resolver = Namespace(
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

nccl = Namespace(
    symbols={
        "tensorflow.python.ops.nccl_ops": "all_max all_min all_prod all_sum broadcast reduce_sum",
    },
    otherwise="`tf.distribute`",
)

_TPU_FILES = """
    bfloat16 datasets device_assignment functional session_support tensor_tracer topology tpu
    tpu_feed tpu_function tpu_optimizer tpu_sharding tpu_system_metadata training_loop
"""
_ESTIMATOR_FILES = "error_handling tpu_config tpu_context tpu_estimator util"

tpu = Namespace(
    symbols={
        "tf.estimator.tpu": "InputPipelineConfig RunConfig TPUConfig TPUEstimator TPUEstimatorSpec",
        "tf.tpu": """
            CrossShardOptimizer batch_parallel bfloat16_scope core cross_replica_sum
            initialize_system outside_compilation replicate rewrite shard shutdown_system
        """,
        "tf.tpu.experimental": "DeviceAssignment Topology",
        "tf.train": "AsyncCheckpointSaverHook=CheckpointSaverHook",
        "tensorflow.python.tpu.device_assignment": "device_assignment",
        "tensorflow.python.tpu.ops.tpu_ops": """
            infeed_dequeue infeed_dequeue_tuple infeed_enqueue infeed_enqueue_tuple outfeed_dequeue
            outfeed_dequeue_tuple outfeed_enqueue outfeed_enqueue_tuple
        """,
        "tensorflow.python.tpu.tpu_feed": "InfeedQueue",
        "tensorflow.python.tpu.training_loop": "repeat while_loop",
        "tensorflow_estimator.python.estimator.tpu.tpu_estimator": "export_estimator_savedmodel",
    },
    absent={"TPUDistributionStrategy keras_to_tpu_model": "the Keras model as it is"},
    otherwise="`tf.tpu` and `tf.estimator.tpu`",
    files="python.tpu.async_checkpoint",
    modules={
        "python.ops.tpu_ops": "tensorflow.python.tpu.ops.tpu_ops",
        **modules_of("tensorflow.python.tpu", _TPU_FILES, "python.tpu."),
        **modules_of("tensorflow_estimator.python.estimator.tpu", _ESTIMATOR_FILES, "python.tpu."),
    },
)
