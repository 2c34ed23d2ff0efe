"""A run's final figures from every evaluation row, and the sample that is drawn from a part."""

import dataclasses
import json
import shutil
import sqlite3

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from estrata.data.arrow_files import read_parquet, write_parquet
from estrata.data.reserved import STRATUM, WEIGHT
from estrata.errors import EstrataError
from estrata.evaluation.task import Outcomes
from estrata.prediction.saved_model import read_record
from estrata.sampling import loss_strata
from estrata.sampling.loss_strata import LEFT_OUT
from tests import draws
from tests.support import (
    estrata,
    eval_rows,
    export_of,
    prepare,
    result_of,
    snapshot,
    trips,
    write_job,
)
from tests.trainer.evaluation.test_evaluate import sample_of, values
from trainer.data.manifest import Prepared
from trainer.job import validate
from trainer.model.final_figures import FinalPass, needs_pass
from trainer.runs.finished import FinishedRun

slow = pytest.mark.slow

# It fails where `flag` is 1, which says nothing of the label, so no pilot finds those rows hard.
MODEL = """
import tensorflow as tf

def model_fn(features, labels, mode, params, config):
    slope = tf.compat.v1.get_variable("slope", initializer=0.0)
    guess = params["label_mean"][0] + slope * features["x"]
    if mode == "infer":
        wrong = tf.where(features["flag"] > 5, 55.0, 0.0)
        return tf.estimator.EstimatorSpec(mode, {"prediction": guess + wrong})
    loss = tf.reduce_mean((guess - labels) ** 2)
    step = tf.compat.v1.train.get_global_step()
    train_op = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
"""


# The evaluator scores for longer than the chief waits for a stuck role, and is then killed.
FAILING_EVALUATOR = """
import os, pathlib, signal, time
import estrata
from trainer.model.final_figures import FinalPass

def run(self, export_dir, on_progress, stock=FinalPass.run):
    role, notes = str(estrata.current_role()), pathlib.Path(os.environ["NOTES"])
    published = list(pathlib.Path(self.job_dir).glob("export/final/*"))
    with notes.open("a") as file:
        print(role, len(published), file=file)
    if role == "evaluator" and notes.read_text().count(role) == 1:
        for _ in range(int(os.environ["ESTRATA_WAIT_SECS"]) + 2):  # Slow, but not stuck.
            on_progress()
            time.sleep(1)
        with notes.open("a") as file:
            print("stopped", file=file)
        {failure}
    return stock(self, export_dir, on_progress=on_progress)

FinalPass.run = run
"""


