"""TensorFlow, imported only when one of its names is used."""

import importlib
from typing import Any


class _TensorFlowOnDemand:
    """Columns hold their graph code too, and preparation should not wait for its import."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlowOnDemand()
