"""Patches Keras 2 where it rejects what 1.15's Keras allowed, or names variables differently."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def install() -> None:
    patches = {
        "api._v1.keras": _restore_version,
        "src.engine.base_layer": _restore_apply,
        "src.engine.functional": _accept_other_shapes,
        "src.layers.rnn.base_rnn": _unscope_cells,
        "src.layers.rnn.stacked_rnn_cells": _unscope_cells,
        "src.utils.generic_utils": _split_names_before_digits,
    }
    # The package's names on TensorFlow 2.15, and on later versions.
    for keras in ("keras", "tf_keras"):
        for module, patch in patches.items():
            wrapt.register_post_import_hook(functools.partial(_apply, patch), f"{keras}.{module}")


def _apply(patch: Callable[[ModuleType], None], module: ModuleType) -> None:
    real = sys.modules[module.__name__]  # Differs for an alias, or a module that wraps itself.
    if real.__name__ == module.__name__:
        patch(real)


def _restore_apply(base_layer: ModuleType) -> None:
    def apply(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self(inputs, *args, **kwargs)

    base_layer.Layer.apply = apply


def _accept_other_shapes(functional: ModuleType) -> None:
    """In 1.15 a model accepted any input that its layers did, whatever shape it was built for."""
    model = functional.Functional
    model.input_spec = model.input_spec.getter(
        lambda self: getattr(self, "_manual_input_spec", None)
    )


def _restore_version(keras: ModuleType) -> None:
    vars(keras)["__version__"] = "2.2.4-tf"


class _BackendWithoutScopes(wrapt.ObjectProxy):
    def name_scope(self, name: str) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


def _unscope_cells(rnn: ModuleType) -> None:
    """Names variables `lstm/kernel`, as 1.15's checkpoints do, and not `lstm/lstm_cell/kernel`."""
    vars(rnn)["backend"] = _BackendWithoutScopes(rnn.backend)


def _split_names_before_digits(generic_utils: ModuleType) -> None:
    """Restores 1.15's layer and variable names, such as `conv_lst_m2d` for a `ConvLSTM2D`."""
    original = generic_utils.to_snake_case
    vars(generic_utils)["to_snake_case"] = lambda name: original(
        re.sub(r"\B(?=[A-Z]\d)", "_", name)
    )
