"""`estrata sample --group`: groups come out whole, and their weights and intervals are right."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import estrata
from estrata.data.files import formats
from estrata.data.reserved import CLUSTER, ROW_ID
from estrata.errors import DataError
from estrata.evaluation.estimates import SampleDesign
from estrata.lifecycle.evaluator.weighting import estimate
from estrata.sampling import group_draw, group_strata, layout
from estrata.sampling.stored import StoredSample
from estrata.sampling.strata import SampleFile, Stratum
from estrata.sampling.survey_strata import ColumnStrata
from tests.estrata.sampling.test_draw import contents, draw, example, read_records, write_records


@pytest.fixture(scope="module")
def frame():
    """Shuffled rows of users whose numbers of rows, and whose labels, differ widely."""
    random = np.random.default_rng(0)
    user = random.permutation(np.repeat(np.arange(1200), random.geometric(0.2, 1200)))
    x = random.normal(size=len(user))
    y = x + random.standard_t(5, 1200)[user] + random.normal(size=len(user)) / 3
    zone = np.where(user % 60 == 0, "rare", "usual")
    return pd.DataFrame({"id": np.arange(len(user)), "user": user, "zone": zone, "x": x, "y": y})


def read_all(sample, read=pd.read_csv):
    return pd.concat(read(f.path).assign(file=f.path, weight=f.weight) for f in sample.files)


@pytest.mark.parametrize("settings", [{}, {"by": ["zone"]}, {"label": "y", "by": ["zone"]}])
def test_groups_are_whole_and_in_one_file(tmp_path, frame, settings):
    (tmp_path / "data").mkdir()
    frame[:3000].to_parquet(tmp_path / "data/a.parquet")
    frame[3000:].to_parquet(tmp_path / "data/b.parquet")
    manifest = draw(tmp_path / "data", tmp_path / "s", size=1000, group="user", **settings)
    sample = StoredSample(tmp_path / "s")
    rows = read_all(sample, pd.read_parquet)
    assert sorted(rows.id) == list(frame.id[frame.user.isin(rows.user)])
    assert (rows.groupby("user").file.nunique() == 1).all()
    assert (rows.user.diff() != 0).sum() == rows.user.nunique()  # Consecutive, too.
    assert len(rows) == sample.size == pytest.approx(1000, rel=0.1)
    assert rows.drop_duplicates("user").weight.sum() == pytest.approx(1200)
    assert (sample.group, sample.rows, manifest["format"]) == ("user", len(frame), 2)
    probe = pd.read_parquet(sample.probe[0].path)
    assert len(probe) == frame.user.isin(probe.user).sum()
    if settings:
        assert rows.user[rows.zone == "rare"].nunique() >= 15


def test_buckets_and_batches_do_not_change_the_sample(tmp_path, frame, monkeypatch):
    frame.assign(user=frame.user.where(frame.user > 100)).to_csv(data := tmp_path / "d.csv")
    draw(data, tmp_path / "a", size=500, group="user")
    monkeypatch.setattr(formats, "CHUNK_BYTES", 60_000)
    monkeypatch.setattr(group_draw, "_BUCKET_ROWS", 1500)
    draw(data, tmp_path / "b", "--direct_num_workers=2", size=500, group="user")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    groups = sum(each.groups for each in StoredSample(tmp_path / "a").strata)
    assert groups == 1099 + (frame.user <= 100).sum()  # A row with no user is a group.


def test_ids_of_tfrecords_are_exact_and_bad_groups_are_refused(tmp_path):
    records = [example(n=[n], user=[2**60 + n % 50], all=[1], tags=[1, 2]) for n in range(200)]
    data = write_records(tmp_path / "a.tfrecord", records)
    (stratum,) = draw(data, tmp_path / "s", size=40, group="user")["strata"]
    assert (stratum["groups"], stratum["drawn_groups"], stratum["size"]) == (50, 10, 40)
    for path in StoredSample(tmp_path / "s").filenames:
        assert read_records(path) == records[records.index(read_records(path)[0]) :: 50]
    for group, message in [("all", "too large"), ("tags", "one id"), ("users", "Did you mean")]:
        with pytest.raises(DataError, match=message):
            draw(data, tmp_path / "s", size=40, group=group)
    (stratum,) = draw(data, tmp_path / "s", size=200, group="all")["strata"]
    assert stratum["size"] == 200


def test_a_sample_of_rows_stays_readable_by_earlier_releases(tmp_path, frame):
    frame.to_csv(tmp_path / "d.csv")
    manifest = draw(tmp_path / "d.csv", tmp_path / "s", size=20)
    assert manifest["format"] == 1 and "groups" not in json.dumps(manifest["strata"])


def test_both_kinds_of_interval_cover_a_mean_over_rows(frame):
    rows = pa.table({ROW_ID: frame.id, CLUSTER: frame.user})
    by_row = ColumnStrata([], rows, 1000)
    groups = group_strata.describe_groups(rows, by_row)
    strata = group_strata.GroupStrata(
        group_strata.count_groups(groups), by_row.cell_names, 1000, ""
    )
    members = [groups[CLUSTER].to_numpy()[strata.assign(groups) == s.number] for s in strata.strata]
    sums, sizes = frame.groupby("user").y.sum().to_numpy(), np.bincount(frame.user)
    divided, random, found = layout.divide(strata.strata), np.random.default_rng(0), []
    listed = [
        Stratum(**vars(each) | {"files": [SampleFile("", 0, len(file)) for file in files]})
        for each, files in zip(strata.strata, divided, strict=True)
    ]
    numbers = np.repeat(np.arange(len(listed)), [each.draws for each in listed])
    weights = np.array([each.weight for each in listed])[numbers]
    files = [file for each in divided for file in each]
    for _ in range(300):
        users = np.concatenate([random.permutation(members[s.number])[: s.draws] for s in listed])
        by_file = {
            name: np.array([each[users[file]].sum() for file in files])
            for name, each in (("y", sums), ("n", sizes))
        }
        mean = estimate(listed, by_file, lambda t: {"y": t["y"] / t["n"]})
        of_row = np.repeat(np.arange(len(users)), sizes[users])
        design = SampleDesign(numbers[of_row], weights[of_row], clusters=users[of_row])
        influence = ((sums / sizes)[users][of_row] - mean["y"]) / design.weights.sum()
        found.append([mean["y"], mean["y/high"] - mean["y"], design.variance(influence)[0]])
    errors, margins, variances = (np.array(found) - [frame.y.mean(), 0, 0]).T
    assert abs(errors.mean()) < 0.2 * errors.std()
    assert 0.92 <= np.mean(np.abs(errors) <= margins) <= 0.99
    assert variances.mean() == pytest.approx(errors.var(), rel=0.2)


@pytest.mark.slow
def test_an_estimator_gets_the_weighted_metrics_of_the_groups(tmp_path, frame):
    frame[["user", "x", "y"]].to_csv(tmp_path / "d.csv", index=False)
    draw(tmp_path / "d.csv", tmp_path / "s", size=800, group="user", label="y")

    def read(filenames):
        rows = tf.data.experimental.CsvDataset(filenames, [0, 0.0, 0.0], header=True)
        return rows.batch(64).map(lambda user, x, y: ({"x": x}, y))

    model = tf.estimator.LinearRegressor([tf.feature_column.numeric_column("x")], tmp_path / "m")
    sample = estrata.Sample(tmp_path / "s")
    train = tf.estimator.TrainSpec(lambda: read([f"{tmp_path}/d.csv"]), 50)
    found, _ = estrata.train_and_evaluate(
        model, train, tf.estimator.EvalSpec(sample.input_fn(read))
    )
    slope = model.get_variable_value("linear/linear_model/x/weights").item()
    bias = model.get_variable_value("linear/linear_model/bias_weights").item()
    rows = read_all(sample)
    drawn, full = ((each.y - slope * each.x - bias) ** 2 for each in (rows, frame))
    assert found["loss"] == pytest.approx(np.average(drawn, weights=rows.weight), rel=1e-4)
    assert found["loss/low"] < full.mean() < found["loss/high"]
