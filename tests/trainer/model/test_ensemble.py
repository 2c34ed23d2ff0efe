"""The default model of a small table: a network and a forest for each fold."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, log_loss

from tests.draws import population
from tests.support import estrata, prepare, result_of, trips, write_job
from tests.trainer.model.test_model import logged, train, weights
from trainer.data import stored
from trainer.data.exports import outcomes_of
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.model.built_in import BuiltInModel
from trainer.model.encoding import Columns, as_arrays, as_tensors
from trainer.model.plan import make_plan

pytestmark = pytest.mark.slow
SERVED = ("served_weights", "blend", "forest/leaves", "forest/questions", "validation_outputs")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ensemble")
    job = write_job(
        folder,
        trips(800),
        "tipped",
        data={"split": "random"},
        train={"max_steps": 210, "checkpoint_steps": 100},
        model={"members": "folds", "activation": "tanh", "hidden_units": [16]},
        eval={"threshold": "f1"},
    )
    metrics, (export,) = train(job, folder / "run")
    return job, folder / "run", metrics, export.decode()


def test_the_export_is_what_was_evaluated_and_its_threshold_is_from_rows_left_out(whole):
    _, run, metrics, export = whole
    prepared = Prepared(str(run))
    manifest, rows = prepared.require_manifest(), prepared.read_sample()
    served = outcomes_of(export, manifest.table, rows)
    assert log_loss(served.truth, served.predicted) == pytest.approx(metrics["log_loss"], rel=1e-4)
    assert metrics["auc"] > 0.9
    assert weights(run, "forest/questions").shape[1] >= 25

    positive = manifest.table.classes.index(manifest.table.positive)
    truth = stored.training_rows(prepared, manifest, 0).records["labels"][:, 0] == positive
    scores = manifest.table.head.scores(weights(run, "validation_outputs"), manifest.statistics)
    chances = scores.numpy()[:, positive]
    best = max(f1_score(truth, chances >= threshold) for threshold in chances)
    assert f1_score(truth, chances >= metrics["threshold"]) == pytest.approx(best)


def test_a_resumed_run_and_an_all_reduce_run_equal_an_unbroken_one(whole, tmp_path):
    job, run, _, _ = whole
    prepare(job, tmp_path / "resumed")
    for file in run.glob("model.ckpt-100.*"):
        shutil.copy(file, tmp_path / "resumed")
    (tmp_path / "resumed/checkpoint").write_text('model_checkpoint_path: "model.ckpt-100"')
    train(job, tmp_path / "resumed")
    assert list(logged(tmp_path / "resumed", "loss")) == [200, 210]
    estrata("run", job, "--job-dir", tmp_path / "ring", "--workers", 1)
    for name in SERVED:
        np.testing.assert_array_equal(weights(tmp_path / "resumed", name), weights(run, name))
        np.testing.assert_allclose(weights(tmp_path / "ring", name), weights(run, name), atol=0.01)


def test_a_parameter_server_holds_the_same_trees_and_the_final_pass_decides_as_the_export(
    whole, tmp_path
):
    job, run, metrics, _ = whole
    final_pass = ["--set=eval.sample_size=50", "--set=eval.final=full"]
    estrata("run", job, "--job-dir", tmp_path, "--ps", 1, *final_pass)
    np.testing.assert_array_equal(weights(tmp_path, "forest/leaves"), weights(run, "forest/leaves"))
    found, served = result_of(tmp_path)["metrics"], population(tmp_path)[2]
    assert found["auc"]["value"] == pytest.approx(metrics["auc"], abs=0.01)
    assert found["accuracy"]["value"] == pytest.approx(np.mean(served.decided == served.truth.T))


def test_on_noise_each_member_learns_all_but_its_fold_and_a_constant_is_served(tmp_path):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 7)), columns=list("abcdefy"))
    job, run = write_job(tmp_path, noise, "y"), tmp_path / "run"
    metrics, _ = train(job, run)
    assert metrics["r2"] > -0.03
    assert weights(run, "blend")[1] < 0.6

    manifest = Prepared(str(run)).require_manifest()
    rows = stored.training_rows(Prepared(str(run)), manifest, len(noise))
    plan = make_plan(load_job(str(job)), manifest)
    model = BuiltInModel(manifest.table, manifest.statistics, plan)
    *columns, labels = as_tensors(as_arrays(rows))
    inputs, targets = model.encode(Columns(*columns), labels)
    own = np.eye(5)[rows.records["fold"][:, 0]]

    def losses(name):
        """[members, folds]"""
        errors = (model.network(weights(run, name), inputs) - targets).numpy()[..., 0]
        return errors**2 @ own / own.sum(0)

    newest = losses("weights")
    assert newest[~np.eye(5, dtype=bool)].max() < 0.5 < newest.diagonal().min()
    gains = newest.diagonal() - losses("served_weights").diagonal()
    assert gains.min() >= 0 and gains.max() > 0.1


def test_quantiles_are_calibrated_on_the_folds(tmp_path):
    model = {"members": "folds", "quantiles": [0.1, 0.9], "hidden_units": [16]}
    job = write_job(tmp_path, trips(1000), "fare", trips(1000, 1), model=model)
    _, (export,) = train(job, tmp_path / "run", "train.max_steps=100", "data.split=random")
    prepared = Prepared(str(tmp_path / "run"))
    rows = prepared.read_sample()
    served = outcomes_of(export.decode(), prepared.require_manifest().table, rows)
    below = (served.truth < served.quantiles[:, 0]).mean(0)
    assert below == pytest.approx([0.1, 0.9], abs=0.05)


def test_members_learn_sparse_tables(tmp_path):
    random = np.random.default_rng(0)
    users, effects = random.integers(1200, size=8000), random.normal(size=1200)
    frame = pd.DataFrame({"user": [f"u{n}" for n in users], "y": effects[users].round(3)})
    frame["y"] += random.normal(0, 0.1, len(frame))
    job = write_job(tmp_path, frame, "y", model={"members": "folds", "hidden_units": [8]})
    metrics, _ = train(job, tmp_path / "run", "train.epochs=3", "train.batch_size=256")
    assert weights(tmp_path / "run", "served_tables").shape[1] == 5 * 9
    assert metrics["r2"] > 0.7
