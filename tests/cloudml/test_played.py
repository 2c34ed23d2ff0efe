"""Submitted jobs, run from their uploaded packages on the bucket, by Vertex AI's restart rules."""

import json
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf
import yaml
from sklearn.metrics import log_loss

from estrata.prediction.saved_model import SavedModel
from examples.cloud_ml import make_data
from tests.cloudml.played import PlayedJob
from tests.cloudml.test_cloud import CLOUD, TUNING
from tests.support import ROOT, result_of, trips, write_job
from trainer.commands import cloud
from trainer.job import load_job

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


@pytest.fixture
def submit(stand_in, bucket):
    stand_in.bucket = bucket

    def trial_spec(job_file, upload_data):
        cloud.submit(str(job_file), "n", [], upload_data, False, stand_in.url)
        return stand_in.calls["hyperparameterTuningJobs"]["trialJobSpec"]

    return trial_spec


def test_a_job_files_trial_outlives_a_preempted_worker(submit, bucket, tmp_path):
    roles = {"workers": 1, "ps": 1, "env": {"ESTRATA_SILENCE_SECS": 20}}
    job_file = write_job(
        tmp_path, trips(1500), train={"max_steps": 3000}, cloud=CLOUD | roles | {"tuning": TUNING}
    )
    parameters = ["--train.learning_rate", "5e-03", "--batch_size=64"]
    with PlayedJob(submit(job_file, True), bucket, tmp_path, "3", parameters) as job:
        assert not job.run(until=lambda: "Done running local_init_op" in job.log("worker"))
        job.preempt("worker", with_notice=False)
        assert job.run()
    base = bucket.download(job.base, tmp_path / "trial")
    assert list((base / "model").rglob("saved_model.pb")) == [base / "model/saved_model.pb"]
    assert len(list(base.glob("checkpoints/export/*/*/saved_model.pb"))) == 1
    assert "serving_default" in SavedModel(str(base / "model")).signatures
    train = load_job(str(base / "checkpoints/settings.yaml")).train
    assert (train.batch_size, train.learning_rate) == (64, 0.005)
    result = result_of(base / "checkpoints")
    (report,) = job.reports()
    assert (report["trial"], float(report["r2"])) == ("3", result["metrics"]["r2"]["value"])
    assert result["global_step"] >= 3000
    assert {path.parent.name for path in base.glob("logs/*/events.*")} == {"train", "eval"}


def test_an_unedited_package_resumes_its_all_reduce_after_a_preemption(submit, bucket, tmp_path):
    project = shutil.copytree(ROOT / "examples/cloud_ml", tmp_path / "project")
    before = sorted(project.rglob("*"))
    make_data.main(tmp_path / "data", 3000)
    data = bucket.put("data", tmp_path / "data")
    own = {
        "package": "project",
        "module": "trainer.task",
        "args": f"--train-files {data}/train.tfrecord --eval-files {data}/eval.tfrecord "
        "--train-steps 1500",
        "workers": 1,
        "tuning": {"metric": "average_loss", "parameters": {"batch-size": {"values": [32, 64]}}},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"cloud": CLOUD | own}))
    spec = submit(tmp_path / "job.yaml", False)
    assert sorted(project.rglob("*")) == before

    with PlayedJob(spec, bucket, tmp_path, "2", ["--batch-size=32"]) as job:

        def has_stepped():
            members = [n for n in bucket.names(f"{job.base}/checkpoints") if "/members/w" in n]
            records = [bucket.objects.get(name) for name in members]
            return any(r and json.loads(r.content)["state"].get("batches") for r in records)

        assert not job.run(until=has_stepped)
        job.preempt("worker", with_notice=True)
        assert job.run()
        where = "import trainer; print(trainer.__file__)"
        assert job.python("-c", where).endswith("site-packages/trainer/__init__.py\n")
        ours = job.python("-c", f"import estrata.process.own_packages; {where}")
        assert ours.endswith("site-packages/estrata/bundled/trainer/__init__.py\n")
    assert [each for each in job.exits if each[1]] == [("worker", 134)]
    assert "starting this role again" in job.log("chief")

    base = bucket.download(job.base, tmp_path / "trial")
    (export,) = base.glob("checkpoints/export/fraud/*")
    assert (base / "model/saved_model.pb").read_bytes() == (export / "saved_model.pb").read_bytes()
    steps = [int(re.findall(r"\d+", path.name)[0]) for path in base.glob("checkpoints/*.index")]
    assert any(0 < step < 1500 for step in steps), "the chief saved when the worker left"
    assert list(base.glob("checkpoints/eval/events.*"))

    records = list(tf.data.TFRecordDataset(str(tmp_path / "data/eval.tfrecord")))
    label = {"fraud": tf.io.FixedLenFeature([], tf.int64)}
    predict = tf.saved_model.load(str(base / "model")).signatures["serving_default"]
    scores = np.array(predict(inputs=tf.stack(records))["scores"][:, 1])
    loss = log_loss(tf.io.parse_example(records, label)["fraud"], scores)
    (report,) = job.reports()
    assert (report["trial"], report["global_step"]) == ("2", "1500")
    assert float(report["average_loss"]) == pytest.approx(loss, rel=1e-4)
