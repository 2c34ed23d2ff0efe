"""Damaged checkpoints, odd paths and other people's files, under a user's own Estimator."""

import shutil
import sys

import pytest
import tensorflow as tf

from estrata import EstrataError, storage, train_and_evaluate
from estrata.lifecycle.evaluator.exporting import publish
from estrata.prediction.saved_model import SavedModel
from serving import push
from tests.estrata.lifecycle.test_lifecycle import counter, receiver
from tests.servers import Server
from tests.support import ROOT, estrata, trips, write_job

ODD = 'data [old] *?\\ "it\'s" 100%d é中'


def digits():
    """Each row is another decimal digit of the total, which so shows how often each was read."""
    return tf.data.Dataset.from_tensor_slices([10.0**power for power in range(7)]).batch(1)


def train(folder, steps, keep=5, saver=None):
    def model_fn(features, mode):
        spec = counter(folder).model_fn(features, None, mode, None)
        return spec._replace(scaffold=tf.compat.v1.train.Scaffold(saver=saver and saver()))

    config = tf.estimator.RunConfig(str(folder), save_checkpoints_steps=1, keep_checkpoint_max=keep)
    estimator = tf.estimator.Estimator(model_fn, config=config)
    exporter = tf.estimator.FinalExporter("final", receiver)
    metrics, (export,) = train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(digits, steps),
        tf.estimator.EvalSpec(digits, exporters=exporter),
    )
    assert estimator.get_variable_value("total") == pytest.approx(metrics["loss"])
    return round(metrics["loss"]), export.decode()


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four-steps")
    train(folder, 4)
    return folder


@pytest.fixture
def model(four_steps, tmp_path):
    return shutil.copytree(four_steps, tmp_path / "model")


@pytest.mark.parametrize(
    ("pattern", "resumed"),
    [("model.ckpt-4.data-*", 3), ("model.ckpt-4.index", 3), ("model.ckpt-[234].data-*", 1)],
)
def test_training_resumes_from_the_newest_whole_checkpoint(model, caplog, pattern, resumed):
    for path in model.glob(pattern):
        truncate(path)
    assert train(model, 6)[0] == 111111
    assert f"model.ckpt-4 is damaged; resuming from model.ckpt-{resumed}." in caplog.text


@pytest.mark.parametrize("content", [b"", b'model_checkpoint_path: "mod', b"\xff\x00"])
def test_a_damaged_state_file_is_written_again(model, caplog, content):
    (model / "checkpoint").write_bytes(content)
    assert train(model, 5)[0] == 11111
    assert "checkpoint is damaged; resuming from model.ckpt-4." in caplog.text


def test_a_damaged_last_checkpoint_is_trained_again_only_if_the_export_needs_it(model):
    truncate(next(model.glob("model.ckpt-4.data-*")))
    (export,) = model.glob("export/final/*")
    specs = (
        tf.estimator.TrainSpec(digits, 4),
        tf.estimator.EvalSpec(digits, exporters=tf.estimator.FinalExporter("final", receiver)),
    )
    assert train_and_evaluate(counter(model), *specs)[1] == [bytes(export)]
    shutil.rmtree(export)
    assert train(model, 4)[0] == 1111


def test_with_no_whole_checkpoint_the_error_says_what_to_do(model):
    for path in model.glob("*.index"):
        truncate(path)
    with pytest.raises(EstrataError, match="no intact checkpoint"):
        train(model, 6)
    (model / "checkpoint").unlink()
    assert train(model, 2)[0] == 11


def test_training_a_copy_leaves_the_checkpoints_of_the_original(tmp_path):
    def saver():  # Unlike Estimator's own, it lists absolute paths.
        return tf.compat.v1.train.Saver(max_to_keep=1)

    train(tmp_path / "original", 1, saver=saver)
    assert (
        train(shutil.copytree(tmp_path / "original", tmp_path / "copy"), 3, saver=saver)[0] == 111
    )
    assert (tmp_path / "original/model.ckpt-1.index").exists()


