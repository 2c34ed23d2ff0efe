"""`model.warm_start`: what is carried over, what is refused, and which rows may be measured on."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from estrata.errors import JobError
from estrata.prediction.saved_model import SavedModel, read_record
from tests.support import eval_rows, prepare, write_job
from tests.trainer.model.test_losses import finished
from tests.trainer.model.test_model import weights
from trainer.data.manifest import Prepared
from trainer.data.splitting.overlap import unseen_rows
from trainer.data.stored import EncodedRows, record_type, training_rows
from trainer.job import load_job
from trainer.model.plan import make_plan

pytestmark = pytest.mark.slow


def visits(rows, users, towns, seed):
    """Each user and each town has an effect of its own. The later towns are the commonest."""
    random = np.random.default_rng(seed)
    user, x = random.integers(0, users, rows), random.normal(seed, 1, rows).round(5)
    town = towns - 1 - (towns * random.random(rows) ** 2).astype(int)
    effects = np.sin(user * 12.9) + np.cos(town * 2.0)
    y = (effects + x + random.normal(0, 0.1, rows)).round(3)
    names = {"user": [f"u{n}" for n in user], "town": [f"t{n}" for n in town]}
    names["tags"] = [f"a{n}|b{n % 3}" for n in user]
    return pd.DataFrame({"x": x, **names, "y": y})


OLD, NEW = visits(7000, 1300, 4, 0), visits(2000, 1500, 6, 1)
BOTH = pd.concat([NEW, OLD], ignore_index=True)
TAGS = {"kinds": {"tags": "list"}}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    job = write_job(folder, OLD, "y", data=TAGS, model={"members": 2}, train={"epochs": 1})
    return finished(job, folder / "run")[0]


def continuing(earlier, folder, frame=BOTH, evaluation=None, **sections):
    model = {"warm_start": str(earlier), "members": 2}
    return write_job(folder, frame, "y", evaluation, model=model, **sections)


def predicted(run, frame):
    return SavedModel(run.export_dir).run_rows(pa.Table.from_pandas(frame))["prediction"]


def test_it_starts_from_the_earlier_predictions_and_needs_the_earlier_folder_only_once(
    earlier, tmp_path
):
    moved = shutil.copytree(earlier.path, tmp_path / "last [week]")
    still = {"max_steps": 1, "learning_rate": 1e-9}
    job = continuing("last [week]", tmp_path, BOTH[BOTH.columns[::-1]], train=still, seed=5)
    manifest = prepare(job)
    shutil.rmtree(moved)
    run, _ = finished(job, tmp_path / "run")

    # One step has moved the sparse rows of its batch, and nothing else.
    gaps = np.abs(predicted(run, BOTH) - predicted(earlier, BOTH))
    is_new = ~BOTH.user.isin(OLD.user) & ~BOTH.town.isin(OLD.town)
    assert np.quantile(gaps, 0.8) < 0.05 and np.median(gaps[is_new]) < 0.05
    assert predicted(earlier, OLD.assign(x=0.0, town="t0")).std() > 0.2
    before, now = earlier.manifest.statistics, manifest.statistics
    assert (now.quantities, now.label_mean) == (before.quantities, before.label_mean)
    assert now.vocabularies["town"] == (*before.vocabularies["town"], "t5", "t4")
    assert all(now.large[name].size > before.large[name].size + 30 for name in ("user", "tags"))

    held_out = eval_rows(tmp_path / "run")
    assert set(held_out.x) >= set(eval_rows(earlier.path).x)
    baseline = np.sqrt(np.mean((held_out.y - BOTH.y.mean()) ** 2))
    assert run.result["baseline"]["metrics"]["rmse"]["value"] == pytest.approx(baseline, rel=2e-3)

    # Only the rows that the earlier run has not learnt are left to train on.
    assert run.result["warm_start"]["learnt_rows"] == manifest.start.learnt_rows > 4500
    shard, dtype = Prepared(run.path).shard(0), record_type(manifest.table)
    left = EncodedRows.read(shard, dtype, 0, manifest.gradient_rows).records["labels"][:, 0]
    assert (pd.Series(left).isin(NEW.y).mean() > 0.9) and len(left) > 0.7 * len(NEW)

    # Push knows every run behind an export.
    record = read_record(run.export_dir)
    assert unseen_rows(manifest, run.sample, record).all()
    record["continues"][0]["split"]["seed"] += 1
    assert unseen_rows(manifest, run.sample, record).mean() == pytest.approx(0.2, abs=0.05)


def test_it_learns_new_values_and_keeps_those_that_the_new_rows_lack(earlier, tmp_path):
    later = pd.concat([OLD, visits(3000, 1500, 6, 1)]).query("town != 't0'")
    job = continuing(earlier.path, tmp_path, later, train={"epochs": 4})
    run, _ = finished(job, tmp_path / "r")
    assert "t0" in run.manifest.statistics.vocabularies["town"]
    assert run.compare(earlier.export_dir)["changes"]["rmse"]["new_data_high"] < 0
    with pytest.raises(JobError, match="is not the run that this one began from"):
        prepare(tmp_path / "job.yaml", tmp_path / "r", [f"model.warm_start={tmp_path}/other"])

    # A third run knows the rows that the second set aside, too.
    latest = pd.concat([later, visits(500, 9, 2, 2)])
    assert 300 < prepare(continuing(run.path, tmp_path / "third", latest)).gradient_rows < 500
    # And those that only the first one had.
    with pytest.raises(JobError, match=r"trained on about \d\d% of these evaluation rows"):
        prepare(continuing(run.path, tmp_path / "fourth", latest, OLD.query("town == 't0'")))


def folds_by_row(job_dir):
    prepared = Prepared(str(job_dir))
    manifest = prepared.require_manifest()
    records = training_rows(prepared, manifest, manifest.gradient_rows).records
    return pd.Series(records["fold"][:, 0], records["labels"][:, 0])


def test_by_time_rows_keep_their_folds_and_the_cut_only_moves_forward(tmp_path):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(900), "D")
    rows = pd.DataFrame({"day": days, "x": np.arange(900) % 7, "y": np.arange(900) / 8})
    short = {"max_steps": 20}
    job = write_job(tmp_path, rows[300:800], "y", model={"members": "folds"}, train=short)
    first, _ = finished(job, tmp_path / "first")
    job = write_job(tmp_path, rows[:820], "y", model={"warm_start": "first"}, train=short)
    manifest = prepare(job)
    assert make_plan(load_job(str(job)), manifest).has_folds
    assert manifest.split.start == first.manifest.split.start
    before, now = folds_by_row(first.path), folds_by_row(tmp_path / "run")
    shared = now.iloc[manifest.rows.validation :].index.intersection(before.index)
    assert len(shared) > 300 and (now[shared] == before[shared]).all()
    later = write_job(tmp_path, rows[300:], "y", model={"warm_start": "first"})
    assert prepare(later, tmp_path / "later").split.start > manifest.split.start


def test_the_earlier_run_may_be_in_a_bucket(earlier, bucket, tmp_path):
    bucket.put("last", Path(earlier.path))
    bucket.latency = 0
    prepare(continuing(f"{bucket.url}/last", tmp_path, OLD[:2000]))
    carried = np.fromfile(tmp_path / "run/prepared/start/weights.bin", "<f4")
    np.testing.assert_array_equal(carried, weights(earlier.path, "served_weights"))


def test_evaluation_rows_that_were_trained_on_are_refused(earlier, tmp_path):
    mixed = BOTH.sample(frac=1, random_state=0)
    with pytest.raises(JobError, match=r"trained on about 5\d% of these evaluation rows"):
        prepare(continuing(earlier.path, tmp_path, mixed[1000:], mixed[:1000]))
    assert Prepared(str(tmp_path / "run")).manifest() is None


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("model.hidden_units=8", r"model.hidden_units was \[128, 64\] and is now \[8\]"),
        ("model.members=3", "model.members was 2 and is now 3"),
        ("model.loss=poisson", "model.loss was squared and is now poisson"),
        ("data.label=x", r"it predicts \['y'\], not \['x'\]"),
        ("data.ignore=town", "it reads 'town', and this job does not"),
        ("data.kinds.x=category", "the kind of 'x' was 'number' and is now 'category'"),
        ("model.warm_start=nowhere", "model.warm_start: .*nowhere holds no finished run"),
        ("model.warm_start=run", "names this job's own folder"),
    ],
)
def test_a_network_that_cannot_be_continued_is_refused(earlier, tmp_path, setting, reason):
    with pytest.raises(JobError, match=reason):
        prepare(continuing(earlier.path, tmp_path, NEW), overrides=[setting])
