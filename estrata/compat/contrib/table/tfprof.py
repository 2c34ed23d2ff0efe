from estrata.compat.contrib.namespace import Namespace

# Many programs import this at the top, and use it only if a flag asks.
NAMESPACE = Namespace(
    absent={
        "ProfileContext": "`tf.train.ProfilerHook`",
        "print_model_analysis": "`tf.profiler.profile`",
    },
    otherwise="`tf.profiler`",
    files="model_analyzer",
)
