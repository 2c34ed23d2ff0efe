from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf.linalg": """
            LinearOperator LinearOperatorDiag LinearOperatorFullMatrix LinearOperatorIdentity
            LinearOperatorLowerTriangular LinearOperatorTriL=LinearOperatorLowerTriangular
        """,
    },
    otherwise="`tf.linalg`",
)
