from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={".rnn.cudnn": "CudnnCompatibleGRUCell CudnnCompatibleLSTMCell"},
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
