"""`estrata evaluate --data`: an export on labelled files that its job has not seen."""

import json

import pandas as pd
import pytest

from estrata.errors import DataError
from tests.support import estrata, export_of, snapshot, trips
from tests.trainer.evaluation.test_evaluate import values
from tests.trainer.runs.test_run import scikit_learn_metrics
from trainer.prediction.predict import predict
from trainer.runs.finished import FinishedRun


def predictions(job_dir, frame, folder):
    frame.to_csv(folder / "in.csv", index=False)
    predict(str(job_dir), [str(folder / "in.csv")], str(folder / "out.csv"), {})
    return pd.read_csv(folder / "out.csv")


def test_files_of_two_formats_give_scikit_learns_figures_and_change_nothing(finished, tmp_path):
    job_dir, frame = finished("regression") / "run", trips(900, seed=7)
    frame.loc[:9, "fare"] = None
    frame[:400].drop(columns="id").to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame[400:].to_parquet(tmp_path / "b.parquet")
    before = snapshot(job_dir)
    found = FinishedRun(str(job_dir)).evaluate_files([f"{tmp_path}/a.tsv", f"{tmp_path}/b.*"])
    assert snapshot(job_dir) == before
    assert found["rows"] == {"eval": 890, "final": 890, "unlabelled": 10}
    truth = frame[10:].reset_index()
    predicted, south = predictions(job_dir, truth, tmp_path), truth["zone/área"] == "south"
    expected = scikit_learn_metrics("regression", truth, predicted)
    assert values(found["metrics"]) == pytest.approx(expected, abs=1e-5)
    expected = scikit_learn_metrics("regression", truth[south], predicted[south])
    in_south = found["slices"]["zone/área"]["south"]["metrics"]
    assert values(in_south) == pytest.approx(expected, abs=1e-5)


def test_a_label_that_training_never_saw_is_refused_until_it_is_mapped(finished, tmp_path):
    run, frame = FinishedRun(str(finished("classes") / "run")), trips(50, seed=7)
    frame.loc[20, "size"] = "XL"
    frame.to_csv(tmp_path / "new.csv", index=False)
    with pytest.raises(DataError, match=r"new.csv, line 22: the label 'XL' never occurs"):
        run.evaluate_files([f"{tmp_path}/new.csv"])
    assert run.evaluate_files([f"{tmp_path}/new.csv"], label_map={"XL": "L"})["rows"]["eval"] == 50


def test_copies_of_new_rows_do_not_narrow_the_interval(finished, tmp_path):
    run, frame, widths = FinishedRun(str(finished("regression") / "run")), trips(300, seed=7), []
    for copies in (1, 9):
        pd.concat([frame] * copies).to_csv(tmp_path / "new.csv", index=False)
        found = run.evaluate_files([f"{tmp_path}/new.csv"])["metrics"]["mae"]
        widths.append(found["new_data_high"] - found["new_data_low"])
    assert widths[1] == pytest.approx(widths[0], rel=0.1)


@pytest.mark.slow
def test_the_command_compares_on_several_files_and_overwrites_nothing(finished, tmp_path):
    folder, files = finished("regression"), [tmp_path / "a.csv", tmp_path / "b.csv"]
    for seed, path in enumerate(files, 7):
        trips(300, seed).to_csv(path, index=False)
    brief = tmp_path / "brief"
    estrata("run", folder / "job.yaml", "--job-dir", brief, "--set", "train.max_steps=5")
    command = ["evaluate", "--job-dir", folder / "run", "--data", *files, "-o", tmp_path / "r.json"]
    shown = estrata(*command, "--against", export_of(brief)).stdout
    assert "Evaluated all 600 labelled rows" in shown
    overall, by_slice = shown.split("Slices that clearly changed")
    assert (overall.count("better"), by_slice.count("better")) == (3, 3)
    ours = json.loads((tmp_path / "r.json").read_text())
    theirs = FinishedRun(str(brief)).evaluate_files(list(map(str, files)))
    assert ours["changes"]["rmse"]["value"] == pytest.approx(
        ours["metrics"]["rmse"]["value"] - theirs["metrics"]["rmse"]["value"]
    )
    assert "exists already" in estrata(*command, check=False).stderr
