"""The folds of the training rows, and which jobs train on them."""

import numpy as np
import pandas as pd
import pytest

from estrata.errors import JobError
from tests.support import prepare, write_job
from trainer.data.manifest import Prepared
from trainer.data.stored import training_rows
from trainer.job import load_job
from trainer.model.batches import Batches
from trainer.model.plan import make_plan
from trainer.runs.folder import JobFolder

ROWS = 1000
NUMBERS = np.arange(ROWS)
TABLE = pd.DataFrame({"x": NUMBERS, "y": np.sin(NUMBERS), "unit": NUMBERS // 5})


def folds_of(folder, frame, **data):
    manifest = prepare(write_job(folder, frame, "y", data={"features": ["x"], **data}))
    records = training_rows(Prepared(str(folder / "run")), manifest, len(frame)).records
    rows = pd.DataFrame({"x": records["numbers"][:, 0], "fold": records["fold"][:, 0]})
    assert set(rows["fold"][: manifest.rows.validation]) == {0}
    assert rows["fold"].value_counts(normalize=True).between(0.1, 0.5).tolist() == [True] * 5
    return rows, manifest


def test_a_group_is_in_one_fold(tmp_path):
    rows, _ = folds_of(tmp_path, TABLE, split={"group": "unit"})
    assert rows.groupby(rows["x"] // 5)["fold"].nunique().max() == 1


def test_copies_are_in_one_fold_even_where_groups_are_too_few(tmp_path):
    twice = pd.concat([TABLE, TABLE]).assign(unit=lambda rows: rows["x"] % 4)
    rows, _ = folds_of(tmp_path, twice, split={"group": "unit"})
    assert rows.groupby("x")["fold"].agg(["size", "nunique"]).values.tolist() == [[2, 1]] * 750


def test_by_time_every_fold_has_whole_periods_of_every_age(tmp_path):
    rows, manifest = folds_of(tmp_path, TABLE, split={"time": "unit"})
    earlier = rows[rows["x"] < rows["x"][: manifest.rows.validation].min() - 5]
    assert earlier.groupby(earlier["x"] // 5)["fold"].nunique().max() == 1
    assert set(earlier.groupby(pd.qcut(earlier["x"], 5), observed=True)["fold"].nunique()) == {5}


def test_which_jobs_have_folds_and_that_they_read_every_row(tmp_path):
    rows, manifest = folds_of(tmp_path, TABLE)

    def job(*settings):
        return load_job(str(tmp_path / "job.yaml"), settings)

    def shape(*settings, of=manifest):
        plan = make_plan(job(*settings), of)
        return plan.members, plan.has_folds, plan.tree_rounds > 0

    assert shape() == shape("train.epochs=9", "model.members=folds") == (5, True, True)
    assert shape("model.members=1") == shape("train.epochs=9") == (1, False, False)
    assert shape("model.members=3") == (3, False, False)
    old = manifest.model_copy(update={"table": manifest.table.model_copy(update={"folds": 0})})
    assert shape(of=old) == (1, False, False)
    with pytest.raises(JobError, match="these rows have no folds"):
        shape("model.members=folds", of=old)
    assert not JobFolder(job("model.members=1"), str(tmp_path / "run")).is_ready()

    plan = make_plan(job("train.epochs=1", "model.members=folds"), manifest)
    blocks = Batches(Prepared(str(tmp_path / "run")), manifest, plan).blocks()
    read = [block.rows.records["numbers"][block.row_seeds.ravel() > 0, 0] for block in blocks]
    assert sorted(np.concatenate(read)) == sorted(rows["x"])
    assert len(rows) == manifest.rows.train


def test_a_larger_table_has_no_folds_so_asking_for_one_member_changes_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("trainer.data.splitting.folds._MAX_ROWS", 500)
    job = write_job(tmp_path, TABLE, "y")
    assert prepare(job).table.folds == 0
    assert JobFolder(load_job(str(job), ["model.members=1"]), str(tmp_path / "run")).is_ready()
