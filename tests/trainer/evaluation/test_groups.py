"""`eval.group` in a job file."""

import numpy as np
import pandas as pd
import pytest

from estrata.errors import JobError
from estrata.prediction.saved_model import read_record
from tests.estrata.evaluation.test_ranking import expected, values
from tests.support import estrata, eval_rows, export_of, prepare, result_of, write_job
from tests.trainer.evaluation.test_new_data import predictions
from trainer.runs.finished import FinishedRun


def clicks(rows, seed=0):
    """The users' ids are too long for a float to tell apart."""
    random = np.random.default_rng(seed)
    x, user = random.normal(size=rows), 10**18 + random.integers(0, rows // 12, rows)
    return pd.DataFrame({"user": user, "x": x, "y": (x + random.logistic(size=rows) > 1) * 1})


def job_file(folder, frame, **data):
    settings = {"eval": {"group": "user", "sample_size": 100}, "train": {"max_steps": 40}}
    data = {"features": ["x"], **data}
    return write_job(folder, frame, "y", data=data, model={"members": 1}, **settings)


def test_whole_groups_are_held_out_unless_the_job_says_otherwise(tmp_path):
    frame = clicks(1200)
    assert prepare(job_file(tmp_path, frame)).split.setting == {"group": "user"}
    held_out = eval_rows(tmp_path / "run").user.astype(int).value_counts()
    assert (held_out == frame.user.value_counts()[held_out.index]).all()
    split = prepare(job_file(tmp_path, frame, split="random")).split
    assert "only the held-out rows of each 'user'" in split.description


@pytest.mark.parametrize(
    ("setting", "message"),
    [("eval.final=sample", "final cannot be sample"), ("eval.group=y", "'y' is the label")],
)
def test_settings_that_give_no_groups_are_refused(tmp_path, setting, message):
    with pytest.raises(JobError, match=message):
        prepare(job_file(tmp_path, clicks(120)), overrides=[setting])


@pytest.mark.slow
def test_a_job_ranks_its_own_rows_and_new_ones_and_keeps_its_model(tmp_path):
    job, job_dir = job_file(tmp_path, clicks(3000)), tmp_path / "run"
    assert "ndcg@10" in estrata("run", job, "--job-dir", job_dir).stdout

    def independent(frame):
        scores = predictions(job_dir, frame[["x"]], tmp_path)["probability_1"]
        return pytest.approx(expected(frame.assign(p=scores, y=frame.y.astype(int), w=1.0)))

    run, export, own = (
        FinishedRun(str(job_dir)),
        export_of(job_dir),
        independent(eval_rows(job_dir)),
    )
    assert values(run.result) == own and values(run.evaluate()) == own
    assert read_record(str(export))["metrics"]["mrr"] == run.result["metrics"]["mrr"]["value"]
    assert "group_auc" in (job_dir / "report.html").read_text()

    new = clicks(600, seed=1)
    new[:300].to_csv(tmp_path / "a.csv", index=False)
    new[300:].to_parquet(tmp_path / "b.parquet")
    found = run.evaluate_files([f"{tmp_path}/a.csv", f"{tmp_path}/b.parquet"], str(export))
    assert values(found) == independent(new)
    assert found["changes"]["group_auc"]["value"] == 0

    estrata("run", job, "--job-dir", job_dir, "--set", "eval.group=")
    assert export_of(job_dir) == export and not values(result_of(job_dir))
    estrata("run", job, "--job-dir", job_dir)
    assert export_of(job_dir) == export and values(result_of(job_dir)) == own
