"""One signature of a SavedModel as a `Predictor`."""

import threading
import uuid
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from estrata.types import Rows

if TYPE_CHECKING:
    from estrata.prediction.saved_model import SavedModel

_lock = threading.Lock()
# Beam unpickles a predictor once for each of a worker's threads. Those copies share one model.
_loaded: "weakref.WeakValueDictionary[str, SavedModel]" = weakref.WeakValueDictionary()


class SavedModelPredictor:
    """Calls a signature on rows. It loads the model on first use, and can be pickled to a worker.

    Args:
        path: The SavedModel's folder: a job's export, or any other.
        signature: The signature's name. By default the only one, or else `serving_default`.

    Example:
        with contextlib.closing(SavedModelPredictor("export/1")) as predictor:
            probabilities = predictor(pa.table({"age": [39.0]}))["probabilities"]
    """

    def __init__(self, path: str, signature: str | None = None) -> None:
        self.path, self._signature = path, signature
        self._id = uuid.uuid4().hex
        self._model: SavedModel | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    @property
    def model(self) -> "SavedModel":
        from estrata.prediction.saved_model import SavedModel

        with _lock:
            self._model = self._model or _loaded.get(self._id) or SavedModel(self.path)
            _loaded[self._id] = self._model
            return self._model

    def __call__(self, rows: Rows) -> dict[str, np.ndarray]:
        return self.model.run_rows(rows, self._signature or "serving_default")

    def close(self) -> None:
        """Frees the model's memory now. A later call would load it again."""
        with _lock:
            if model := _loaded.pop(self._id, None):
                model.close()
            self._model = None
