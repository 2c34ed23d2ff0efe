"""`estrata sample`: the drawn records are the files' own, and the strata are what they say."""

import bz2
import collections
import errno
import gzip
import json
import lzma
import os
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import estrata
from estrata.data.files import formats
from estrata.data.options import ReadOptions
from estrata.errors import DataError, JobError
from estrata.sampling.draw import draw_sample
from estrata.sampling.survey import SampleOptions
from tests import support


def example(**features):
    made = tf.train.Example()
    for name, values in features.items():
        feature = made.features.feature[name]
        for value in values:
            kinds = {bytes: feature.bytes_list, int: feature.int64_list, float: feature.float_list}
            kinds[type(value)].value.append(value)
    return made.SerializeToString()


def write_records(path, records, compression=""):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return path


def read_records(path, compression=""):
    return list(tf.compat.v1.io.tf_record_iterator(str(path), compression))


@pytest.fixture(scope="module")
def records():
    random = np.random.default_rng(0)
    return [
        example(
            id=[row],
            x=[x],
            pair=[x, 1.0],
            zone=[b"rare" if row % 100 == 0 else b"usual"],
            image=[b"\xff\xd8" + random.bytes(row % 20)],
            tags=list(range(row % 4)),
            y=[int(x + random.normal() / 3 > 2)],
        )
        for row, x in enumerate(random.normal(size=3000).tolist())
    ]


def draw(data, folder, *beam, **settings):
    return draw_sample([str(data)], str(folder), SampleOptions(**settings), beam)


def drawn(folder, read):
    """Each stratum's records, once the folder is seen to keep its contract."""
    manifest = json.loads((folder / "sample.json").read_text())

    def listed(files):
        found = [read(folder / file["name"]) for file in files]
        assert [len(each) for each in found] == [file["rows"] for file in files] and all(found)
        return [record for each in found for record in each]

    strata = {stratum["name"]: listed(stratum["files"]) for stratum in manifest["strata"]}
    for stratum in manifest["strata"]:
        assert (len(stratum["files"]) > 1) == (len(strata[stratum["name"]]) < stratum["rows"])
    whole, *parts = manifest["probe"]
    assert listed([whole]) == listed(parts)
    assert all(record in everything(strata) for record in listed(parts))
    assert not (folder / ".drawing").exists()
    return strata


def everything(strata):
    return [record for each in strata.values() for record in each]


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tfrecords_come_out_byte_for_byte(tmp_path, records, compression):
    suffix = ".tfrecord" + {"": "", "GZIP": ".gz", "ZLIB": ".zlib"}[compression]
    for n, part in enumerate([[], records[:1000], records[1000:]]):
        write_records(tmp_path / f"data/eval-0000{n}-of-00003{suffix}", part, compression)
    manifest = draw(tmp_path / "data", tmp_path / "s", size=400, label="y")
    found = everything(drawn(tmp_path / "s", lambda path: read_records(path, compression)))
    assert len(set(found)) == 400 and set(found) <= set(records)
    assert sum(stratum["rows"] for stratum in manifest["strata"]) == 3000
    assert manifest["pilot_features"] == ["id", "pair", "x", "zone"]
    assert [file["rows"] for file in manifest["probe"]] == [7, 1, 1, 5]
    assert len(list((tmp_path / "s").glob(f"stratum-*{suffix}"))) == 80

    def positives(among):
        return np.mean(
            [tf.train.Example.FromString(r).features.feature["y"].int64_list.value for r in among]
        )

    assert positives(found) > 3 * positives(records)


def test_records_that_are_no_examples_are_drawn_at_random(tmp_path):
    records = [b"\xff%d" % row for row in range(2000)]
    data = write_records(tmp_path / "blobs", records)
    draw(data, tmp_path / "s", size=500)
    rows = [int(record[1:]) for record in everything(drawn(tmp_path / "s", read_records))]
    assert len(set(rows)) == 500 and np.mean(rows) == pytest.approx(1000, abs=80)
    with pytest.raises(DataError, match=r"no tf\.Example features"):
        draw(data, tmp_path / "s", by=["x"])


