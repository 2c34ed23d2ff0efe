"""What a run says is wrong, which columns matter, and the weekly check of new rows."""

import shutil

import numpy as np
import pandas as pd
import pytest

from estrata.errors import JobError
from estrata.evaluation import importance
from estrata.evaluation.profile import EXPORTED
from estrata.lifecycle import curves
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from tests.support import estrata, export_of, result_of, trips, write_job
from trainer.data.manifest import Prepared
from trainer.prediction.drift_monitor import monitor_files
from trainer.prediction.predict import predict


@pytest.fixture(scope="module")
def hopeless(tmp_path_factory):
    """A rare class that nothing predicts, but for a column which is empty when it is needed."""
    folder, random = tmp_path_factory.mktemp("hopeless"), np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(3000, 2)), columns=["a", "b"])
    frame["<b>y"] = np.where(random.random(3000) < 0.06, "<i>gone", "stayed")
    frame["left_on"] = np.where(frame["<b>y"] == "<i>gone", "2024-03-01", None)
    frame["note"] = [f"note {i}" for i in range(3000)]
    settings = {"data": {"split": "random"}, "train": {"max_steps": 300}}
    job = write_job(folder, frame[:1500], "<b>y", frame[1500:].assign(left_on=None), **settings)
    return estrata("run", job, "--job-dir", folder / "run").stdout, folder / "run"


@pytest.mark.slow
def test_the_terminal_and_the_report_open_with_what_is_wrong(hopeless):
    shown, job_dir = hopeless
    found = {each["kind"]: each["message"] for each in result_of(job_dir)["findings"]}
    expected = {
        "no_better_than_baseline": "baseline",
        "leak": "'left_on' may give the label away: where it is filled",
        "miscalibrated": "are too low",
        "class_never_predicted": "'<i>gone'",
        "mostly_unseen": "'note' (100%)",
        "mostly_missing": "'left_on' (100%)",
        "drift": "'left_on'",
    }
    assert list(found) == list(expected)
    for kind, message in found.items():
        assert expected[kind] in message
        assert shown.index(message) < shown.index("accuracy")
    page = (job_dir / "report.html").read_text()
    assert page.index("never predicts &#39;&lt;i&gt;gone") < page.index('class="cards"')
    assert "<i>" not in page
    assert "<b>y" not in page


def test_a_sound_model_has_no_findings_and_a_validation_curve(finished):
    job_dir = finished("regression") / "run"
    result, found = result_of(job_dir), curves.read_curves(str(job_dir))
    assert result["findings"] == []
    kept = curves.kept_step(found, result["global_step"])
    assert found[curves.VALIDATION_LOSS][kept] == found[curves.KEPT_LOSS][result["global_step"]]
    assert found[curves.VALIDATION_LOSS][kept] < 0.1


@pytest.mark.slow
def test_the_curve_marks_earlier_weights_when_the_newest_have_overfitted(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 5)), columns=list("abcdy"))
    job = write_job(tmp_path, frame, "y", train={"max_steps": 2000}, model={"weight_decay": 0})
    estrata("run", job, "--job-dir", tmp_path / "run")
    found = curves.read_curves(str(tmp_path / "run"))
    kept, losses = curves.kept_step(found, 2000), found[curves.VALIDATION_LOSS]
    assert kept == min(losses, key=losses.get) < 2000
    assert result_of(tmp_path / "run")["findings"][0]["kind"] == "no_better_than_baseline"


def test_importance_agrees_with_shuffling_a_file_by_hand(finished, tmp_path):
    folder = finished("regression")
    rows = pd.read_csv(folder / "eval.csv", dtype={"id": str})

    def rmse(frame):
        frame.to_csv(tmp_path / "rows.csv", index=False)
        predict(str(folder / "run"), [str(tmp_path / "rows.csv")], str(tmp_path / "out.csv"), {})
        return np.sqrt(((pd.read_csv(tmp_path / "out.csv").iloc[:, -1] - rows["fare"]) ** 2).mean())

    found, plain = result_of(folder / "run")["importance"]["columns"], rmse(rows)
    assert next(iter(found)) == "distance (km)"
    for name in "distance (km)", "shared":
        rise = rmse(rows.assign(**{name: rows[name].sample(frac=1, random_state=0).values})) - plain
        assert 0 < found[name]["low"] < rise < found[name]["high"] < 2 * rise


def test_of_many_columns_the_likeliest_are_shuffled_alone_and_the_rest_together(
    finished, monkeypatch
):
    job_dir = finished("regression") / "run"
    prepared, model = Prepared(str(job_dir)), SavedModelPredictor(str(export_of(job_dir)))
    manifest, sample = prepared.require_manifest(), prepared.read_sample()
    monkeypatch.setattr(importance, "_SHORT_LIST_ABOVE", 3)
    monkeypatch.setattr(importance, "_SHORT_LIST_SIZE", 1)
    outcomes = manifest.table.eval_task.outcomes(sample, model(sample))
    found = importance.permutation_importance(
        model, manifest.eval_config(), sample, outcomes, manifest.table.features, 60_000
    )
    assert list(found["columns"]) == ["distance (km)"]
    assert (found["rest"]["columns"], found["rest"]["low"] > 0) == (3, True)


@pytest.fixture
def next_week(tmp_path):
    frame = trips(2000, seed=7).drop(columns="fare")
    frame.to_csv(tmp_path / "same.csv", index=False)
    frame["distance (km)"] *= 1000
    frame["shared"] = frame["shared"].map({True: False, False: True})
    frame.loc[:799, "zone/área"] = "harbour"
    frame.to_parquet(tmp_path / "changed.parquet")
    return tmp_path


def test_predict_warns_of_values_that_training_did_not_cover(finished, next_week):
    job_dir, warnings = str(finished("regression") / "run"), []
    predict(job_dir, [str(next_week / "same.csv")], str(next_week / "a.csv"), {}, warnings.append)
    assert warnings == []
    changed = [str(next_week / "changed.parquet")]
    predict(job_dir, changed, str(next_week / "b.csv"), {}, warnings.append)
    assert warnings == [
        "Warning: 'distance (km)' is out of range in 98% of rows, against 0% in training.",
        "Warning: 'zone/área' is unseen in 40% of rows, against 0% in training.",
    ]


@pytest.mark.slow
def test_drift_tells_a_scheduled_job_by_its_exit_code(finished, next_week):
    export = export_of(finished("regression") / "run")
    assert "No drift in 4 columns" in estrata("drift", export, next_week / "same.csv").stdout
    changed = next_week / "changed.parquet"
    done = estrata("drift", export, changed, "--ignore", "zone/área", check=False)
    assert done.returncode == 3
    assert "Drift in 2 of 3 columns" in done.stdout
    assert "'shared' is distributed differently" in done.stdout


def test_an_export_without_a_profile_predicts_and_says_why_it_cannot_show_drift(
    finished, next_week
):
    export = shutil.copytree(export_of(finished("regression") / "run"), next_week / "export")
    (export / EXPORTED).unlink()
    data = [str(next_week / "changed.parquet")]
    assert predict(str(export), data, str(next_week / "out.csv"), {}, pytest.fail) == 2000
    with pytest.raises(JobError, match="holds no profile of its training rows"):
        monitor_files(str(export), data, {})
