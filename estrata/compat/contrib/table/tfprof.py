from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={"tensorflow.python.profiler.profile_context": "ProfileContext"},
    absent={"print_model_analysis": "`tf.profiler.profile`"},
    otherwise="`tf.profiler`",
    files="model_analyzer",
)
