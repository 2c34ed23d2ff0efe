"""`estrata sample --model`: the records that the model gets most wrong are the ones drawn."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import expit

import estrata
from estrata.data.files import formats, tfrecord
from estrata.errors import DataError, JobError
from estrata.model_analysis.tasks import LabelledModel
from estrata.sampling.stored import StoredSample
from tests import support
from tests.estrata.model_analysis import shops
from tests.estrata.sampling.test_draw import contents
from trainer.commands.__main__ import app

LABELS = ["--label", "click=p", "--label", "spend=amount"]
ROWS = shops.visits(3000)[["x", "z", "click", "spend", "user"]].astype({"click": float})
ROWS.loc[[5, 1500, 2990], ["x", "click"]] = 9, 0  # Confident errors.
ROWS.loc[[7, 1700, 2999], "spend"] = 50
ROWS.loc[100:199, "spend"] = np.nan


def sample(data, folder, *arguments):
    app(list(map(str, ["sample", data, "-o", folder, *arguments])), standalone_mode=False)
    return StoredSample(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return shops.function(folder, lambda x, z: {"p": tf.sigmoid(2 * x), "amount": 10 + 3 * z})


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".tfrecord"])
def test_each_labels_worst_rows_are_all_taken(tmp_path, model, suffix, monkeypatch):
    shops.write(data := tmp_path / f"d{suffix}", ROWS)
    if suffix == ".csv":  # An empty row must not shift the losses of those after it.
        lines = data.read_text().splitlines(keepends=True)
        data.write_text("".join([*lines[:1400], ",,,,\n", "\n", *lines[1400:]]))
    monkeypatch.setattr(formats, "CHUNK_BYTES", 30_000)
    monkeypatch.setattr(tfrecord, "CHUNK_BYTES", 30_000)
    scored, call = [], LabelledModel.__call__
    monkeypatch.setattr(
        "estrata.model_analysis.tasks.LabelledModel.__call__",
        lambda self, rows: scored.append(len(rows)) or call(self, rows),
    )
    drawn = sample(data, tmp_path / "s", "--size", 400, "--model", model, *LABELS)
    assert (drawn.rows, drawn.size, sum(scored)) == (3000, 400, 3000)
    found = estrata.evaluate(model, drawn.folder, label=["click=p", "spend=amount"])
    full = {
        "click/log_loss": -np.log(expit(2 * ROWS.x * (2 * ROWS.click - 1))).mean(),
        "spend/rmse": np.sqrt(((ROWS.spend - 10 - 3 * ROWS.z) ** 2).mean()),
    }
    for name, value in full.items():
        metric = found["metrics"][name]
        assert metric["low"] <= value <= metric["high"]
        assert metric["value"] == pytest.approx(value, rel=0.08)
    if suffix == ".csv":
        rows = pd.concat(pd.read_csv(f.path) for f in drawn.files if f.weight < 1.5)
        assert (rows.x == 9).sum() == (rows.spend == 50).sum() == 3


def test_groups_are_drawn_by_their_loss(tmp_path, model):
    data = shops.write(tmp_path / "d.csv", ROWS)
    drawn = sample(data, tmp_path / "s", "--size", 900, "--group=user", "--model", model, *LABELS)
    users = pd.concat(map(pd.read_csv, drawn.filenames)).user
    assert set(ROWS.user[ROWS.spend == 50]) <= set(users)
    assert len(users) == ROWS.user.isin(users).sum()
    found = estrata.evaluate(model, drawn.folder, label="click=p")["metrics"]["group_auc"]
    full = estrata.evaluate(model, ROWS, label="click=p", group="user")["metrics"]
    assert found["low"] < full["group_auc"]["value"] < found["high"]


def test_mistakes_are_named(tmp_path, model):
    data = shops.write(tmp_path / "d.csv", ROWS[:200].astype({"z": object}).replace(9, "nine"))
    for arguments, error, message in [
        (["--model", model], JobError, "needs the label"),
        (["--signature", "predict"], JobError, "applies to --model only"),
        (["--model", model, "--label", "clicks"], DataError, "clicks"),
        (["--model", model, *LABELS], DataError, "line 7.*nine"),
    ]:
        with pytest.raises(error, match=message):
            sample(data, tmp_path / "s", *arguments)


@pytest.mark.slow
def test_an_estimators_export_scores_records_in_other_processes(tmp_path):
    model_dir, _ = shops.classifier(tmp_path / "m")
    data = shops.write(tmp_path / "d.tfrecord", shops.visits(2000))
    settings = ["--size", 300, "--label", "bought", "--model", model_dir]
    beam = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    support.estrata("sample", data, "-o", tmp_path / "a", *settings, "--", *beam)
    assert sample(data, tmp_path / "b", *settings).strata[0].name.startswith("bought = left")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
