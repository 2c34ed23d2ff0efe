from estrata.compat.contrib.namespace import Namespace

NAMESPACE = Namespace(
    symbols={
        "tf": """
            GradientTape TensorSpec custom_gradient defun=function enable_eager_execution
            executing_eagerly function in_eager_mode=executing_eagerly make_template
            py_func=py_function
        """,
        "tf.train": "Checkpoint",
        "tensorflow.python.eager.backprop": """
            gradients_function implicit_gradients=implicit_grad
            implicit_value_and_gradients=implicit_val_and_grad
            value_and_gradients_function=val_and_grad_function
        """,
        "tensorflow.python.eager.context": "num_gpus",
        "tensorflow.python.ops.resource_variable_ops": "Variable=ResourceVariable",
        "tensorflow.python.ops.variable_scope": "EagerVariableStore",
    },
    absent={
        "Iterator": "`iter(dataset)`",
        "Network Sequential": "`tf.keras.Model`",
        "Saver restore_variables_on_create": "`tf.train.Checkpoint`",
        "list_devices": "`tf.config.list_logical_devices`",
        "metrics": "`tf.keras.metrics`",
    },
    otherwise="`tf.compat.v1`",
    files="python.tfe",
)
