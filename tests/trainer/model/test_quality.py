"""Default settings on public data, but for one network on the taxis."""

import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_absolute_error

from estrata.data.reserved import ROW_ID
from tests.support import eval_rows, result_of
from trainer.job import load_job

pytestmark = pytest.mark.slow


def metric(folder, name):
    return result_of(folder / "run")["metrics"][name]["value"]


def test_flights(finished):
    assert metric(finished("flights"), "rmse") <= 13.7
    rows = result_of(finished("flights") / "run")["rows"]
    assert rows["eval"] == pytest.approx(0.2 * 327_346, rel=0.01)
    assert (rows["train"] + rows["eval"], rows["sample"], rows["unlabelled"]) == (
        327_346,
        10_000,
        9_430,
    )


def test_adult(finished):
    assert metric(finished("adult"), "auc") >= 0.924
    # A quarter of the rows is not rare, so this is the accuracy of the likelier class.
    assert result_of(finished("adult") / "run")["threshold"] == 0.5
    assert metric(finished("adult"), "accuracy") >= 0.865


def test_penguins(finished):
    assert metric(finished("penguins"), "accuracy") >= 0.95


@pytest.mark.parametrize("name", ["taxis", "chicago"])
def test_taxi_fares_beat_a_linear_model(finished, name):
    data = load_job(str(finished(name) / "job.yaml")).data
    frame = pd.read_csv(data.train[0]).dropna(subset="fare").reset_index(drop=True)
    label = frame.pop("fare")
    frame = frame.drop(columns=list(data.ignore))
    if name == "taxis":
        frame["seconds"] = (
            pd.to_datetime(frame.pop("dropoff")) - pd.to_datetime(frame.pop("pickup"))
        ).dt.total_seconds()
    features = pd.get_dummies(frame, dtype=float)
    features = ((features - features.mean()) / features.std()).fillna(0)
    held_out = frame.index.isin(eval_rows(finished(name) / "run")[ROW_ID])
    linear = Ridge().fit(features[~held_out], label[~held_out])
    linear_mae = mean_absolute_error(label[held_out], linear.predict(features[held_out]))
    print(f"{name}: MAE {metric(finished(name), 'mae'):.3f}, linear {linear_mae:.3f}")
    assert metric(finished(name), "mae") < linear_mae
