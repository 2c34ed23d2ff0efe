from estrata.compat.contrib.namespace import Namespace
from estrata.compat.contrib.table import framework, layers

_DATA = """
    data_decoder data_provider dataset dataset_data_provider parallel_reader prefetch_queue
    tfexample_decoder
"""
_LAYERS = "initializers layers normalization optimizers regularizers utils"
_NETS = """
    alexnet inception inception_v1 inception_v2 inception_v3 overfeat resnet_utils resnet_v1
    resnet_v2 vgg
"""
_OTHERS = "evaluation learning losses metrics model_analyzer nets queues summaries"
_MODULES = {
    **{name: f"tf_slim.{name}" for name in _OTHERS.split()},
    **{name: f"tf_slim.layers.{name}" for name in _LAYERS.split()},
    **{name: f"tf_slim.data.{name}" for name in _DATA.split()},
    **{f"data.{name}": f"tf_slim.data.{name}" for name in _DATA.split()},
    **{f"nets.{name}": f"tf_slim.nets.{name}" for name in _NETS.split()},
    "nn": "tensorflow.python.ops.nn",
    "variables": "tf_slim.ops.variables",
}

NAMESPACE = Namespace(
    symbols={**layers.NAMESPACE.symbols, **framework.SCOPES_AND_VARIABLES},
    absent=layers.NAMESPACE.absent,
    otherwise="the `tf_slim` package",
    modules={**_MODULES, **{f"python.slim.{path}": home for path, home in _MODULES.items()}},
)