def test_strata_are_the_combinations_of_values_and_quantiles(tmp_path):
    frame = pd.DataFrame({"x": np.arange(4000) / 4, "zone": ["a", "b", "b", None] * 1000})
    frame.to_csv(tmp_path / "d.csv", index=False)
    manifest = draw(tmp_path / "d.csv", tmp_path / "s", size=400, by=["zone", "x"])
    strata = drawn(tmp_path / "s", lambda path: pd.read_csv(path).fillna("").values.tolist())
    cuts = frame["x"][np.arange(1, 6) * 4000 // 6]
    counts = collections.Counter(
        zip(frame["zone"].fillna(""), np.searchsorted(cuts, frame["x"]), strict=True)
    )
    assert len(strata) == len(counts) == 18
    for stratum in manifest["strata"]:
        (cell,) = {(zone, np.searchsorted(cuts, x)) for x, zone in strata[stratum["name"]]}
        assert stratum["rows"] == counts[cell]


def test_a_column_of_many_values_gives_few_files(tmp_path):
    pd.DataFrame({"k": [f"k{n % 700}" for n in range(3000)], "y": 1}).to_csv(tmp_path / "d.csv")
    strata = draw(tmp_path / "d.csv", tmp_path / "s", size=500, by=["k"])["strata"]
    assert sum(len(stratum["files"]) for stratum in strata) <= 96
    assert sum(stratum["rows"] for stratum in strata) == 3000


@pytest.mark.parametrize(
    ("name", "codec", "header", "ending", "options"),
    [
        ("d.csv", None, "\ufeffid,note,y", "\r\n", {}),
        ("d.csv.gz", gzip, "id,note,y", "\n", {}),
        ("d.csv.bz2", bz2, "id,note,y", "\r", {}),
        ("d.csv.xz", lzma, "id,note,y", "\n", {"encoding": "cp1252"}),
        ("d.data", None, "", "\n", {"columns": ("id", "note", "y")}),
    ],
)
def test_csv_rows_keep_their_bytes_and_their_header(tmp_path, name, codec, header, ending, options):
    notes = ['"two\nlines, é"', '"a ""quote"""', " padded ", ""]
    encoding = options.get("encoding", "utf-8")
    rows = [f"{n:04d},{notes[n % 4]},{n % 7}.50{ending}".encode(encoding) for n in range(200)]
    top = (header + ending).encode(encoding) if header else b""
    text = top + b"".join(rows[:90]) + ending.encode() + b"".join(rows[90:]).rstrip()
    (tmp_path / name).write_bytes(codec.compress(text) if codec else text)

    def read(path):
        assert path.name.endswith(name[1:])
        text, found = codec.decompress(path.read_bytes()) if codec else path.read_bytes(), []
        assert text.startswith(top)
        text = text[len(top) :]
        while text:
            found.append(rows[int(text[:4])])
            assert text.startswith(found[-1])
            text = text[len(found[-1]) :]
        return found

    size = 200 if codec is None else 60
    draw(tmp_path / name, tmp_path / "s", size=size, label="y", read_options=ReadOptions(**options))
    assert len(set(everything(drawn(tmp_path / "s", read)))) == size


def test_parquet_keeps_its_schema_and_compression(tmp_path):
    rows = range(900)
    table = pa.table(
        {
            "id": pa.array(rows, pa.int16()),
            "user": [{"age": n % 3, "name": f"n{n}"} for n in rows],
            "tags": [list(range(n % 3)) for n in rows],
            "image": [b"\xff" * (n % 5) for n in rows],
            "view": pa.array([f"v{n % 2}" for n in rows], pa.string_view()),
            "zone": pa.array([f"z{n % 4}" for n in rows]).dictionary_encode(),
            "when": pa.array(rows, pa.timestamp("ms", "UTC")),
            "y": [n / 7 if n % 50 else None for n in rows],
        },
        metadata={"made": "here"},
    )
    pq.write_table(table, tmp_path / "d.parquet", row_group_size=200, compression="zstd")
    original = pq.ParquetFile(tmp_path / "d.parquet")

    def read(path):
        file = pq.ParquetFile(path)
        assert file.schema.equals(original.schema)
        assert file.schema_arrow.equals(original.schema_arrow, check_metadata=True)
        assert file.metadata.row_group(0).column(0).compression == "ZSTD"
        return file.read().to_pylist()

    for settings in [{}, {"by": ["user.age", "view"]}, {"by": ["zone"], "label": "y"}]:
        manifest = draw(tmp_path / "d.parquet", tmp_path / "s", size=20, **settings)
        found = everything(drawn(tmp_path / "s", read))
        assert len(found) == 20 and found == [table.to_pylist()[row["id"]] for row in found]
    assert (manifest["strata"][0]["name"], manifest["strata"][0]["rows"]) == (
        "y missing or rare",
        18,
    )


@pytest.mark.slow
def test_the_seed_alone_decides_the_sample(tmp_path, monkeypatch):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 2)), columns=["x", "y"])
    frame.to_csv(data := tmp_path / "d.csv.gz", index=False)
    frame.to_csv(plain := tmp_path / "d.csv", index=False)
    draw(data, tmp_path / "a", size=100, label="y")
    first = contents(tmp_path / "a")
    draw(data, tmp_path / "a", size=100, label="y", seed=1)
    assert contents(tmp_path / "a")["probe/whole.csv.gz"] != first["probe/whole.csv.gz"]
    draw(data, tmp_path / "a", size=100, label="y")
    assert contents(tmp_path / "a") == first
    monkeypatch.setattr(formats, "CHUNK_BYTES", 10_000)
    draw(plain, tmp_path / "b", "--direct_num_workers=2", size=100, label="y")
    for name in first.keys() - {"sample.json"}:
        assert (tmp_path / "b" / name[:-3]).read_bytes() == gzip.decompress(first[name])


