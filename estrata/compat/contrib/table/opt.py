from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        ".opt.adam": "AdaMaxOptimizer LazyAdamOptimizer NadamOptimizer",
        ".opt.momentum": "AddSignOptimizer LARSOptimizer PowerSignOptimizer",
        ".opt.weight_decay": """
            AdamWOptimizer DecoupledWeightDecayExtension MomentumWOptimizer
            extend_with_decoupled_weight_decay
        """,
        ".opt.wrappers": "MovingAverageOptimizer clip_gradients_by_global_norm",
    },
    absent={
        "AdamGSOptimizer": "`tf.train.AdamOptimizer`",
        "LazyAdamGSOptimizer": "`tf.contrib.opt.LazyAdamOptimizer`",
        "GGTOptimizer RegAdagradOptimizer ShampooOptimizer": "`tf.train.AdagradOptimizer`",
        """
        AGNCustomGetter AGNOptimizer DelayCompensatedGradientDescentOptimizer
        DropStaleGradientOptimizer ElasticAverageCustomGetter ElasticAverageOptimizer
        ModelAverageCustomGetter ModelAverageOptimizer
        """: "a plain optimizer, which `estrata launch` keeps in step by all-reduce",
        "ExternalOptimizerInterface ScipyOptimizerInterface": (
            "`scipy.optimize.minimize`, with a function that runs the loss and its gradients"
        ),
        "MultitaskOptimizerWrapper": "an optimizer for each task",
        "VariableClippingOptimizer": "the `constraint` argument of `tf.get_variable`",
    },
    otherwise="`tf.train`",
    files="""
        python.training.adamax python.training.addsign python.training.lars_optimizer
        python.training.lazy_adam_optimizer python.training.moving_average_optimizer
        python.training.multitask_optimizer_wrapper python.training.nadam_optimizer
        python.training.powersign python.training.weight_decay_optimizers
    """,
)
