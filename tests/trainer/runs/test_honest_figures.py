"""Tables on which a plain random split flatters the model, trained for real."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, r2_score, root_mean_squared_error

from estrata.data.reserved import ROW_ID
from estrata.errors import ServingError
from tests.support import eval_rows, result_of, shared, write_job
from tests.trainer.data.test_split import small_categories
from trainer import task
from trainer.commands.push import push
from trainer.prediction.predict import predict

pytestmark = pytest.mark.slow


def trained(folder, frame, label="y", **data):
    settings = {"eval": {"sample_size": 1000, "final": "full"}, "model": {"members": 1}}
    job = write_job(folder, frame, label, data=data, **settings)
    assert task.main(["--job", str(job), "--job-dir", str(folder / "run")]) == 0
    return result_of(folder / "run")


def predictions(folder, frame):
    frame.to_csv(folder / "new.csv", index=False)
    predict(str(folder / "run"), [str(folder / "new.csv")], str(folder / "out.csv"), {})
    return pd.read_csv(folder / "out.csv")["prediction"]


def assert_holds(figure, truth):
    print(figure, truth)
    is_inside = figure["new_data_low"] <= truth <= figure["new_data_high"]
    assert is_inside or figure["value"] == pytest.approx(truth, rel=0.2)


def test_hotel_prices_are_judged_on_later_dates(tmp_path):
    files = [shared(f"data/suite/hotel_rates-{part}.parquet") for part in ("train", "eval")]
    frame, label = pd.concat(map(pd.read_parquet, files)), "avg_price_per_room"
    result = trained(tmp_path, frame, label)
    assert result["split"]["column"] == "arrival_date"
    later = frame[pd.to_datetime(frame["arrival_date"]) >= result["split"]["from"]]
    assert len(later) == result["rows"]["eval"] == pytest.approx(0.2 * len(frame), rel=0.02)
    found = root_mean_squared_error(later[label], predictions(tmp_path, later))
    assert result["metrics"]["rmse"]["value"] == pytest.approx(found, rel=1e-4)
    # What 0.1.0's model gave on later dates, while it reported 14.1.
    assert_holds(result["metrics"]["rmse"], 36.9)


def people(count, seed):
    """Their traits tell them apart, and say little of the label."""
    random = np.random.default_rng(seed)
    traits, own = random.normal(size=(count, 4)), random.normal(size=count)
    frame = pd.DataFrame(traits, columns=list("abcd")).assign(person=np.arange(count))
    frame = frame.assign(y=0.5 * traits[:, 0] + own).loc[np.repeat(np.arange(count), 8)]
    visit, noise = random.normal(size=(2, len(frame)))
    return frame.assign(visit=visit, y=frame["y"] + 0.5 * noise)


def test_a_panel_is_judged_on_new_people(tmp_path):
    result, others = trained(tmp_path, people(500, 0), key="person"), people(2000, 1)
    assert result["split"]["rule"] == "group"
    assert_holds(result["metrics"]["r2"], r2_score(others["y"], predictions(tmp_path, others)))


def test_copied_rows_do_not_make_noise_look_learnable(tmp_path):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(12_000, 6)), columns=list("abcdey"))
    result, others = trained(tmp_path, pd.concat([noise[:2000]] * 10)), noise[2000:]
    assert result["metrics"]["r2"]["value"] < 0.02
    assert_holds(result["metrics"]["r2"], r2_score(others["y"], predictions(tmp_path, others)))
    with pytest.raises(ServingError, match=r"than the baseline.*--force"):
        push(str(tmp_path / "models"), job_dir=str(tmp_path / "run"))


def test_natural_repeats_still_reach_the_best_possible_log_loss(tmp_path):
    frame, chance = small_categories(10_000)
    found = trained(tmp_path, frame)["metrics"]["log_loss"]["value"]
    held_out = eval_rows(tmp_path / "run")[ROW_ID]
    assert found == pytest.approx(log_loss(frame["y"][held_out], chance[held_out]), rel=0.03)
