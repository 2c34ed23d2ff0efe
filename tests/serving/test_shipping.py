"""Writes and pushes that fail, race or are killed; and the MLflow model away from estrata."""

import concurrent.futures
import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
import tensorflow as tf

from estrata import storage
from estrata.errors import ServingError
from serving import push
from tests.serving.test_serving import adder
from tests.support import export_of, run, trips, wait_for

FILES = ["assets/a", "saved_model.pb", "variables/variables.index"]


@pytest.fixture(params=["", "file://", "ram://"])
def base(request, tmp_path):
    if request.param == "ram://":
        return f"ram://{tmp_path.name}/base"
    return f"{request.param}{tmp_path}/base"


def model(folder, text):
    for name in FILES:
        storage.write_bytes(str(folder / text / name), text.encode())
    return str(folder / text)


def contents(folder):
    return {n: storage.read_bytes(f"{folder}/{n}").decode() for n in storage.files_under(folder)}


def names(folder):
    return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))


def test_a_failed_write_leaves_the_good_file(base):
    storage.write_bytes(f"{base}/file", b"good")
    with pytest.raises(ZeroDivisionError), storage.open_write(f"{base}/file") as file:
        file.write(b"frag")
        file.write(1 / 0)
    assert (names(base), contents(base)) == (["file"], {"file": "good"})


def test_the_loser_of_two_pushes_leaves_the_winners_version(base, tmp_path, monkeypatch):
    copy, won = storage.copy, []

    def overtaken_at_the_first_file(source, target):
        monkeypatch.undo()
        won.append(str(push.push(model(tmp_path, "won"), base).version))
        copy(source, target)

    monkeypatch.setattr(storage, "copy", overtaken_at_the_first_file)
    with pytest.raises(ServingError, match="Another push"):
        push.push(model(tmp_path, "loser"), base)
    assert (names(base), contents(f"{base}/{won[0]}")) == (won, dict.fromkeys(FILES, "won"))


def test_a_push_says_when_the_live_version_was_removed_meanwhile(base, tmp_path):
    push.push(model(tmp_path, "live"), base)
    with pytest.raises(ServingError, match="Version 1 was removed"):
        push.push(model(tmp_path, "next"), base, storage.remove)


def test_a_write_error_with_no_errno_keeps_its_text(base, tmp_path, monkeypatch):
    def fail(source, target):
        raise OSError("the store is down")

    monkeypatch.setattr(storage, "copy", fail)
    with pytest.raises(ServingError, match="the store is down"):
        push.push(model(tmp_path, "next"), base)


def test_racing_pushes_never_mix_or_share_a_version(base, tmp_path):
    def race(text, start):
        try:
            return {push.push(model(tmp_path, text), base, lambda _: start.wait(30)).version: text}
        except ServingError:
            return {}

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        claims = []
        for turn in range(3):
            start = threading.Barrier(3)
            results = list(pool.map(race, [f"{who}{turn}" for who in "abc"], [start] * 3))
            assert any(results)
            claims += [claim for result in results for claim in result.items()]
    assert names(base) == sorted(str(version) for version, _ in claims)
    for version, text in claims:
        assert contents(f"{base}/{version}") == dict.fromkeys(FILES, text)


def test_a_hidden_asset_is_pushed(base, tmp_path):
    source = model(tmp_path, "a")
    storage.write_bytes(f"{source}/assets/.vocabulary", b"words")
    push.push(source, base)
    assert storage.read_bytes(f"{base}/1/assets/.vocabulary") == b"words"


