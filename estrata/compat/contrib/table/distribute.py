from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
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
    absent={
        """
            MultiWorkerAllReduce run_standard_tensorflow_server
        """: "`estrata launch`",
    },
    otherwise="`tf.distribute`",
    files="""
        python.collective_all_reduce_strategy python.cross_tower_ops python.mirrored_strategy
        python.one_device_strategy python.parameter_server_strategy
    """,
)
