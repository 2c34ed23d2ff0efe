"""Prediction as a step in a Beam pipeline."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import apache_beam as beam

from estrata.types import Rows

_Outputs = TypeVar("_Outputs")


def predict_batches(
    predictor: Callable[[Rows], _Outputs], postprocess: Callable[[Rows, _Outputs], Any]
) -> beam.PTransform:
    """Turns each Arrow batch into `postprocess(batch, predictor(batch))`, and drops empty ones."""

    def predict(rows: Rows) -> Iterator[Any]:
        if rows.num_rows:
            yield postprocess(rows, predictor(rows))

    # The lambda hides the annotations, from which Beam would choose a wrong coder.
    return beam.FlatMap(lambda rows: predict(rows))
