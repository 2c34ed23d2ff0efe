from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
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
        ".placement": """
            GreedyLoadBalancingStrategy RandomStrategy byte_size_load_fn
        """,
    },
    absent={
        "bucket bucket_by_sequence_length": "`tf.data.experimental.bucket_by_sequence_length`",
        """
            rejection_sample resample_at_rate stratified_sample weighted_resample
        """: "`tf.data.experimental.rejection_resample`",
        """
            SequenceQueueingStateSaver batch_sequences_with_states
        """: "`tf.data.Dataset.window`",
    },
    otherwise="`tf.train`",
    files="""
        python.training.device_setter python.training.hparam
    """,
    modules={
        "python.training.evaluation": "tf_slim.training.evaluation",
        "python.training.training": "tf_slim.training.training",
    },
)
