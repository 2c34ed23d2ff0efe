from estrata.compat.contrib.namespace import Namespace

# Many programs import this at the top, and use it only if a flag asks.
NAMESPACE = Namespace(
    absent={
        """
            create_eval_graph create_training_graph experimental_create_eval_graph
            experimental_create_training_graph
        """: "the `tensorflow-model-optimization` package",
    },
)
