"""Computes exact metrics by running a `Predictor` over every row on Beam."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import apache_beam as beam

from estrata import storage
from estrata.data import runner
from estrata.errors import EstrataError
from estrata.evaluation import totals
from estrata.evaluation.config import EvalConfig
from estrata.prediction.predictor import Predictor
from estrata.prediction.transform import predict_batches
from estrata.sums import sum_by_key
from estrata.types import Rows

_Part = TypeVar("_Part")


class RowCountError(EstrataError):
    """A pass counted more or fewer rows than its parts should hold."""


def evaluate_parts(
    config: EvalConfig,
    predictor: Predictor,
    parts: Sequence[_Part],
    read: Callable[[_Part], Rows],
    *,
    expected_rows: int,
    scratch: str,
    beam_arguments: Sequence[str] = (),
) -> dict[str, Any]:
    """Scores every part, adds up their totals, and returns the metrics as `result.json` has them.

    Args:
        config: The tasks, weights and slices.
        predictor: The model. It is pickled to the workers, as are `parts` and `read`.
        parts: The units of work, such as file names. Any worker may take any of them.
        read: Returns the rows of one part, which must fit in memory.
        expected_rows: The rows in all the parts. Counting any other number is an error.
        scratch: A folder that every worker can write to.
        beam_arguments: Beam's options. With none, the work runs on this process's threads.

    Example:
        evaluate_parts(config, model, paths, read_parquet, expected_rows=10**6, scratch="/tmp/eval")
    """
    summary_path = os.path.join(scratch, "summary.json")
    batch_totals = functools.partial(totals.from_rows, config)

    def write(merged: totals.Totals) -> None:
        storage.write_json(summary_path, totals.summarise(config, merged))

    def build(pipeline: beam.Pipeline) -> None:
        _ = (
            pipeline
            | "Read" >> runner.for_each(parts, lambda part: [read(part)])
            | "Score" >> predict_batches(predictor, batch_totals)
            | "Merge" >> beam.CombineGlobally(lambda each: sum_by_key(each)).without_defaults()
            | "Write" >> beam.Map(lambda merged: write(merged))
        )

    runner.run(build, beam_arguments, scratch, len(parts))
    summary: dict[str, Any] = storage.read_json(summary_path)
    counted = summary["rows"]["eval"] if summary else 0
    if counted != expected_rows:
        raise RowCountError(
            f"The evaluation counted {counted:,} of {expected_rows:,} rows. Either their files "
            f"have changed, or a Beam worker cannot read and write {scratch}."
        )
    return summary
