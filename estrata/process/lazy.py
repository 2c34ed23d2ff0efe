"""TensorFlow, imported only when one of its names is used."""

import importlib
from typing import Any


class _TensorFlowOnDemand:
    """For modules that hold graph code but are also used without TensorFlow, such as columns."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlowOnDemand()
