from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tensorflow.python.tools.saved_model_utils": "read_saved_model get_saved_model_tag_sets",
    },
    absent={
        "load_keras_model": "`tf.keras.models.load_model`",
        "save_keras_model": "`tf.keras.models.save_model`",
    },
    otherwise="`tf.saved_model`",
    files="python.saved_model.reader",
)
