from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.lite": """
            Interpreter OpsSet TFLiteConverter TocoConverter constants toco_convert
        """,
    },
    otherwise="`tf.lite`",
    files="python.interpreter python.lite",
)
