"""`estrata drift --reference`, on models that no job made and on a job's export."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata.errors import JobError
from estrata.evaluation.drift import RandomRows
from estrata.model_analysis import drift
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from tests.estrata.model_analysis import shops
from tests.serving.test_any_model import parsing, saved
from tests.support import export_of, trips
from trainer.commands.__main__ import app

DTYPES = {
    **dict.fromkeys(["row_id", "hash", "seen_at", "date", "flag", "counts"], tf.int64),
    **dict.fromkeys(["token", "day", "country", "review", "tags", "photo"], tf.string),
    **dict.fromkeys(["price", "point"], tf.float32),
}
WORDS = np.array([f"word{index}" for index in range(300)])


def week(number, rows=1200):
    """Each week has the same distribution, but for its later times and ids."""
    random = np.random.default_rng(number)
    seconds = 1_700_000_000 + 604_800 * number + random.integers(0, 604_800, rows)
    return {
        "row_id": number * rows + np.arange(rows),
        "hash": random.integers(-(2**62), 2**62, rows),
        "seen_at": seconds * 1000,
        "day": seconds.astype("datetime64[s]").astype(str),
        "date": 20240301 + 7 * number + random.integers(0, 7, rows),
        "token": [random.bytes(8).hex() for _ in range(rows)],
        "flag": (random.random(rows) < 0.95).astype(int),
        "country": random.choice(["US", "NO", "PE"], rows),
        "review": [" ".join(random.choice(WORDS, 14)) for _ in range(rows)],
        "tags": [random.choice(WORDS[:9], random.integers(4)) for _ in range(rows)],
        "counts": [random.integers(0, 500, random.integers(1, 30)) for _ in range(rows)],
        "photo": [[b"\xff\xd8" + b"\x80" * random.integers(50, 90)] for _ in range(rows)],
        "price": random.lognormal(size=rows),
        "point": random.normal(size=(rows, 2)),
    }


def write(path, columns):
    fields = {tf.int64: "int64_list", tf.float32: "float_list", tf.string: "bytes_list"}
    with tf.io.TFRecordWriter(str(path)) as writer:
        for cells in zip(*columns.values(), strict=True):
            example = tf.train.Example()
            for name, cell in zip(columns, cells, strict=True):
                values = [v.encode() if isinstance(v, str) else v for v in np.ravel(cell).tolist()]
                getattr(example.features.feature[name], fields[DTYPES[name]]).value.extend(values)
            writer.write(example.SerializeToString())
    return [str(path)]


@pytest.fixture(scope="module")
def weekly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weekly")
    spec = {name: tf.io.RaggedFeature(dtype) for name, dtype in DTYPES.items()}
    spec |= {name: tf.io.FixedLenFeature([], DTYPES[name]) for name in ("row_id", "price")}
    parsing(folder / "model", spec, lambda f: {"row_id": f["row_id"], "p": tf.sigmoid(f["price"])})
    return SavedModelPredictor(str(folder / "model")), write(folder / "train.tfrecord", week(0))


def test_a_like_week_raises_no_alarm_for_its_ids_hashes_and_later_times(weekly, tmp_path):
    model, train = weekly
    for number in 1, 2, 3:
        found = drift.compare_files(model, write(tmp_path / "new.tfrecord", week(number)), train)
        assert found == ([], len(DTYPES) + 2, 1200, 1200)


def test_each_kind_of_feature_shows_its_shift_and_so_does_the_prediction(weekly, tmp_path):
    (model, train), new = weekly, week(1)
    new["price"] *= 3
    new["flag"][:400] = 0
    new["country"][:300] = "us"
    new["point"][:, 1] += 1
    new["seen_at"] //= 1000
    new["counts"] = [counts[:5] for counts in new["counts"]]
    new["photo"] = [[photo * 2] for (photo,) in new["photo"]]
    new["review"] = [text.replace("word", "mot") for text in new["review"]]
    del new["tags"]
    files = write(tmp_path / "new.tfrecord", new)
    found = {each.column: each for each in drift.compare_files(model, files, train).changes}
    assert {name: each.what for name, each in found.items()} == {
        **dict.fromkeys(["price", "flag", "point[1]", "counts (length)"], "distribution"),
        **dict.fromkeys(["seen_at", "photo (bytes)"], "out of range"),
        **dict.fromkeys(["country", "review"], "unseen"),
        "p (output)": "distribution",
        "tags": "missing",
    }
    assert (found["country"].now, found["tags"].now) == pytest.approx((0.25, 1))
    kept = drift.compare_files(model, files, train, ignored=["p", "point[1]", "photo"]).changes
    assert set(found) - {each.column for each in kept} == {
        "p (output)",
        "point[1]",
        "photo (bytes)",
    }
    with pytest.raises(JobError, match=r"no input or output 'prise'\. Did you mean 'price'"):
        drift.compare_files(model, files, train, ignored=["prise"])


def test_images_are_compared_by_their_pixels_and_by_the_class_that_wins(tmp_path):
    def classify(image):
        return {"scores": tf.nn.softmax(tf.reduce_mean(image, 1))}

    model = SavedModelPredictor(str(saved(tmp_path, classify, image=([None, 4, 20], tf.float32))))
    images = np.random.default_rng(0).random((3, 600, 80))
    images[2, :, ::20] = 1

    def changed(new):
        sides = ([pa.record_batch({"image": each.tolist()})] for each in (images[0], new))
        return {each.column for each in drift.compare(model, *sides).changes}

    assert changed(images[1]) == set()
    assert "scores (argmax) (output)" in changed(images[2])
    assert "image" in changed(images[1] * 255)


def test_the_sample_is_uniform_over_sorted_rows_and_bounded_in_rows_and_bytes():
    by_rows, by_bytes = RandomRows(4000), RandomRows(10**6, max_bytes=32_000)
    for start in range(0, 200_000, 1000):
        for sample in by_rows, by_bytes:
            sample.add(pa.record_batch({"n": np.arange(start, start + 1000)}))
            assert sample.kept_rows <= 4000
    for sample in by_rows, by_bytes:
        (batch,) = sample.batches
        tenths = np.bincount(batch["n"].to_numpy() // 20_000) / len(batch)
        assert (sample.rows, tenths) == (200_000, pytest.approx([0.1] * 10, abs=0.02))


def test_the_command_takes_sorted_shards_of_any_format_as_the_shell_lists_them(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(drift, "_MAX_ROWS", 1500)
    model = shops.function(tmp_path / "model", lambda x, z: {"p": tf.sigmoid(2 * x)})
    train, new = shops.visits(3000).sort_values("x"), shops.visits(2000, seed=1)
    names = "a.csv", "b.parquet", "c.tfrecord"
    shards = [
        shops.write(tmp_path / name, train[1000 * i :][:1000]) for i, name in enumerate(names)
    ]

    def run(frame, *flags):
        data = shops.write(tmp_path / "new.csv", frame)
        return app(["drift", model, data, *flags], standalone_mode=False), capsys.readouterr().out

    code, shown = run(new, "--reference", *shards)
    assert not code and "No drift in 3 columns, judged on a random" in shown
    assert "of 2,000 rows" in shown
    code, shown = run(new.assign(x=new["x"] + 0.6), "--reference", *shards, "--ignore", "z")
    assert code == 3 and "Drift in 2 of 2 columns" in shown
    assert "'p (output)' is distributed differently" in shown
    with pytest.raises(JobError, match="Name the training files with --reference"):
        run(new)


def test_a_reference_takes_the_place_of_a_jobs_profile(finished, tmp_path):
    model = SavedModelPredictor(str(export_of(finished("regression") / "run")))

    def far(name, seed):
        frame = trips(1500, seed)
        frame["distance (km)"] *= 50
        frame["start"] = pd.to_datetime(frame["start"]) + pd.Timedelta(days=400 * seed)
        return [shops.write(tmp_path / name, frame)]

    reference = far("reference.csv", 1)
    assert drift.compare_files(model, far("new.parquet", 2), reference).changes == []
    usual = [shops.write(tmp_path / "usual.csv", trips(1500, 3))]
    changes = drift.compare_files(model, usual, reference).changes
    assert {each.column for each in changes} == {"distance (km)", "start", "prediction (output)"}
