from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.summary": "all_summary_ops=all_v2_summary_ops initialize",
        "tensorflow.python.ops.summary_ops_v2": """
            SummaryWriter always_record_summaries audio create_file_writer
            create_summary_file_writer eval_dir flush generic graph=graph_v1 histogram image
            import_event never_record_summaries record_summaries_every_n_global_steps scalar
            should_record_summaries summary_writer_initializer_op
        """,
    },
    absent={
        "create_db_writer": "`create_file_writer`",
    },
    otherwise="`tf.summary`",
    files="summary",
)
