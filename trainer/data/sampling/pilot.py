"""A cheap model that says how hard each evaluation row is."""

import functools
import importlib
import threading
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import pyarrow as pa
from threadpoolctl import ThreadpoolController

from trainer.basics import Floats, Rows
from trainer.data import stored
from trainer.data.schema import Schema
from trainer.kinds.column import ARRAYS, CODES
from trainer.kinds.statistics import UNSEEN, Statistics

_ROWS = 100_000
_CELLS = 2_000_000


@functools.cache
def _thread_pools() -> ThreadpoolController:
    importlib.import_module("sklearn.ensemble")  # Only a loaded library can be limited.
    return ThreadpoolController().select(user_api="openmp")


def load_ahead() -> None:
    """The import takes a second, which other work can fill."""
    threading.Thread(target=_thread_pools).start()


def _on_one_thread() -> AbstractContextManager[Any]:
    """Idle threads spin, and Beam has the other cores."""
    return _thread_pools().limit(limits=1)


class Pilot:
    """Boosted trees, for other rows than those that they are fitted on."""

    def __init__(
        self,
        schema: Schema,
        statistics: Statistics,
        rows: pa.Table,
        seed: int,
        most_trees: int = 150,
    ) -> None:
        self._schema, self._statistics = schema.with_ids(()), statistics
        rows = rows[: min(_ROWS, _CELLS // max(len(schema.features), 1) // len(schema.labels))]
        features, truth = self._features(rows)
        self._informative = np.fmax.reduce(features) > np.fmin.reduce(features)
        is_coded = np.arange(features.shape[1]) >= features.shape[1] - len(schema.in_form(CODES))
        self._models = []
        if self._informative.any():
            with _on_one_thread():
                self._models = schema.head.fit_pilot(
                    features[:, self._informative],
                    truth,
                    categorical_features=is_coded[self._informative],
                    learning_rate=0.2,
                    max_iter=int(np.clip(len(truth) // 600, 25, most_trees)),
                    early_stopping=False,
                    l2_regularization=1.0,
                    random_state=seed,
                )
        mean_losses = self._losses(rows[:20_000]).mean(0)
        self._mean_losses = np.maximum(mean_losses, schema.head.least_pilot_loss)

    def _features(self, rows: Rows) -> tuple[Floats, Floats]:
        records = stored.encode(self._schema, self._statistics, rows).records
        columns, start = list(stored.quantities_of(self._schema, records).values()), 0
        # Of an array, the pilot sees only the mean of each of its first channels.
        for array in self._schema.in_form(ARRAYS):
            values = records[ARRAYS][:, start : start + array.size]
            columns.append(values.reshape(rows.num_rows, -1, array.shape[-1])[..., :32].mean(1))
            start += array.size
        columns.append(np.where(records[CODES] < 255, records[CODES], UNSEEN))
        return np.clip(np.column_stack(columns), -1e300, 1e300), records["labels"]

    def _losses(self, rows: Rows) -> Floats:
        features, truth = self._features(rows)
        with _on_one_thread():
            return self._schema.head.pilot_losses(
                self._models, features[:, self._informative], truth, self._statistics
            )

    def relative_loss(self, rows: Rows) -> Floats:
        """Each row's loss as a multiple of the mean, averaged over outputs."""
        return (self._losses(rows) / self._mean_losses).mean(1)
