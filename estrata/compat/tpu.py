"""Replaces the deleted modules that `TPUEstimator` imports, but uses only on a TPU."""

from typing import Any, NoReturn

from estrata.errors import EstrataError


def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise EstrataError(
            f"{name} is for a TPU, and TensorFlow has deleted it. Give TPUEstimator "
            "use_tpu=False and ordinary embedding columns, or use TensorFlow 2.15.1."
        )

    return type(name, (), {"__new__": refuse})
