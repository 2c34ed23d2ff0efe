from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    otherwise="the `tensorboard` package",
    modules={
        "plugins.projector": "tensorboard.plugins.projector",
    },
)
