from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        ".seq2seq.attention": """
            AttentionMechanism BahdanauAttention LuongAttention hardmax
            _BaseAttentionMechanism=BaseAttention _bahdanau_score=bahdanau_score
            _luong_score=luong_score
        """,
        ".seq2seq.attention_wrapper": """
            AttentionWrapper AttentionWrapperState _compute_attention=compute_attention
        """,
        ".seq2seq.beam_search": """
            BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
            FinalBeamSearchDecoderOutput
        """,
        ".seq2seq.beams": "gather_tree gather_tree_from_array tile_batch",
        ".seq2seq.decoder": "BasicDecoder BasicDecoderOutput Decoder dynamic_decode",
        ".seq2seq.helpers": """
            CustomHelper GreedyEmbeddingHelper Helper InferenceHelper SampleEmbeddingHelper
        """,
        ".seq2seq.loss": "sequence_loss",
        ".seq2seq.monotonic": """
            BahdanauMonotonicAttention LuongMonotonicAttention monotonic_attention safe_cumprod
            _BaseMonotonicAttentionMechanism=BaseMonotonicAttention
            _monotonic_probability_fn=monotonic_probability_fn
        """,
        ".seq2seq.training_helpers": """
            ScheduledEmbeddingTrainingHelper ScheduledOutputTrainingHelper TrainingHelper
            _unstack_ta=unstack_ta
        """,
        ".rnn.base": "_transpose_batch_time=transpose_batch_time",
    },
    absent={"_maybe_mask_score _prepare_memory": "`tf.sequence_mask`"},
    otherwise="`tf.nn.raw_rnn`",
    files="""
        python.ops.attention_wrapper python.ops.basic_decoder python.ops.beam_search_decoder
        python.ops.beam_search_ops python.ops.decoder python.ops.helper python.ops.loss
    """,
)