def test_odd_features_and_labels_lose_no_record(tmp_path, records):
    odd = [example(x=[b"text"], y=[1]), example(x=[1.0, 2.0], y=[7, 7]), example(), example(y=[0])]
    write_records(tmp_path / "data/a.tfrecord", records[:300])
    write_records(tmp_path / "data/b.tfrecord", odd)
    strata = draw(tmp_path / "data", tmp_path / "s", size=100, label="y")["strata"]
    assert sum(stratum["rows"] for stratum in strata) == 304
    assert example() in drawn(tmp_path / "s", read_records)["y missing or rare"]


@pytest.mark.parametrize("text", ["y\n1\n", "y\n" + "1\n" * 30, "y\n" + "a\nb\nc\n" * 30])
def test_tiny_and_featureless_files(tmp_path, text):
    (tmp_path / "d.csv").write_text(text)
    draw(tmp_path / "d.csv", tmp_path / "s", size=10, label="y")
    found = everything(drawn(tmp_path / "s", lambda path: path.read_text().split()[1:]))
    assert len(found) == min(10, text.count("\n") - 1)


def test_bad_input_is_named_and_leaves_the_old_sample(tmp_path, records):
    good = write_records(tmp_path / "data/a.tfrecord", records[:200])
    draw(good, tmp_path / "s", size=20)
    before = contents(tmp_path / "s")
    packed = write_records(tmp_path / "cut.tfrecord.gz", records, "GZIP")
    packed.write_bytes(packed.read_bytes()[:-4000])
    (tmp_path / "data/b.tfrecord").write_bytes(good.read_bytes()[:-5])
    (tmp_path / "bare.csv").write_text("39,clerk,0\n50,cook,1\n")
    (tmp_path / "head.csv").write_text("a,b\n")
    (tmp_path / "one.tsv").write_text("a\tb\n1\t2\n")
    (tmp_path / "two.tsv").write_text("b\ta\n1\t2\n")
    (tmp_path / "d.jsonl").write_text('{"a": 1}\n')
    for data, settings, message in [
        (good, {"label": "zones"}, "no column 'zones'. Did you mean 'zone'"),
        (good, {"by": ["image"]}, "'image' does not hold one number or word"),
        (good, {"label": "tags"}, "'tags' does not hold one number or word"),
        (tmp_path / "data", {}, "b.tfrecord is truncated"),
        (packed, {}, "cut.tfrecord.gz is truncated"),
        (tmp_path / "bare.csv", {}, "may be a row of data"),
        (tmp_path / "head.csv", {}, "has no rows"),
        (tmp_path / "*.tsv", {}, "differ in their columns"),
        (tmp_path / "d.jsonl", {}, "is not TFRecords, CSV or Parquet"),
    ]:
        with pytest.raises(DataError, match=message):
            draw(data, tmp_path / "s", **settings)
        assert contents(tmp_path / "s") == before


def test_only_a_sample_is_ever_replaced(tmp_path, records, monkeypatch):
    data = write_records(tmp_path / "data/a.tfrecord", records[:200])
    for name in ["notes.txt", "sample.json", "stratum-00-00.tfrecord"]:
        (tmp_path / "s").mkdir()
        (tmp_path / "s" / name).write_text("{}")
        with pytest.raises(JobError, match=f"holds {name}, which is no part"):
            draw(data, tmp_path / "s")
        assert contents(tmp_path / "s") == {name: b"{}"}
        shutil.rmtree(tmp_path / "s")
    with pytest.raises(JobError, match="mixed with its data"):
        draw(data.parent, data.parent / "s")
    with monkeypatch.context() as patch, pytest.raises(Exception, match="division"):
        patch.setattr("estrata.storage.write_json", lambda path, manifest: 1 / 0)
        draw(data, tmp_path / "s", size=100)
    assert contents(tmp_path / "s") and not (tmp_path / "s/sample.json").exists()
    draw(data, tmp_path / "s", size=10)
    assert len(contents(tmp_path / "s")) == 10 + 4 + 1
    with pytest.raises(JobError, match="mixed with its data"):
        draw(tmp_path / "s/stratum-*", tmp_path / "s")


