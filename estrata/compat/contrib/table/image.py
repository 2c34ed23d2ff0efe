from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        ".image": """
            angles_to_projective_transforms compose_transforms flat_transforms_to_matrices
            matrices_to_flat_transforms rotate transform translate
            translations_to_projective_transforms
        """,
    },
    otherwise="`tf.image`, or the `tensorflow-addons` package",
    files="python.ops.image_ops",
)
