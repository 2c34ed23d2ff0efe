"""What 1.15's Keras allowed, and later ones refuse."""

import sys
from types import ModuleType
from typing import Any

import wrapt


def install() -> None:
    for keras in ("keras", "tf_keras"):  # Its name on TensorFlow 2.15, and since.
        wrapt.register_post_import_hook(_restore_apply, f"{keras}.src.engine.base_layer")
        wrapt.register_post_import_hook(_accept_other_shapes, f"{keras}.src.engine.functional")
        wrapt.register_post_import_hook(_restore_version, f"{keras}.api._v1.keras")


def _real(module: ModuleType) -> ModuleType:
    """An alias, or a module that wraps itself, has been replaced by now."""
    return sys.modules[module.__name__]


def _restore_apply(base_layer: ModuleType) -> None:
    def apply(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self(inputs, *args, **kwargs)

    _real(base_layer).Layer.apply = apply


def _accept_other_shapes(functional: ModuleType) -> None:
    """A model took any input that its layers took, whatever shape it was built for."""
    model = _real(functional).Functional
    model.input_spec = model.input_spec.getter(
        lambda self: getattr(self, "_manual_input_spec", None)
    )


def _restore_version(keras: ModuleType) -> None:
    vars(_real(keras))["__version__"] = "2.2.4-tf"
