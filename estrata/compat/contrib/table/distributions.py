from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.distributions": """
            Bernoulli Beta Categorical Dirichlet DirichletMultinomial Distribution Exponential
            FULLY_REPARAMETERIZED Gamma Laplace Multinomial NOT_REPARAMETERIZED Normal RegisterKL
            ReparameterizationType StudentT Uniform kl_divergence
        """,
        "tensorflow.python.ops.distributions.normal": "NormalWithSoftplusScale",
        "tensorflow.python.ops.distributions.util": """
            fill_triangular fill_triangular_inverse matrix_diag_transform reduce_weighted_logsumexp
            softplus_inverse tridiag
        """,
    },
    otherwise="the `tensorflow-probability` package",
)