def test_a_failed_push_removes_only_what_it_wrote(tmp_path, monkeypatch):
    source, copy = model(tmp_path, "a"), storage.copy

    def copy_until_the_graph(source, target):
        if source.endswith(".pb"):
            (tmp_path / "base/1/notes").write_text("mine")
            raise OSError(errno.EIO, "the store is down")
        copy(source, target)

    monkeypatch.setattr(storage, "copy", copy_until_the_graph)
    with pytest.raises(ServingError, match="the store is down"):
        push.push(source, f"file://{tmp_path}/base")
    assert contents(str(tmp_path / "base")) == {"1/notes": "mine"}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_live_push_is_left_alone_and_a_killed_one_is_cleared_up(tmp_path, scheme):
    base, stuck = tmp_path / "base", model(tmp_path, "stuck")
    os.mkfifo(f"{stuck}/variables/z")  # Copying it blocks.
    script = "import sys; from serving.push import push; push(*sys.argv[1:])"
    with subprocess.Popen([sys.executable, "-c", script, stuck, f"{scheme}{base}"]) as process:
        try:
            (copied,) = wait_for(lambda: list(base.glob("*/variables/*.index")), "the push")
            first = push.push(model(tmp_path, "first"), f"{scheme}{base}").version
            assert copied.exists()
        finally:
            process.send_signal(signal.SIGKILL)
    version = push.push(model(tmp_path, "next"), f"{scheme}{base}").version
    assert sorted(os.listdir(base)) == [str(first), str(version)]
    assert contents(f"{base}/{version}") == dict.fromkeys(FILES, "next")


def test_a_stage_with_no_note_goes_once_it_is_old(tmp_path):
    old, fresh, foreign = ".push-" + "a" * 32, ".push-" + "b" * 32, ".push-notes"
    for name in (old, fresh, foreign):
        (tmp_path / "base" / name).mkdir(parents=True)
    for name in (old, foreign):
        os.utime(tmp_path / "base" / name, (0, 0))
    push.push(model(tmp_path, "a"), str(tmp_path / "base"))
    assert sorted(os.listdir(tmp_path / "base")) == [fresh, foreign, "1"]


def test_rollback_refuses_a_version_that_does_not_load(tmp_path):
    base = tmp_path / "base"
    for amount in (1, 2, 3):
        push.push(adder(tmp_path, amount), str(base))
    next(base.glob("2/variables/*.data-*")).write_bytes(b"junk")
    with pytest.raises(ServingError, match="Version 2 cannot be served"):
        push.roll_back(str(base))
    assert push.roll_back(str(base), 1) == (1, 4)


WITHOUT_ESTRATA = """
import importlib.util, sys
sys.path += sys.argv[2:]  # Unlike `site`, this does not follow an editable install.
assert not any(map(importlib.util.find_spec, ["estrata", "trainer", "serving", "cloudml"]))
import mlflow, pandas
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_pickle("rows"))["prediction"].sum())
"""


@pytest.mark.slow
def test_the_mlflow_model_loads_without_estrata(finished, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    from trainer import pyfunc

    export = str(export_of(finished("regression") / "run"))
    path = pyfunc.save(export, str(tmp_path), "run", "model")
    requirements = (tmp_path / "model/requirements.txt").read_text()
    assert "tensorflow==" in requirements
    assert "estrata" not in requirements
    trips(50).to_pickle(tmp_path / "rows")
    libraries = os.path.dirname(os.path.dirname(mlflow.__file__))
    done = run(sys.executable, "-I", "-S", "-c", WITHOUT_ESTRATA, path, libraries, cwd=tmp_path)
    expected = pyfunc._load_pyfunc(export).predict(trips(50))["prediction"].sum()
    assert float(done.stdout) == pytest.approx(expected)


def test_pushes_to_a_bucket_leave_only_whole_versions(bucket, tmp_path):
    base = f"{bucket.url}/base"
    pushed = [push.push(model(tmp_path, text), base) for text in ("a", "b", "b")]
    assert pushed == [(1, True), (2, True), (2, False)]
    assert sorted(bucket.names("base")) == sorted(f"base/{v}/{n}" for v in "12" for n in FILES)
    assert contents(f"{base}/2") == dict.fromkeys(FILES, "b")
