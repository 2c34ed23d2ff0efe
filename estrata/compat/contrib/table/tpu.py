from estrata.compat.contrib.namespace import Namespace

_CORE = """
    bfloat16 datasets device_assignment functional session_support tensor_tracer topology tpu
    tpu_feed tpu_function tpu_optimizer tpu_sharding tpu_system_metadata training_loop
"""
_ESTIMATOR = "error_handling tpu_config tpu_context tpu_estimator util"
_ESTIMATOR_TPU = "tensorflow_estimator.python.estimator.tpu"

NAMESPACE = Namespace(
    symbols={
        "tf.estimator.tpu": """
            InputPipelineConfig RunConfig TPUConfig TPUEstimator TPUEstimatorSpec
        """,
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
    absent={
        "TPUDistributionStrategy keras_to_tpu_model": "the Keras model as it is",
    },
    otherwise="`tf.tpu` and `tf.estimator.tpu`",
    files="python.tpu.async_checkpoint",
    modules={
        "python.ops.tpu_ops": "tensorflow.python.tpu.ops.tpu_ops",
        **{f"python.tpu.{name}": f"tensorflow.python.tpu.{name}" for name in _CORE.split()},
        **{f"python.tpu.{name}": f"{_ESTIMATOR_TPU}.{name}" for name in _ESTIMATOR.split()},
    },
)
