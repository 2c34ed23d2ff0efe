"""Every kind of store behaves as a local folder does, and a bucket is asked for little."""

import errno
import glob
import gzip
import io
import os
import random

import pytest

from estrata import storage
from estrata.data.files.remote import open_input

TREE = [
    "a.csv",
    "b.txt",
    ".h.csv",
    "x/c.csv",
    "x/y/d.csv",
    "x/y/z/e é.csv",
    "x/.g/f.csv",
    "x.1/g.csv",
]


@pytest.fixture(params=["local", "file", pytest.param("gs", marks=pytest.mark.slow)])
def root(request, tmp_path):
    if request.param == "gs":
        bucket = request.getfixturevalue("bucket")
        bucket.page = 2
        return f"{bucket.url}/root"
    return f"file://{tmp_path}/root" if request.param == "file" else f"{tmp_path}/root"


def plant(root):
    for name in TREE:
        storage.write_bytes(f"{root}/{name}", name.encode())


def test_patterns_find_what_pythons_glob_finds(root, tmp_path):
    plant(root)
    plant(f"{tmp_path}/same")
    patterns = "*.csv **/*.csv x/**/*.csv */*.csv x* **/y/* x/*/[d-e].csv **/?.csv .* a.csv no/* no"
    for pattern in patterns.split():
        expected = glob.glob(pattern, root_dir=tmp_path / "same", recursive=True)
        assert storage.glob(f"{root}/{pattern}") == sorted(f"{root}/{name}" for name in expected)
    files = filter(storage.is_plain_file, storage.glob(f"{root}/x/**"))
    assert [os.path.basename(path) for path in files] == ["c.csv", "d.csv", "e é.csv"]


def test_files_and_folders_are_listed_copied_and_removed(root):
    plant(root)
    assert storage.list_folder(root) == ["a.csv", "b.txt", "x", "x.1"]
    visible = ["a.csv", "b.txt", "x/c.csv", "x/y/d.csv", "x/y/z/e é.csv", "x.1/g.csv"]
    assert list(storage.files_under(root)) == visible
    assert storage.stats_under(root) == {name: storage.stat(f"{root}/{name}") for name in visible}
    assert storage.is_folder(f"{root}/x") and not storage.is_plain_file(f"{root}/x")
    assert storage.exists(f"{root}/a.csv") and not storage.exists(f"{root}/a")
    assert storage.read_json(f"{root}/x") is None and storage.list_folder(f"{root}/a.csv") == []
    storage.copy(f"{root}/a.csv", f"{root}/new/a")
    assert storage.read_bytes(f"{root}/new/a") == b"a.csv"
    storage.remove(f"{root}/x")
    storage.remove_if_empty(f"{root}/new")
    assert list(storage.files_under(root)) == ["a.csv", "b.txt", "new/a", "x.1/g.csv"]
    with pytest.raises(FileNotFoundError):
        storage.copy(f"{root}/x/c.csv", f"{root}/other")


def test_a_model_is_copied_with_its_hidden_assets_and_its_graph_last(root):
    names = ["assets/.vocabulary", "variables/variables.index", "saved_model.pb"]
    for name in names:
        storage.write_bytes(f"{root}/model/{name}", b"x")
    copied = []
    storage.copy_model(f"{root}/model", "to", lambda source, target: copied.append(target))
    assert copied == [f"to/{name}" for name in names]


def test_a_write_that_fails_leaves_the_old_file(root):
    storage.write_bytes(f"{root}/f", b"old")
    with pytest.raises(KeyError), storage.open_write(f"{root}/f") as file:
        file.write(b"new")
        raise KeyError
    assert storage.read_bytes(f"{root}/f") == b"old"


@pytest.mark.parametrize("path", ["s3://b/f.csv", "https://example.com/f.csv", "abfss://b/f"])
def test_a_store_that_cannot_be_reached_is_refused_by_name(path):
    for call in (storage.require_reachable, storage.exists, storage.read_bytes):
        with pytest.raises(OSError, match=f"cannot reach {path.partition(':')[0]}://"):
            call(path)


@pytest.mark.parametrize("size", [0, 1, 1 << 16, 700_001])
@pytest.mark.parametrize("open_file", [storage.open_read, open_input])
def test_reads_and_seeks_in_a_bucket_give_the_files_bytes(bucket, size, open_file):
    chance = random.Random(size)
    content = chance.randbytes(size)
    with open_file(bucket.put("f", content)) as remote, io.BytesIO(content) as local:
        for _ in range(150):
            calls = [
                ("read", chance.choice([0, 1, 100, 70_000, 200_000])),
                ("readline", 1000 if open_file is open_input else 2),
                ("seek", chance.randrange(size + 10)),
                ("seek", -chance.randrange(size + 1), os.SEEK_END),
                ("read",),
                ("tell",),
            ]
            name, *arguments = chance.choices(calls, [8, 3, 2, 1, 1, 1])[0]
            assert getattr(remote, name)(*arguments) == getattr(local, name)(*arguments)


def test_a_seek_fetches_its_range_and_a_stream_takes_few_requests(bucket):
    content = random.Random(0).randbytes(20 << 20)
    with storage.open_write(f"{bucket.url}/f.gz") as file:  # Large enough to go up in a session.
        file.write(gzip.compress(content, 0))
    bucket.requests.clear()
    with storage.open_read(f"{bucket.url}/f.gz") as file:
        file.seek(5 << 20)
        file.read(100_000)
    assert [request.downloaded for request in bucket.requests] == [100_000]
    with open_input(f"{bucket.url}/f.gz") as file, gzip.open(file) as unpacked:
        assert unpacked.read() == content
    assert len(bucket.requests) < 15 and bucket.downloaded < 1.01 * len(content)


def test_a_file_that_another_process_rewrites_is_read_whole_and_at_once(bucket):
    for text in (b'{"step": 1000000}', b'{"step": 2}', b'{"step": 30000000000}'):
        path = bucket.put("progress.json", text)
        assert storage.stat(path).size == len(text) and storage.read_bytes(path) == text
    with storage.open_read(bucket.put("large", bytes(1 << 20))) as file:
        file.read(10)
        bucket.put("large", b"x" * (1 << 20))
        with pytest.raises(OSError) as raised:
            file.read()
    assert raised.value.errno == errno.ESTALE


def test_rewrites_keep_to_the_rate_and_outlast_failures(bucket):
    bucket.failures = 0.45
    for index in range(2):
        storage.write_json(f"{bucket.url}/f.json", index)
    for _ in range(10):
        assert storage.read_json(f"{bucket.url}/f.json") == 1
    statuses = {request.status for request in bucket.requests}
    assert 503 in statuses and 429 not in statuses


def test_a_bucket_tells_a_checksum_without_a_download(bucket):
    assert storage.checksum(bucket.put("f", b"123456789")) == "crc32c:e3069283"
    assert [request.verb for request in bucket.requests] == ["stat"]
    with pytest.raises(FileNotFoundError, match="gs://other/f"):
        storage.write_bytes("gs://other/f", b"")