@pytest.mark.slow
def test_the_command_passes_beam_its_options(tmp_path, records):
    data = write_records(tmp_path / "a.tfrecord", records)
    settings = ["--size", 300, "--label", "y", "--by", "zone"]
    beam = ["--direct_num_workers", "2", "--direct_running_mode=multi_processing"]
    done = support.estrata("sample", data, "-o", tmp_path / "a", *settings, "--", *beam)
    assert "Drew 300 of 3,000 records" in done.stdout
    draw(data, tmp_path / "b", size=300, label="y", by=["zone"])
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert any(name.startswith("zone = rare") for name in drawn(tmp_path / "a", read_records))


def test_files_and_folder_may_be_in_a_store(tmp_path, records):
    data = write_records(tmp_path / "a.tfrecord.gz", records[:300], "GZIP")
    draw(f"file://{data}", f"file://{tmp_path}/s", size=20, by=["zone"])
    found = everything(drawn(tmp_path / "s", lambda path: read_records(path, "GZIP")))
    assert len(set(found)) == 20 and set(found) <= set(records)


def test_another_word_for_missing_is_no_number(tmp_path):
    (tmp_path / "d.csv").write_text("x,z\n" + "1,a\n2,a\n-999,a\n" * 20)
    options = ReadOptions(missing=("-999",))
    strata = draw(tmp_path / "d.csv", tmp_path / "s", size=20, by=["x"], read_options=options)[
        "strata"
    ]
    assert [stratum["name"] for stratum in strata] == ["x missing or rare", "x = 1", "x = 2"]


@pytest.mark.slow
def test_an_unchanged_estimator_gets_the_whole_sets_metrics(tmp_path, records):
    data = write_records(tmp_path / "a.tfrecord", records)
    draw(data, tmp_path / "s", size=500, label="y")
    wanted = {
        "x": tf.io.FixedLenFeature([1], tf.float32),
        "y": tf.io.FixedLenFeature([1], tf.int64),
    }

    def read(filenames):
        batches = tf.data.TFRecordDataset(filenames).batch(100)
        return batches.map(lambda b: tf.io.parse_example(b, wanted)).map(lambda f: (f, f["y"]))

    config = tf.estimator.RunConfig(str(tmp_path / "model"), tf_random_seed=0)
    model = tf.estimator.LinearClassifier([tf.feature_column.numeric_column("x")], config=config)
    sample = estrata.Sample(tmp_path / "s")
    found, _ = estrata.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(lambda: read([str(data)]).repeat(), 300),
        tf.estimator.EvalSpec(sample.input_fn(read)),
    )
    full = model.evaluate(lambda: read([str(data)]), name="full")
    assert found["label/mean"] == pytest.approx(full["label/mean"])
    for name in ["loss", "accuracy", "auc"]:
        assert found[f"{name}/low"] <= full[name] <= found[f"{name}/high"]
    assert found["loss/high"] - found["loss/low"] < 0.2 * full["loss"]


def test_a_folder_that_cannot_be_written_is_named_before_the_work(tmp_path, monkeypatch):
    def read_only(path, **_):  # Permissions would not hold back the root user.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    (tmp_path / "d.csv").write_text("y\n1\n")
    monkeypatch.setattr(os, "makedirs", read_only)
    with pytest.raises(JobError, match=r"written to \S+/s: Read-only file system\. Name a folder"):
        draw_sample([f"{tmp_path}/d.csv"], f"{tmp_path}/s", SampleOptions(), on_stage=pytest.fail)


def test_every_label_counts_in_the_strata(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(4000, 3)), columns=["x", "a", "b"])
    frame.loc[:3, "a"], frame.loc[4:7, "b"] = 30, 30
    frame["sold"] = np.where(frame.index % 100 == 50, "yes", "no")
    frame.loc[2000:, "a"] = None
    frame.to_csv(tmp_path / "d.csv", index_label="id")
    draw(tmp_path / "d.csv", tmp_path / "s", size=400, label=["a", "b", "sold"])
    rows = pd.concat(map(pd.read_csv, estrata.Sample(tmp_path / "s").filenames))
    assert set(range(8)) <= set(rows.id) and (rows.sold == "yes").sum() >= 35
