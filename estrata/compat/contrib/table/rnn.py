from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.nn.rnn_cell": """
            BasicLSTMCell BasicRNNCell DeviceWrapper DropoutWrapper GRUCell LSTMCell LSTMStateTuple
            MultiRNNCell RNNCell ResidualWrapper
        """,
        "tf.nn": "static_bidirectional_rnn static_rnn static_state_saving_rnn",
        ".rnn.base": "LayerRNNCell transpose_batch_time _Linear=Linear _linear=linear",
        ".rnn.block": "GRUBlockCell GRUBlockCellV2 LSTMBlockCell",
        ".rnn.cells": "IndRNNCell NASCell SRUCell UGRNNCell",
        ".rnn.fused": "FusedRNNCell FusedRNNCellAdaptor LSTMBlockFusedCell TimeReversedFusedRNN",
        ".rnn.lstms": """
            Conv1DLSTMCell Conv2DLSTMCell Conv3DLSTMCell ConvLSTMCell
            CoupledInputForgetGateLSTMCell LayerNormBasicLSTMCell
        """,
        ".rnn.stacked": "stack_bidirectional_dynamic_rnn stack_bidirectional_rnn",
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
