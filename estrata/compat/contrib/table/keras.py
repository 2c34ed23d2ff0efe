from estrata.compat.contrib.namespace import Namespace

_MODULES = """
    activations applications backend callbacks constraints datasets initializers layers losses
    metrics models optimizers preprocessing preprocessing.image preprocessing.sequence
    preprocessing.text regularizers utils
"""

NAMESPACE = Namespace(
    otherwise="`tf.keras`",
    modules={
        prefix + name: f"tf.keras.{name}"
        for name in _MODULES.split()
        for prefix in ("", "api.keras.", "python.keras.")
    },
)
