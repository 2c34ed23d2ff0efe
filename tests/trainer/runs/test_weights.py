"""A row of weight w counts as w rows do."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_squared_error

from estrata.errors import DataError
from estrata.lifecycle.coordination.ledger import Ledger
from estrata.prediction.saved_model import SavedModel
from tests.support import ROOT, estrata, export_of, prepare, result_of, write_job


def two_lines(rows, seed):
    """Half the rows say x and half say x + 10, and those count nine times: the answer is x + 9."""
    random = np.random.default_rng(seed)
    x, is_high = random.normal(size=rows), random.random(rows) < 0.5
    return pd.DataFrame({"x": x, "w": np.where(is_high, 9e6, 1e6), "y": x + 10 * is_high})


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"model_fn": f"{ROOT}/examples/own_model.py:model_fn"}])
def test_training_and_the_evaluator_follow_the_weights(tmp_path, model):
    evaluation = two_lines(1000, 1)
    if model:
        model = model | {"params": {"width": 8}}
    job = write_job(
        tmp_path,
        two_lines(4000, 0),
        "y",
        evaluation,
        {"weight": "w"},
        model=model,
        train={"epochs": 10},
    )
    estrata("run", job, "--job-dir", tmp_path / "run")
    served = SavedModel(str(export_of(tmp_path / "run")))
    predicted = served.run("serving_default", {"x": evaluation["x"]})["prediction"]
    assert np.mean(predicted - evaluation["x"]) == pytest.approx(9, abs=0.3)
    squared = mean_squared_error(evaluation["y"], predicted, sample_weight=evaluation["w"])
    last = Ledger(str(tmp_path / "run")).evaluation(result_of(tmp_path / "run")["global_step"])
    reported = result_of(tmp_path / "run")["metrics"]["rmse"]["value"]
    assert reported == pytest.approx(squared**0.5, rel=1e-5)
    assert last["rmse"] == pytest.approx(squared**0.5, rel=1e-5)
    assert last["loss"] == pytest.approx(squared / 10, rel=0.15)  # The weighted variance is 10.


@pytest.mark.slow
def test_a_model_fn_that_ignores_the_weights_is_refused(tmp_path):
    source = (ROOT / "examples/own_model.py").read_text().replace("weights * ", "")
    model = {"model_fn": "own.py:model_fn", "params": {"width": 8}}
    job = write_job(tmp_path, two_lines(100, 0), "y", data={"weight": "w"}, model=model)
    (tmp_path / "own.py").write_text(source)
    done = estrata("run", job, "--job-dir", tmp_path / "run", check=False)
    assert done.returncode and "does not train with it" in done.stderr


@pytest.mark.parametrize(
    ("value", "said"), [(np.nan, "missing"), (-1, "-1"), (np.inf, "inf|missing")]
)
def test_a_bad_weight_is_refused_with_its_line(tmp_path, value, said):
    rows = two_lines(50, 0)
    rows.loc[7, "w"] = value
    with pytest.raises(DataError, match=rf"line 9: the weight 'w' is ({said})\."):
        prepare(write_job(tmp_path, rows, "y", data={"weight": "w"}))


def test_weights_that_are_all_zero_are_refused(tmp_path):
    with pytest.raises(DataError, match="'w' is 0 in every training row"):
        prepare(write_job(tmp_path, two_lines(50, 0).assign(w=0), "y", data={"weight": "w"}))
