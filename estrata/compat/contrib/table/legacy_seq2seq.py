from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={".seq2seq.legacy": "rnn_decoder sequence_loss sequence_loss_by_example"},
    absent={
        "attention_decoder embedding_attention_decoder embedding_attention_seq2seq": (
            "`tf.contrib.seq2seq.AttentionWrapper`"
        ),
        """
        basic_rnn_seq2seq embedding_rnn_decoder embedding_rnn_seq2seq embedding_tied_rnn_seq2seq
        model_with_buckets one2many_rnn_seq2seq tied_rnn_seq2seq
        """: "`tf.contrib.seq2seq.dynamic_decode`",
    },
    otherwise="`tf.contrib.seq2seq`",
    files="python.ops.seq2seq",
)
