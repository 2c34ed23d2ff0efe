"""A positive class, its threshold, and slices that are binned or too small."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics as sk

from estrata.errors import JobError
from estrata.evaluation import totals
from estrata.evaluation.thresholds import choose_threshold
from estrata.prediction.saved_model import read_record
from estrata.sampling import bins
from tests.support import estrata, export_of, prepare, result_of, snapshot, write_job
from trainer.data.manifest import Prepared
from trainer.job import dump_job, load_job
from trainer.model import thresholds
from trainer.prediction.predict import predict


def payments(rows, seed=0):
    """One in twenty is fraud, and hardly any is more likely to be than not."""
    random = np.random.default_rng(seed)
    risk = random.normal(size=rows)
    is_fraud = random.random(rows) < 1 / (1 + np.exp(3.3 - 0.9 * risk))
    return pd.DataFrame(
        {
            "risk": risk.round(4),
            "shop": random.choice(["a", "b"], rows),
            "kind": np.where(is_fraud, "fraud", "ok"),
        }
    )


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rare")
    evaluation = payments(2000, 1)
    by_kind = evaluation.groupby("kind").groups
    evaluation.loc[[by_kind["fraud"][0], *by_kind["ok"][:200]], "shop"] = "one fraud"
    settings = {"train": {"max_steps": 200}, "eval": {"slices": ["shop", "risk"]}}
    job = write_job(folder, payments(8000), "kind", evaluation, **settings)
    (folder / "output.txt").write_text(estrata("run", job, "--job-dir", folder / "run").stdout)
    return folder


def predictions(folder):
    predict(str(folder / "run"), [str(folder / "eval.csv")], str(folder / "out.csv"), {})
    return pd.read_csv(folder / "eval.csv"), pd.read_csv(folder / "out.csv")


@pytest.mark.slow
def test_a_five_percent_class_is_found_and_leads_the_table(rare):
    result, (truth, predicted) = result_of(rare / "run"), predictions(rare)
    is_fraud, given = truth["kind"] == "fraud", predicted["prediction"] == "fraud"
    assert (predicted["probability_fraud"] > 0.5).sum() <= 2
    assert (result["positive"], next(iter(result["metrics"]))) == ("fraud", "pr_auc")
    chances = predicted["probability_fraud"].astype(np.float32)
    assert given.equals(chances >= np.float32(result["threshold"]))
    assert result["metrics"]["recall"]["value"] == pytest.approx(given[is_fraud].mean())
    assert given[is_fraud].mean() > 0.15
    assert is_fraud[given].mean() > 2 * is_fraud.mean()
    record = read_record(str(export_of(rare / "run")))
    assert record["schema"]["threshold"] == result["threshold"]
    assert record["metrics"]["f1"] == pytest.approx(sk.f1_score(is_fraud, given))
    shown = (rare / "output.txt").read_text()
    assert shown.index(" pr_auc ") < shown.index(" accuracy ")
    assert "The positive class is 'fraud'" in shown
    shops, risks = result["slices"]["shop"], result["slices"]["risk"]
    assert (shops["one fraud"]["too_small"], shops["a"]["too_small"]) == (True, False)
    assert [name.split()[0] for name in risks] == ["up", "over", "over", "over", "over"]
    assert [each["rows"] for each in risks.values()] == pytest.approx([400] * 5, abs=20)


@pytest.mark.slow
def test_another_threshold_or_class_needs_no_training(rare, tmp_path):
    folder = shutil.copytree(rare, tmp_path / "job")
    again = ("run", folder / "job.yaml", "--job-dir", folder / "run", "--set")

    def weights():
        return {p: stamp for p, stamp in snapshot(folder / "run").items() if "ckpt" in p.name}

    before, (_, first) = weights(), predictions(folder)
    refused = estrata(*again, "data.positive=Fraud", check=False)
    assert "data.positive must be 'fraud' or 'ok'" in refused.stderr
    assert result_of(folder / "run") == result_of(rare / "run")
    refused = estrata(*again, "eval.threshold={precision: 0.99}", check=False)
    assert "No threshold gives 'fraud'" in refused.stderr
    estrata(*again, "eval.threshold={recall: 0.8}", "--set", "data.positive=ok")
    result, (truth, second) = result_of(folder / "run"), predictions(folder)
    assert (result["positive"], weights()) == ("ok", before)
    assert second["probability_ok"].equals(first["probability_ok"])
    recall = (second["prediction"] == "ok")[truth["kind"] == "ok"].mean()
    assert result["metrics"]["recall"]["value"] == pytest.approx(recall)
    assert recall == pytest.approx(0.8, abs=0.05)


LOGISTIC = """
import tensorflow as tf

def model_fn(features, labels, mode):
    logits = tf.keras.layers.Dense(2)(features["risk"][:, None])
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, {"probabilities": tf.nn.softmax(logits)})
    loss = tf.compat.v1.losses.sparse_softmax_cross_entropy(labels, logits)
    step = tf.compat.v1.train.get_global_step()
    train_op = tf.compat.v1.train.AdamOptimizer(0.05).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
