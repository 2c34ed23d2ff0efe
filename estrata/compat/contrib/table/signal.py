from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.signal": """
            frame hamming_window hann_window inverse_stft inverse_stft_window_fn
            linear_to_mel_weight_matrix mfccs_from_log_mel_spectrograms overlap_and_add stft
        """,
    },
    otherwise="`tf.signal`",
    files="""
        python.ops.mel_ops python.ops.mfcc_ops python.ops.shape_ops python.ops.spectral_ops
        python.ops.window_ops
    """,
)
