"""The Beam pass over every row, with a plain function as the model."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from estrata.evaluation.config import EvalConfig
from estrata.evaluation.full import RowCountError, evaluate_parts
from estrata.evaluation.regression import Regression


def test_uneven_parts_give_the_figures_of_all_their_rows(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=900), "city": random.choice(["a", "b"], 900)})
    frame["y"], frame["w"] = 2 * frame["x"] + random.normal(size=900), random.random(900)
    table = pa.table(frame)

    def evaluate(expected_rows):
        return evaluate_parts(
            EvalConfig([Regression("y", "guess")], slices=["city"], weight="w"),
            lambda rows: {"guess": 2 * rows["x"].to_numpy()},
            [(0, 1), (1, 1), (1, 700), (700, 900)],
            lambda part: table[part[0] : part[1]],
            expected_rows=expected_rows,
            scratch=str(tmp_path),
        )

    figures = evaluate(900)
    for found, rows in [
        (figures, frame),
        (figures["slices"]["city"]["b"], frame[frame.city == "b"]),
    ]:
        rmse = np.average((rows.y - 2 * rows.x) ** 2, weights=rows.w) ** 0.5
        assert found["metrics"]["rmse"]["value"] == pytest.approx(rmse)
    with pytest.raises(RowCountError, match="counted 900 of 901 rows"):
        evaluate(901)