"""


@pytest.mark.slow
def test_a_users_model_finds_the_rare_class_with_no_validation_rows(tmp_path):
    (tmp_path / "own.py").write_text(LOGISTIC)
    settings = {"model": {"model_fn": "own.py:model_fn"}, "train": {"max_steps": 300}}
    job = write_job(tmp_path, payments(4000), "kind", payments(2000, 1), **settings)
    estrata("run", job, "--job-dir", tmp_path / "run")
    result = result_of(tmp_path / "run")
    # Of calibrated probabilities, the best threshold is half the best F1.
    assert result["threshold"] == pytest.approx(result["metrics"]["f1"]["value"] / 2, abs=0.04)
    assert result["metrics"]["recall"]["value"] > 0.15


@pytest.mark.parametrize("seed", range(5))
def test_the_threshold_is_the_best_on_scikit_learns_curve(seed):
    random = np.random.default_rng(seed)
    chances = random.random(400).round(2).astype(np.float32).astype(np.float64)
    truth, weights = random.random(400) < chances**3, random.uniform(0.1, 3, 400)
    precision, recall, _ = sk.precision_recall_curve(truth, chances, sample_weight=weights)

    def reached(score, **target):
        given = chances >= choose_threshold(chances, truth, weights, **target)
        return pytest.approx(score(truth, given, sample_weight=weights))

    assert reached(sk.f1_score) == max(2 * precision * recall / (precision + recall + 1e-30))
    assert reached(sk.recall_score, precision=0.6) == recall[precision >= 0.6].max()
    assert reached(sk.recall_score, recall=0.8) == recall[recall >= 0.8].min()
    assert np.isnan(choose_threshold(1 - chances, truth, weights, precision=0.9))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    frame = payments(300)
    frame["weight"] = np.where(frame["kind"] == "fraud", 2.0, 1.0)
    job = write_job(folder, frame, "kind", data={"weight": "weight"})
    return job, Prepared(str(folder / "run")), prepare(job)


def test_with_few_validation_rows_f1_rests_on_the_probabilities_and_a_target_is_refused(tiny):
    job, prepared, manifest = tiny
    rule = thresholds.threshold_rule(load_job(str(job)), prepared, manifest)
    chances = np.where(np.arange(len(rule.rows.records)) < 20, 0.4, 0.01)
    assert rule(np.column_stack([chances, 1 - chances])) == pytest.approx(0.205)
    with pytest.raises(JobError, match="needs 10 validation rows of each class"):
        thresholds.threshold_rule(
            load_job(str(job), ["eval.threshold.recall=0.8"]), prepared, manifest
        )
    common = manifest.with_positive("ok")
    assert thresholds.threshold_rule(load_job(str(job)), prepared, common) is None


def test_the_exact_pass_weighs_rows_as_scikit_learn_does(tiny):
    frame, random = payments(3000, 2), np.random.default_rng(0)
    frame["weight"] = random.choice([0, 0.5, 7], len(frame))
    chances = (1 / (1 + np.exp(3 - frame["risk"]))).to_numpy(np.float32)
    outputs = {
        "probabilities": np.column_stack([chances, 1 - chances]),
        "prediction": np.where(chances > 0.1, b"fraud", b"ok").astype(object),
    }
    config = tiny[2].eval_config(["shop"])
    sums = totals.from_rows(config, pa.Table.from_pandas(frame), outputs)
    found = totals.summarise(config, sums)["slices"]["shop"]["a"]
    own = frame["shop"] == "a"
    truth, weights = frame["kind"][own] == "fraud", frame["weight"][own]
    assert found["rows"] == own.sum()
    assert found["metrics"]["pr_auc"]["value"] == pytest.approx(
        sk.average_precision_score(truth, chances[own], sample_weight=weights)
    )
    assert found["metrics"]["f1"]["value"] == pytest.approx(
        sk.f1_score(truth, chances[own] > 0.1, sample_weight=weights)
    )


@pytest.mark.parametrize("given", ["0", "1.5", "F2", "{precision: 0.9, recall: 0.9}", "{f1: 1}"])
def test_a_bad_threshold_is_refused_by_name(tiny, given):
    with pytest.raises(JobError, match=r"eval\.threshold: it must be auto, f1, a probability"):
        load_job(str(tiny[0]), [f"eval.threshold={given}"])


@pytest.mark.parametrize("given", ["f1", "0.25", "{precision: 0.9}"])
def test_a_threshold_survives_the_job_folders_settings(tiny, tmp_path, given):
    job = load_job(str(tiny[0]), [f"eval.threshold={given}"])
    (tmp_path / "settings.yaml").write_text(dump_job(job))
    assert load_job(str(tmp_path / "settings.yaml")) == job


def test_bins_have_round_edges_and_keep_a_common_value_whole():
    def counts(values):
        values = pa.array(values, from_pandas=True)
        names = bins.binned(values, bins.fit_edges(values, np.ones(len(values))))
        return pd.Series(names.to_pylist()).value_counts().to_dict()

    assert counts([0.0] * 900 + list(np.linspace(1, 9, 99)) + [np.nan]) == {
        "up to 0": 900,
        "over 0": 99,
        "(missing)": 1,
    }
    assert counts(np.arange(1, 1001) + 0.123)["over 200, up to 400"] == 200
    days = pd.Series(pd.date_range("2024-01-01", periods=100)).astype("datetime64[us]")
    assert counts(days)["up to 2024-01-20"] == 20
