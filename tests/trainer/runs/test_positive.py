"""Which of two classes is the positive one, and that it stays so."""

import json

import numpy as np
import pandas as pd
import pytest

from estrata.columns.kinds import Category
from tests.support import prepare, write_job
from tests.trainer.model.test_losses import finished
from trainer.data.manifest import Prepared
from trainer.job import load_job
from trainer.runs.folder import JobFolder
from trainer.search.staging import stage
from trainer.tasks.labels import ClassLabels


def answers(classes, share, rows=300, seed=0):
    """The first class has this share of the rows."""
    x = np.random.default_rng(seed).permutation(rows) / rows + seed * 1e-4
    return pd.DataFrame({"x": x, "y": np.where(x < share, *classes)})


@pytest.mark.parametrize(
    "pair", ["1 0", "1.0 0.0", "1 -1", "+1 -1", "True False", "TRUE FALSE", "yes no", "Y N", "t f"]
)
def test_one_true_and_yes_win_whichever_is_rarer(pair):
    yes, no = pair.split()
    for classes in ((yes, no), (no, yes)):
        task = ClassLabels((Category(name="y"),), classes)
        assert {task.default_positive(rows) for rows in ((5, 95), (95, 5))} == {yes}


def test_otherwise_the_rarer_wins_and_chance_does_not_choose_between_even_classes():
    task = ClassLabels((Category(name="y"),), ("cat", "dog"))
    found = [task.default_positive((cats, 100 - cats)) for cats in (40, 49, 51, 60)]
    assert found == ["cat", "dog", "dog", "dog"]


def test_every_partition_of_a_search_has_the_class_of_the_whole(tmp_path):
    parts = [answers(("a", "b"), 0.1).assign(city="p"), answers(("a", "b"), 0.7).assign(city="q")]
    job = write_job(tmp_path, pd.concat(parts), "y", search={"partition": "city"})
    index = stage(load_job(str(job)), str(tmp_path / "run"), [str(tmp_path / "train.csv")])
    assert index.table.positive == "a"


def test_a_trained_folder_and_a_warm_start_keep_their_class(tmp_path):
    job = write_job(tmp_path, answers((0, 1), 0.2), "y", train={"max_steps": 5})
    finished(job, run := tmp_path / "run")
    prepared = Prepared(str(run))
    assert prepared.require_manifest().table.positive == "1"
    stored = json.loads((run / "prepared/manifest.json").read_text())
    stored["table"]["positive"] = "0"  # As 0.2.0 chose.
    (run / "prepared/manifest.json").write_text(json.dumps(stored))
    (run / ".estrata/written.json").unlink()
    rows = answers((0, 1), 0.8, seed=1)
    later = write_job(tmp_path / "later", rows, "y", train={"max_steps": 5})
    for named, positive in (([], "0"), (["data.positive=1"], "1"), ([], "0")):
        manifest = prepare(later, overrides=[f"model.warm_start={run}", *named])
        assert manifest.table.positive == positive
    for change in ([], ["eval.threshold=0.4"], ["eval.sample_size=20"]):
        assert prepare(job, overrides=change).table.positive == "0"
    folder = JobFolder(load_job(str(job)), str(run))
    with folder.owned():
        folder.reconcile(restart=True)
        assert folder.prepare().table.positive == "1"
