"""`model.loss`, `model.quantiles`, and the floor under a label that is never negative."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn import metrics as sk

from estrata.columns.kinds import Number
from estrata.errors import DataError, JobError, ServingError
from estrata.evaluation.metrics import linearise_all
from estrata.prediction.saved_model import SavedModel
from serving.client import Client
from tests.servers import Server
from tests.support import prepare, write_job
from tests.trainer.model.test_model import train
from trainer.data import stored
from trainer.data.schema import Schema
from trainer.job import load_job, validate
from trainer.prediction.predict import predict
from trainer.runs import push
from trainer.runs.finished import FinishedRun
from trainer.runs.reporting import result_and_report
from trainer.runs.run import write_result
from trainer.search.trials import Trial

LEVELS = (0.05, 0.5, 0.95)
NAMES = ["quantile_0.05", "quantile_0.5", "quantile_0.95"]


def schema_of(labels="y", **settings):
    labels = tuple(Number(name=name) for name in labels)
    return Schema(task="regression", features=(Number(name="x"),), labels=labels, **settings)


def claims(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, rows).round(3)
    return pd.DataFrame({"x": x, "y": random.poisson(3 * np.exp(x))})


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.5), ("tweedie", 1.9)])
def test_the_metrics_equal_scikit_learns(loss, power, is_weighted):
    random = np.random.default_rng(0)
    y, mean = random.poisson(1, 200) * 1.5, random.gamma(2, 1, 200)
    levels = np.sort(random.gamma(1, 2, (200, 3)), 1)
    weights = random.exponential(size=200) if is_weighted else np.ones(200)
    head = schema_of(loss=loss, tweedie_power=power, quantiles=LEVELS).head
    found = linearise_all(head.task.scored(y[:, None], np.column_stack([mean, levels])), weights)
    pinballs = [
        sk.mean_pinball_loss(y, own, alpha=level, sample_weight=weights)
        for level, own in zip(LEVELS, levels.T, strict=True)
    ]
    expected = {
        f"{loss}_deviance": sk.mean_tweedie_deviance(y, mean, power=power, sample_weight=weights),
        "pinball_loss": np.mean(pinballs),
        "coverage": np.average((levels[:, 0] <= y) & (y <= levels[:, 2]), weights=weights),
        "band_width": np.average(levels[:, 2] - levels[:, 0], weights=weights),
    }
    assert next(iter(found)) == head.task.loss_metric
    assert set(found) == {"rmse", "mae", "r2", "calibration", *expected}
    assert {name: found[name].value for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("loss", ["squared", "poisson", "tweedie"])
def test_training_lowers_the_loss_that_is_measured_and_quantiles_never_cross(loss):
    random = np.random.default_rng(0)
    truth = random.poisson(0.7, (50, 2)) * [1.0, 1e6]
    head = schema_of("yz", loss=loss, quantiles=LEVELS).head
    statistics = head.fit(truth, np.ones(50))
    outputs = random.normal(size=(50, head.outputs)).astype("f4")
    scores = head.scores(outputs, statistics)
    shifted = head.shifted(scores, random.normal(size=(2, 3)), statistics)
    for each in (scores, shifted):
        assert (np.diff(head.task.scored(truth, each.numpy()).quantiles) >= 0).all()
    outputs[:, 2:] = np.sort(outputs[:, 2:].reshape(50, 2, 3)).reshape(50, 6)
    trained = head.losses(outputs, head.targets(truth, statistics), statistics)
    measured = head.score_losses(head.task.scored(truth, scores.numpy()), statistics)
    np.testing.assert_allclose(trained[:, 0], measured, rtol=1e-4)
    baseline = head.scores(tf.zeros([1, head.outputs]), statistics)
    np.testing.assert_allclose(baseline[0, :2], truth.mean(0))


def test_calibration_gives_each_quantile_its_share_of_the_weight():
    random = np.random.default_rng(0)
    truth = random.normal(size=(4000, 1))
    weights = np.where(truth[:, 0] > 0, 3.0, 1.0) * (np.arange(4000) % 10 > 0)
    head = schema_of(quantiles=LEVELS).head
    statistics = head.fit(truth, weights)
    scores = np.add([0, -0.3, 0.1, 0.4], random.normal(0, 0.05, (4000, 1)))
    shifts = head.quantile_shifts(scores, truth, weights, statistics)
    below = truth <= head.shifted(scores, shifts, statistics).numpy()[:, 1:]
    np.testing.assert_allclose(np.average(below, 0, weights), LEVELS, atol=1e-3)
    assert not head.quantile_shifts(scores, truth, 0 * weights, statistics).numpy().any()


def test_only_a_label_with_no_negative_row_at_all_is_floored(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.data.preparation.fitting._FIT_ROWS", 20)
    frame = claims(300).assign(z=np.arange(300) - 1)
    manifest = prepare(write_job(tmp_path, frame, ["y", "z"], claims(20).assign(y=-1, z=1)))
    floored, free = manifest.table.head.scores(tf.fill([1, 2], -9.0), manifest.statistics)[0]
    assert (floored, free < 0) == (0, True)


def test_a_loss_makes_small_counts_a_quantity_and_refuses_negative_ones(tmp_path):
    frame = pd.DataFrame({"x": np.arange(60), "y": np.arange(60) % 3})
    job = write_job(tmp_path, frame, "y", model={"loss": "poisson"})
    assert prepare(job).table.eval_task.loss_metric == "poisson_deviance"
    assert prepare(job, overrides=["model.loss=tweedie"]).table.head.loss == "tweedie"
    for setting, message in {
        "task=classification": "model.loss is for regression",
        "model.tweedie_power=1.2": "does nothing without model.loss: tweedie",
        "model.loss=gamma": "one of squared, poisson, tweedie",
        "model.quantiles=[5, 95]": "less than 1",
    }.items():
        with pytest.raises(JobError, match=message):
            prepare(job, overrides=[setting])
    frame.loc[7, "y"] = -2
    with pytest.raises(DataError, match=r"line 9: the label 'y' is -2.*non-negative"):
        prepare(write_job(tmp_path, frame, "y", model={"loss": "poisson"}))


@pytest.mark.slow
def test_bands_are_calibrated_as_a_forecast_only_for_later_rows(tmp_path):
    rows = claims(400).assign(day=pd.date_range("2024-01-01", periods=400))
    parts = {"time": (rows[:300], rows[300:]), "random": (rows[::2], rows[1::2])}
    for rule, (training, given) in parts.items():
        job = write_job(tmp_path / rule, training, "y", given, model={"quantiles": [0.1, 0.9]})
        assert prepare(job).split.rule == rule


def finished(job, job_dir, *overrides):
    metrics, (export,) = train(job, job_dir, *overrides)
    settings, step = load_job(str(job), overrides), int(metrics["global_step"])
    write_result(str(job_dir), *result_and_report(settings, str(job_dir), export.decode(), step))
    return FinishedRun(str(job_dir)), metrics


@pytest.mark.slow
def test_a_poisson_job_with_quantiles_from_training_to_the_client(tmp_path):
    rows, model = claims(3000, 1), {"loss": "poisson", "quantiles": [0.95, 0.05, 0.5]}
    job = write_job(tmp_path, claims(4000), "y", rows, model=model, train={"max_steps": 300})
    run, during = finished(job, tmp_path / "run")
    predict(run.export_dir, [str(tmp_path / "eval.csv")], str(tmp_path / "out.csv"), {}, print)
    found = pd.read_csv(tmp_path / "out.csv")
    assert list(found) == ["prediction", *NAMES]
    assert (np.diff(found[NAMES]) >= 0).all() and (found >= 0).all(axis=None)
    low, high = found[NAMES[0]], found[NAMES[2]]
    expected = {
        "poisson_deviance": sk.mean_poisson_deviance(rows.y, found.prediction),
        "coverage": rows.y.between(low, high).mean(),
    }
    for name, value in expected.items():
        assert [run.result["metrics"][name]["value"], during[name]] == pytest.approx([value] * 2)
    assert expected["poisson_deviance"] < 1.05 * sk.mean_poisson_deviance(
        rows.y, 3 * np.exp(rows.x)
    )
    assert 0.86 < expected["coverage"] < 0.96
    assert (high - low)[rows.x > 1].mean() > 2 * (high - low)[rows.x < -1].mean()
    below = run.result["quantiles"]["0.95"]["share_below"]["value"]
    assert below == pytest.approx((rows.y <= high).mean())
    assert run.result["importance"]["metric"] == "poisson_deviance"
    assert "<h2>Quantiles</h2>" in (tmp_path / "run/report.html").read_text()

    with Server("--model_base_path", tmp_path / "run/export/final") as server:
        served = Client(server.rest).predict(rows[:50])
    pd.testing.assert_frame_equal(served, found[:50], rtol=1e-5)

    # The other way round, the live model has quantiles that the new one lacks.
    plain = ["model.loss=tweedie", "model.quantiles=", "train.max_steps=2"]
    brief, _ = finished(job, tmp_path / "brief", *plain)
    changes = run.compare(brief.export_dir)["changes"]
    assert set(changes) == {"poisson_deviance", "rmse", "mae", "r2", "calibration"}
    with pytest.raises(ServingError, match=r"measurably worse(.|\n)*tweedie_deviance is"):
        push.Gate([], print, print).judge_job(brief, run.export_dir)


@pytest.mark.slow
def test_a_trial_calibrates_on_its_folds_and_exports_that(tmp_path):
    frame = claims(900).assign(y=lambda f: f.y + np.arange(900) / 900, z=lambda f: f.x - f.y)
    rows = pa.Table.from_pandas(frame)
    schema = schema_of("yz", quantiles=(0.1, 0.9), never_negative=("y",))
    statistics = stored.fit_statistics(schema, rows)
    job = validate({"data": {"train": "-", "label": "y"}, "train": {"max_steps": 20}})
    held_out = np.arange(900)[None] < 300
    trial = Trial(job, schema, statistics, stored.encode(schema, statistics, rows), held_out)
    assert linearise_all(trial.outcomes, np.ones(300))["coverage"].value == pytest.approx(
        0.8, abs=0.02
    )
    trial.export({}, str(tmp_path / "model"))
    columns = schema.output_spec.columns(SavedModel(str(tmp_path / "model")).run_rows(rows[:300]))
    np.testing.assert_allclose(
        columns["quantile_0.9_z"], trial.outcomes.quantiles[:, 1, 1], 0, 1e-3
    )
