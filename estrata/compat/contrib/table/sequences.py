"""Recurrent networks, and the models of sequences built on them."""

from estrata.compat.contrib.namespace import Namespace

rnn = Namespace(
    symbols={
        "tf.nn.rnn_cell": """
            BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell LSTMStateTuple
            MultiRNNCell RNNCell ResidualWrapper
        """,
        "tf.nn": "static_bidirectional_rnn static_rnn static_state_saving_rnn",
        ".rnn.base": "LayerRNNCell transpose_batch_time _Linear=Linear _linear=linear",
        ".rnn.block": "GRUBlockCell GRUBlockCellV2 LSTMBlockCell LSTMBlockFusedCell",
        ".rnn.cells": "IndRNNCell NASCell SRUCell UGRNNCell",
        ".rnn.layers": """
            FusedRNNCell FusedRNNCellAdaptor TimeReversedFusedRNN stack_bidirectional_dynamic_rnn
            stack_bidirectional_rnn
        """,
        ".rnn.lstms": """
            Conv1DLSTMCell Conv2DLSTMCell Conv3DLSTMCell ConvLSTMCell
            CoupledInputForgetGateLSTMCell LayerNormBasicLSTMCell
        """,
        ".rnn.wrappers": """
            AttentionCellWrapper EmbeddingWrapper HighwayWrapper InputProjectionWrapper
            OutputProjectionWrapper
        """,
    },
    absent={
        """
        BidirectionalGridLSTMCell GLSTMCell GridLSTMCell IndyLSTMCell NTMCell PhasedLSTMCell
        TimeFreqLSTMCell WeightNormLSTMCell
        """: "`tf.nn.rnn_cell.LSTMCell`, which is a different model",
        "CFNCell IndyGRUCell IntersectionRNNCell MinimalRNNCell": (
            "`tf.nn.rnn_cell.GRUCell`, which is a different model"
        ),
        "LayerNormLSTMCell": "`tf.contrib.rnn.LayerNormBasicLSTMCell`",
        "LSTMBlockWrapper": "`tf.contrib.rnn.LSTMBlockFusedCell`",
        "CompiledWrapper": "the cell itself, within `tf.xla.experimental.jit_scope`",
        "best_effort_input_batch_size": "`tf.shape(inputs)[1]`",
    },
    otherwise="`tf.nn.rnn_cell`",
    files="""
        python.ops.core_rnn_cell python.ops.fused_rnn_cell python.ops.gru_ops python.ops.lstm_ops
        python.ops.rnn python.ops.rnn_cell
    """,
)

cudnn_rnn = Namespace(
    symbols={".rnn.block": "CudnnCompatibleLSTMCell", ".rnn.cells": "CudnnCompatibleGRUCell"},
    absent={
        "CudnnLSTM CudnnLSTMSaveable CudnnParamsFormatConverterLSTM": (
            "`tf.contrib.cudnn_rnn.CudnnCompatibleLSTMCell`, which reads its checkpoints"
        ),
        "CudnnGRU CudnnGRUSaveable CudnnParamsFormatConverterGRU": (
            "`tf.contrib.cudnn_rnn.CudnnCompatibleGRUCell`, which reads its checkpoints"
        ),
        """
        CudnnParamsFormatConverterRelu CudnnParamsFormatConverterTanh CudnnRNNRelu
        CudnnRNNReluSaveable CudnnRNNTanh CudnnRNNTanhSaveable
        """: "`tf.nn.rnn_cell.BasicRNNCell`",
    },
    otherwise="`tf.keras.layers`",
    files="python.layers.cudnn_rnn python.ops.cudnn_rnn_ops",
)

seq2seq = Namespace(
    symbols={
        ".seq2seq.attention": """
            AttentionMechanism BahdanauAttention BahdanauMonotonicAttention LuongAttention
            LuongMonotonicAttention hardmax monotonic_attention safe_cumprod
            _BaseAttentionMechanism=BaseAttention _bahdanau_score=bahdanau_score
            _BaseMonotonicAttentionMechanism=BaseMonotonicAttention _luong_score=luong_score
            _monotonic_probability_fn=monotonic_probability_fn
        """,
        ".seq2seq.attention_wrapper": """
            AttentionWrapper AttentionWrapperState _compute_attention=compute_attention
        """,
        ".seq2seq.beam_search": """
            BeamSearchDecoder BeamSearchDecoderOutput BeamSearchDecoderState
            FinalBeamSearchDecoderOutput gather_tree gather_tree_from_array tile_batch
        """,
        ".seq2seq.decoder": "BasicDecoder BasicDecoderOutput Decoder dynamic_decode",
        ".seq2seq.helpers": """
            CustomHelper GreedyEmbeddingHelper Helper InferenceHelper SampleEmbeddingHelper
            ScheduledEmbeddingTrainingHelper ScheduledOutputTrainingHelper TrainingHelper
            _unstack_ta=unstack_ta
        """,
        ".seq2seq.loss": "sequence_loss",
        ".rnn.base": "_transpose_batch_time=transpose_batch_time",
    },
    absent={"_maybe_mask_score _prepare_memory": "`tf.sequence_mask`"},
    otherwise="`tf.nn.raw_rnn`",
    files="""
        python.ops.attention_wrapper python.ops.basic_decoder python.ops.beam_search_decoder
        python.ops.beam_search_ops python.ops.decoder python.ops.helper python.ops.loss
    """,
)

legacy_seq2seq = Namespace(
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

crf = Namespace(
    symbols={
        ".crf": """
            CrfDecodeBackwardRnnCell CrfDecodeForwardRnnCell CrfForwardRnnCell crf_binary_score
            crf_decode crf_log_likelihood crf_log_norm crf_multitag_sequence_score
            crf_sequence_score crf_unary_score viterbi_decode
        """,
    },
    files="python.ops.crf",
)
