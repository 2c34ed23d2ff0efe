"""Data in a bucket: what is downloaded, and that it is read as a local file is."""

import collections
import errno
import gzip
import random
import tempfile

import pytest
import tensorflow as tf

from benchmarks.bucket_data import prepare, put_trips
from estrata.data import scratch
from estrata.data.files import remote
from estrata.data.files.discovery import find_files
from estrata.data.files.tfrecord import tf_records
from estrata.errors import DataError
from estrata.sampling.draw import draw_sample
from estrata.sampling.survey import SampleOptions
from tests.estrata.sampling.test_draw import write_records
from tests.support import export_of, trips
from tests.trainer.data.test_prepare import shard_records
from trainer.prediction.batch import batch_predict
from trainer.prediction.predict import predict

slow = pytest.mark.slow


def asked_about(bucket, prefix):
    """The requests for the files below a folder, and not for the folder itself."""
    names = set(bucket.names(prefix))
    return [request for request in bucket.requests if request.name in names]


@slow
def test_preparation_downloads_its_input_once(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("estrata.data.files.formats.CHUNK_BYTES", 200_000)
    monkeypatch.setattr("trainer.data.preparation.writing._SHARD_BYTES", 200_000)
    inputs = [
        ("csv", 25_000, 1),
        ("csv.gz", 30_000, 3),
        ("parquet", 30_000, 2),
        ("tfrecord", 500, 2),
    ]
    size = sum(put_trips(bucket, f"in/rows.{kind}", *counts, tmp_path) for kind, *counts in inputs)
    prepare(f"{bucket.url}/in", f"{bucket.url}/run")
    assert sum(each.downloaded for each in asked_about(bucket, "in") if each.verb == "read") == size
    assert bucket.downloaded <= 4 * size
    prepare(str(bucket.download("in", tmp_path / "in")), str(tmp_path / "local"))
    from_bucket = bucket.download("run", tmp_path / "run")
    assert shard_records(from_bucket).tobytes() == shard_records(tmp_path / "local").tobytes()


@slow
def test_a_shuffle_in_the_bucket_downloads_each_row_once(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("estrata.data.runner.is_local", lambda arguments: False)
    monkeypatch.setattr("trainer.data.preparation.writing._SHARD_BYTES", 100_000)
    monkeypatch.setattr("estrata.data.files.small_files._MAX_FILES", 1)
    put_trips(bucket, "rows.csv", 30_000, 4, tmp_path)
    prepare(f"{bucket.url}/rows.csv", f"{bucket.url}/run")
    spills = [request for request in bucket.requests if "/spill/" in request.name]
    downloads = [request.downloaded for request in spills if request.verb == "read"]
    assert len(downloads) > 20
    assert sum(downloads) <= sum(request.uploaded for request in spills)


@slow
def test_sampling_and_predicting_ask_once_for_each_file(bucket, finished, tmp_path):
    export = str(export_of(finished("regression") / "run"))
    commands = {
        "sample": lambda data: draw_sample(data, f"{bucket.url}/s", SampleOptions(20, by=["size"])),
        "predict": lambda data: predict(export, data, str(tmp_path / "out.csv"), {}),
        "batch": lambda data: batch_predict(export, data, f"{bucket.url}/out", "csv", {}, []),
    }
    for name, command in commands.items():
        for seed in range(4):
            bucket.put(f"for-{name}/{seed}.csv", trips(100, seed).to_csv(index=False).encode())
        command([f"{bucket.url}/for-{name}"])
        verbs = collections.Counter(each.verb for each in asked_about(bucket, f"for-{name}"))
        assert verbs == {"read": 4}, name


@pytest.mark.parametrize("room", [0, 300, 10_000])
def test_any_range_is_read_rightly_however_little_can_be_kept(bucket, monkeypatch, room):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(remote, "_MAX_CACHED_BYTES", room)
    monkeypatch.setattr(remote, "_cache_by_process", {})
    chance = random.Random(0)
    path = bucket.put("file", data := chance.randbytes(3000))
    for _ in range(6):
        with remote.open_input(path) as file:
            for start, size in [(chance.randrange(3100), chance.randrange(1500)) for _ in range(3)]:
                file.seek(start)
                assert file.read(size) == data[start : start + size]


@pytest.mark.parametrize(("size", "later"), [(100, 101), (100, 99), (3 << 20, 3 << 20)])
def test_a_file_that_is_replaced_is_never_read_in_part(bucket, size, later):
    path = bucket.put("rows.csv", b"a" * size)
    bucket.objects["rows.csv"].about["updated"] = "2020-01-01T00:00:00.000Z"
    (before,) = find_files([path])
    (after,) = find_files([bucket.put("rows.csv", b"b" * later)])
    assert remote.open_input(after).read() == b"b" * later
    with pytest.raises(DataError, match="changed while it was being read"):
        remote.open_input(before).read()


def test_tfrecords_are_read_as_tensorflow_reads_them_and_any_damage_is_seen(tmp_path):
    records = [b"", b"one", random.Random(0).randbytes(3 << 20), b"", b"last"]
    for compression in ("", "GZIP"):
        path = str(write_records(tmp_path / "whole", records, compression))
        stock = list(tf.compat.v1.io.tf_record_iterator(path, compression))
        assert list(tf_records(path, compression.lower() or None)) == stock == records
    whole = write_records(tmp_path / "small", [b"one", b"other"]).read_bytes()
    flipped = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
    cut = [whole[:n] for n in range(1, len(whole)) if n != 19]
    for damaged in flipped + cut:
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(DataError, match="truncated or damaged at record"):
            list(tf_records(str(tmp_path / "damaged"), None))
    (tmp_path / "damaged").write_bytes(gzip.compress(whole)[:-8])
    with pytest.raises(DataError, match="truncated or damaged"):
        list(tf_records(str(tmp_path / "damaged"), "gzip"))


def test_a_local_scratch_folder_gives_way_when_full_and_is_never_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "estrata-scratch-killed/train").mkdir(parents=True)
    tried = []

    def work(folder):
        tried.append(folder)
        if folder.startswith(str(tmp_path)):
            (tmp_path / folder / "rows").touch()
            scratch.with_scratch(print, "ram://another", [], [])
            assert [path.name for path in tmp_path.glob("*/*")] == ["rows"]
            raise OSError(errno.ENOSPC, "No space left on device")

    scratch.with_scratch(work, "ram://shared", [], [])
    assert tried[1:] == ["ram://shared"]
    assert not list(tmp_path.iterdir())
    assert scratch.with_scratch(str, "ram://shared", [], ["--runner=FlinkRunner"]) == "ram://shared"