def line(rows, seed, flagged=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": random.normal(size=rows), "flag": random.random(rows) / 100})
    frame["y"] = frame["x"] + random.normal(0, 0.3, rows)
    easy = np.flatnonzero((frame["y"] - frame["x"]).abs() < 0.03)
    frame.loc[random.choice(easy, flagged, replace=False), "flag"] = 1.0
    return frame.round(5)


def true_rmse(job_dir):
    _, _, outcomes = draws.population(job_dir)
    return np.sqrt(np.mean((outcomes.truth - outcomes.predicted) ** 2))


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flawed")
    (folder / "model.py").write_text(MODEL)
    rows = line(300_000, 1, flagged=30)
    for index in range(4):  # With so many digits, no two files fit in one part.
        rows[index::4].to_csv(folder / f"eval-{index}.csv", index=False, float_format="%.17f")
    job = write_job(
        folder,
        line(5000, 0),
        "y",
        data={"eval": "eval-*.csv"},
        model={"model_fn": "model.py:model_fn"},
        train={"max_steps": 100},
    )
    tracking = f"tracking.mlflow=sqlite:///{folder}/mlflow.db"
    estrata("run", job, "--job-dir", folder / "run", "--set", tracking, cwd=folder)
    return folder


@slow
def test_a_model_that_fails_on_thirty_easy_rows_is_found_out(flawed):
    result, record = result_of(flawed / "run"), read_record(str(export_of(flawed / "run")))
    rmse = result["metrics"]["rmse"]
    assert rmse["value"] == rmse["low"] == pytest.approx(true_rmse(flawed / "run"), rel=1e-6)
    assert rmse["value"] == pytest.approx(np.sqrt(0.3**2 + 30 * 55**2 / 300_000), rel=0.02)
    assert result["rows"]["final"] == record["rows"]["final"] == 300_000
    assert record["metrics"] == values(result["metrics"])
    with sqlite3.connect(flawed / "mlflow.db") as logged:
        found = logged.execute("select value from metrics where key = 'rmse'").fetchall()
    assert found == [(rmse["value"],)]
    again = FinishedRun(str(flawed / "run")).evaluate()
    assert values(again["metrics"]) == pytest.approx(values(result["metrics"]), rel=1e-6)


@slow
def test_cached_figures_are_used_only_for_the_export_that_gave_them(flawed, tmp_path):
    job_dir = shutil.copytree(flawed / "run", tmp_path / "run")
    run, cache = FinishedRun(str(job_dir)), job_dir / ".estrata/final.json"
    final_pass = FinalPass(run.path, run.manifest, ())
    exact = pytest.approx(values(run.result["metrics"]), rel=1e-6)
    cached = json.loads(cache.read_text())
    cached["figures"]["metrics"]["rmse"]["value"] = 0.1
    cache.write_text(json.dumps(cached))
    assert values(final_pass.figures(run.export_dir)["metrics"])["rmse"] == 0.1
    record = export_of(job_dir) / "assets.extra/estrata.json"
    record.write_text(json.dumps(read_record(run.export_dir) | {"global_step": 7}))
    assert values(final_pass.figures(run.export_dir)["metrics"]) == exact
    cache.unlink()  # As for an export that was made under `final: sample`.
    assert values(final_pass.figures(run.export_dir)["metrics"]) == exact


@slow
def test_missing_evaluation_rows_are_an_error(flawed, tmp_path):
    run = FinishedRun(str(shutil.copytree(flawed / "run", tmp_path / "run")))
    path = Prepared(run.path).eval_file(1)
    write_parquet(path, read_parquet(path)[10:])
    with pytest.raises(EstrataError, match=r"counted 299,990 of 300,000 rows.*--restart"):
        run.evaluate()


@slow
def test_changing_the_choice_keeps_the_model(flawed, tmp_path):
    job_dir = shutil.copytree(flawed / "run", tmp_path / "run")
    before = snapshot(job_dir / "export")
    estrata("run", flawed / "job.yaml", "--job-dir", job_dir, "--set", "eval.final=sample")
    assert result_of(job_dir)["rows"]["final"] == 10_000
    assert LEFT_OUT not in set(eval_rows(job_dir)[STRATUM])
    assert snapshot(job_dir / "export") == before


@slow
@pytest.mark.parametrize("failure", ["os.kill(os.getpid(), signal.SIGKILL)", "time.sleep(600)"])
def test_a_role_that_dies_or_hangs_in_the_final_pass_leaves_no_export_and_is_replaced(
    flawed, tmp_path, monkeypatch, failure
):
    job_dir = shutil.copytree(flawed / "run", tmp_path / "run")
    (tmp_path / "model.py").write_text(MODEL + FAILING_EVALUATOR.format(failure=failure))
    monkeypatch.setenv("NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("ESTRATA_WAIT_SECS", "10")
    # Enough steps for the evaluator to have started.
    settings = ["train.max_steps=500", f"model.model_fn={tmp_path}/model.py:model_fn"]
    again = ["--restart", *(f"--set={setting}" for setting in settings)]
    estrata("run", flawed / "job.yaml", "--job-dir", job_dir, *again)
    first, second, third, *_ = (tmp_path / "notes").read_text().splitlines()
    assert (first, second) == ("evaluator 0", "stopped")
    assert third in ("chief 0", "evaluator 0")
    (export,) = (job_dir / "export/final").iterdir()
    metrics = values(result_of(job_dir)["metrics"])
    assert metrics["rmse"] == pytest.approx(true_rmse(job_dir), rel=1e-6)
    assert read_record(str(export))["metrics"] == metrics


@pytest.mark.parametrize(
    ("final", "train", "evaluation", "trained", "expected"),
    [
        ("auto", 76_800_000, 19_200_000, 76_800_000, True),
        ("auto", 1000, 300_000, 80_000, True),
        ("auto", 1000, 50_000_000, 80_000, False),
        ("full", 1000, 50_000_000, 80_000, True),
        ("sample", 76_800_000, 19_200_000, 76_800_000, False),
        ("full", 1000, 10_000, 80_000, False),  # The sample is every row already.
    ],
)
def test_the_choice_follows_sizes_and_settings(parted, final, train, evaluation, trained, expected):
    manifest = Prepared(str(parted)).require_manifest()
    rows = manifest.rows.model_copy(update={"train": train, "eval": evaluation, "sample": 10_000})
    job = validate({"data": {"train": "-", "label": "y"}, "eval": {"final": final}})
    assert needs_pass(job, manifest.model_copy(update={"rows": rows}), trained) == expected


@pytest.fixture(scope="module")
def parted(tmp_path_factory):
    """60,000 weighted evaluation rows, of which the pilot may score about 8,000."""
    folder = tmp_path_factory.mktemp("parted")
    frames = line(3000, 0), line(60_000, 1)
    for seed, frame in enumerate(frames):
        frame["w"] = np.random.default_rng(seed + 5).lognormal(0, 1.5, len(frame)).round(4)
        frame["zone"] = np.where(frame.index % 200, "common", "rare")
    settings = {"sample_size": 400, "slices": ["zone"]}
    job = write_job(folder, frames[0], "y", frames[1], {"weight": "w"}, eval=settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_strata, "_MIN_IN_PART", 0)
        prepare(job)
    return folder / "run"


def test_the_pilot_scores_a_bounded_part_and_all_of_a_rare_group(parted):
    rows, sample = eval_rows(parted), sample_of(parted)
    scored = rows[rows[STRATUM] != LEFT_OUT]
    assert (scored["zone"] == "common").sum() == pytest.approx(8000, rel=0.05)
    assert (scored["zone"] == "rare").sum() == 300
    assert len(sample) == 400
    stands_for = sample.groupby("zone")[WEIGHT].sum()
    assert dict(stands_for) == pytest.approx({"common": 59_700, "rare": 300})


def estimates_of(design, rows, outcomes, manifest, seeds):
    """The RMSE from each seed's part, and a sample of that."""
    found = []
    for seed in seeds:
        given = design.assign(rows, manifest.statistics, None, seed)
        part = np.flatnonzero(given != LEFT_OUT)
        chosen, weights = draws.draw(part, given[part], design, seed + 1000)
        sample = rows.take(part[chosen]).append_column(WEIGHT, pa.array(weights))
        sample = sample.drop_columns([STRATUM]).append_column(
            STRATUM, pa.array(given[part[chosen]])
        )
        sample = manifest.eval_config().design(design.reweight(sample, rows.num_rows))
        found.append(sample.estimate_all(outcomes.take(part[chosen]))["rmse"])
    return pd.DataFrame(found)


@slow
def test_a_sample_of_a_part_covers_the_truth_and_gains_from_the_weights(parted):
    manifest = Prepared(str(parted)).require_manifest()
    rows = read_parquet(Prepared(str(parted)).eval_file(0)).combine_chunks().to_batches()[0]
    truth = manifest.table.eval_task.truth(rows)
    # Errors that follow the label, which sets the strata, so that their sizes matter.
    outcomes = Outcomes(truth, 0.5 * truth, manifest.table.eval_task)
    true = np.sqrt(np.average((0.5 * truth[:, 0]) ** 2, weights=rows["w"].to_numpy()))
    design = dataclasses.replace(draws.stored_design(manifest), groups=(), by_loss=False)
    found, plain = (
        estimates_of(each, rows, outcomes, manifest, range(200))
        for each in (design, dataclasses.replace(design, bands=1))
    )
    assert ((found["low"] <= true) & (true <= found["high"])).mean() >= 0.92
    assert abs(found["value"].mean() - true) < 0.25 * found["value"].std()
    assert found["value"].var() < plain["value"].var() / 2


@slow
def test_the_pass_decides_by_the_threshold_of_the_export(tmp_path):
    job = write_job(
        tmp_path,
        trips(3000),
        "tipped",
        trips(3000, seed=1),
        train={"epochs": 2},
        eval={"sample_size": 200, "threshold": {"recall": 0.97}, "slices": ["zone/área"]},
    )
    estrata("run", job, "--job-dir", tmp_path / "run")
    result = result_of(tmp_path / "run")
    served = FinishedRun(str(tmp_path / "run")).evaluate_files([f"{tmp_path}/eval.csv"])
    assert result["threshold"] < 0.45
    assert values(result["metrics"]) == pytest.approx(values(served["metrics"]), abs=1e-4)
    for zone, found in served["slices"]["zone/área"].items():
        own = result["slices"]["zone/área"][zone]["metrics"]
        assert values(own) == pytest.approx(values(found["metrics"]), abs=1e-4)