def test_foreign_files_stay_and_a_killed_savers_drafts_go(model):
    (export,) = model.glob("export/final/*")
    (export / "saved_model.pb").unlink()
    foreign = ["checkpoint.tmp", "graph.pbtxt.tmp.txt", "model.ckpt-notes.tmp"]
    foreign += ["model.ckpt-best_temp/a", "model.ckpt-4_temp/a", f"{export}/variables/a"]
    for folder in ("scratch", "members", "positions", "evaluations", "concluded", "exports/final"):
        for name in ("notes.txt", "a.b.json", "99.json", "98.json/a", "4 (copy).json"):
            foreign.append(f".estrata/{folder}/{name}")
    foreign.append(".estrata/exports/notes.txt")
    drafts = ["checkpoint.tmp" + "0a" * 16, "model.ckpt-4_temp/part-00000-of-00001.index"]
    for name in [*foreign, *drafts]:
        storage.write_bytes(str(model / name), b'{"mine": 1}')
    assert [train(model, steps)[0] for steps in (4, 5)] == [1111, 11111]
    assert {(model / name).read_bytes() for name in foreign} == {b'{"mine": 1}'}
    assert not any((model / name).exists() for name in drafts)
    assert [path.name for path in export.glob("variables/*")] == ["a"]


def test_publishing_keeps_what_is_in_the_way(tmp_path):
    for name in ("staged/saved_model.pb", "1/notes"):
        storage.write_bytes(str(tmp_path / name), b"x")
    publish(str(tmp_path / "staged"), str(tmp_path / "1"))
    assert storage.list_folder(str(tmp_path / "1")) == ["notes", "saved_model.pb"]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_any_local_path_trains_resumes_pushes_and_loads(tmp_path, scheme):
    folder = f"{scheme}{tmp_path}/{ODD}"
    train(folder + "/model", 2, keep=1)
    total, export = train(folder + "/model", 3, keep=1)
    assert (total, export.startswith(folder)) == (111, True)
    assert len(list((tmp_path / ODD / "model").glob("*.index"))) == 1
    push.push(export, folder + "/base")
    assert SavedModel(folder + "/base/1").run("serving_default", {"input": 0})["output"] == 111


def test_a_wildcard_in_the_path_does_not_delete_a_neighbours_checkpoints(model):
    train(model.with_name("mode?"), 3, keep=1)
    assert len(list(model.glob("*.index"))) == 4


def test_a_pattern_in_a_stores_path_is_refused_before_training():
    with pytest.raises(EstrataError, match="as a pattern"):
        train("ram://bucket/data [old]", 1)


@pytest.mark.slow
def test_the_commands_work_under_any_path_and_say_when_they_fall_back(tmp_path):
    folder = tmp_path / ODD
    job = write_job(folder, trips(500), train={"max_steps": 200, "checkpoint_steps": 100})
    estrata("run", job, "--job-dir", folder / "run")
    truncate(next((folder / "run").glob("model.ckpt-200.data-*")))
    shutil.rmtree(folder / "run/export")
    assert "resuming from model.ckpt-100" in estrata("run", job, "--job-dir", folder / "run").stdout
    estrata("predict", folder / "run", folder / "train.csv", "-o", folder / "out.csv")
    assert len((folder / "out.csv").read_text().splitlines()) == 501
    estrata("push", "--job-dir", folder / "run", "--to", folder / "base")
    with Server(f"--model_base_path={folder}/base") as server:
        assert server.available() == {1}


@pytest.mark.slow
def test_a_ps_saves_under_any_path(tmp_path):
    script = [sys.executable, ROOT / "examples/sine.py", tmp_path / ODD]
    estrata("launch", "--ps", 1, "--no-evaluator", "--log-dir", tmp_path, "--", *script)
    assert len(list((tmp_path / ODD).glob("export/final/*/saved_model.pb"))) == 1
