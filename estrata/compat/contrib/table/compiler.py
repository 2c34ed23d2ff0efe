from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    otherwise="`tf.xla.experimental`",
    modules={
        "jit": Namespace({"tf.xla.experimental": "experimental_jit_scope=jit_scope"}),
        "xla": Namespace({"tf.xla.experimental": "compile"}),
    },
)
