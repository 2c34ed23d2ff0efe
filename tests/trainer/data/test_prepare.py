import errno
import multiprocessing
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estrata import progress
from estrata.data.arrow_files import read_parquet
from estrata.data.files import formats
from estrata.data.pipeline_progress import show_progress
from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.errors import DataError, JobError
from estrata.sampling.randomness import shuffled_positions
from tests.support import eval_rows, prepare, snapshot, trips, wait_for, write_job
from trainer.data.manifest import Prepared
from trainer.data.preparation import split as split_pipeline
from trainer.data.preparation import writing
from trainer.data.stored import record_type
from trainer.runs.ownership import owning


def numbered(rows):
    return pd.DataFrame(
        {"x": np.arange(rows), "c": [f"c{i // 2}" for i in range(rows)], "y": np.arange(rows) * 0.5}
    )


def shard_records(job_dir):
    manifest = Prepared(str(job_dir)).require_manifest()
    files = sorted((job_dir / "prepared/train").iterdir())
    return np.concatenate([np.fromfile(file, record_type(manifest.table)) for file in files])


@settings(max_examples=50)
@given(st.integers(1, 3000), st.integers(0, 2**40))
def test_shuffled_positions_are_a_permutation(total, seed):
    assert sorted(shuffled_positions(np.arange(total), total, seed)) == list(range(total))


def test_every_row_is_as_likely_to_be_held_out_and_neighbours_are_independent():
    held = np.array([shuffled_positions(np.arange(100), 100, seed) < 20 for seed in range(3000)])
    assert np.abs(held.mean(0) - 0.2).max() < 0.035
    assert (held[:, 1:] & held[:, :-1]).mean() == pytest.approx(20 * 19 / (100 * 99), abs=0.002)


def test_each_labelled_row_goes_to_exactly_one_place_and_shards_are_shuffled(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 5000)
    frame = numbered(2000)
    frame.loc[::10, "y"] = None
    manifest = prepare(write_job(tmp_path, frame, "y"))
    trained = shard_records(tmp_path / "run")["numbers"][:, 0]
    held_out = eval_rows(tmp_path / "run")["x"]
    assert sorted([*trained, *held_out]) == list(frame.dropna()["x"])
    assert len(held_out) == pytest.approx(360, abs=50)
    assert manifest.rows.model_dump() == {
        "train": len(trained),
        "eval": len(held_out),
        "sample": len(held_out),
        "unlabelled": 200,
        "validation": len(trained) // 10,
    }
    assert abs(np.corrcoef(trained, np.arange(len(trained)))[0, 1]) < 0.1
    assert len(list((tmp_path / "run/prepared/train").iterdir())) > 3


def test_statistics_come_from_training_rows_only(tmp_path):
    manifest = prepare(write_job(tmp_path, numbered(500), "y"))
    training = numbered(500).drop(eval_rows(tmp_path / "run")["x"].astype(int))
    assert manifest.statistics.label_mean[0] == pytest.approx(training["y"].mean())
    assert set(manifest.statistics.quantities[0].knots) <= set(training["x"])
    twice = training["c"].value_counts().loc[lambda counts: counts > 1].index
    assert set(manifest.statistics.vocabularies["c"]) == set(twice)


@pytest.mark.parametrize("split", ["random", {"time": "start"}])
def test_the_result_does_not_depend_on_splits_or_workers(tmp_path, monkeypatch, split):
    monkeypatch.setattr(split_pipeline, "_SAMPLE_ROWS", 1500)
    job = write_job(tmp_path, trips(4000), data={"split": split}, eval={"sample_size": 200})
    prepare(job, tmp_path / "one")
    monkeypatch.setattr(formats, "CHUNK_BYTES", 20_000)
    manifest = prepare(job, tmp_path / "many", beam=["--direct_num_workers=3"])
    assert manifest.eval_files > 5
    assert shard_records(tmp_path / "one").tobytes() == shard_records(tmp_path / "many").tobytes()
    samples = [
        read_parquet(str(tmp_path / name / "prepared/sample.parquet")) for name in ("one", "many")
    ]
    assert samples[0].equals(samples[1])
    prepare(job, tmp_path / "reseeded", ["seed=1"])
    first, second = (set(eval_rows(tmp_path / name)["id"]) for name in ("one", "reseeded"))
    assert (first != second) == (split == "random")


@pytest.mark.parametrize("strata", ["loss", "label"])
@pytest.mark.parametrize(
    ("label", "size"), [("fare", 10), ("fare", 333), ("tipped", 10), ("size", 70)]
)
def test_the_sample_has_its_exact_size_and_weights_that_restore_each_stratum(
    tmp_path, label, size, strata
):
    prepare(
        write_job(
            tmp_path,
            trips(4000),
            label,
            eval={"sample_size": size, "strata": strata, "slices": ["zone/área"]},
        )
    )
    sample = read_parquet(str(tmp_path / "run/prepared/sample.parquet")).to_pandas()
    rows = eval_rows(tmp_path / "run")
    assert len(sample) == sample[ROW_ID].nunique() == size
    assert (
        sample.groupby(STRATUM)[WEIGHT].sum().round(6).to_dict()
        == rows[STRATUM].value_counts().to_dict()
    )


def test_unchanged_input_is_not_prepared_again_even_if_touched(tmp_path):
    job = write_job(tmp_path, numbered(100), "y")
    prepare(job)
    before = snapshot(tmp_path / "run/prepared")
    os.utime(tmp_path / "train.csv", (1, 1))
    prepare(job, overrides=["train.epochs=2"])
    assert snapshot(tmp_path / "run/prepared") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=5", "seed was the default and is now 5"),
        ("train.epochs=2", "train.epochs"),
        (None, "train.csv has changed"),
    ],
)
def test_a_trained_folder_refuses_other_data_or_settings(tmp_path, change, message):
    job = write_job(tmp_path, numbered(100), "y")
    prepare(job)
    with owning(str(tmp_path / "run"), "run") as written:
        written.write("checkpoint", b"")
    if not change:  # The same size, so that only the content tells.
        (tmp_path / "train.csv").write_text(
            (tmp_path / "train.csv").read_text().replace("c7", "d7")
        )
    with pytest.raises(JobError, match=message):
        prepare(job, overrides=[change] if change else [])
    assert (tmp_path / "run/checkpoint").exists()


def test_an_untrained_folder_is_prepared_again_for_new_data(tmp_path):
    prepare(write_job(tmp_path, numbered(100), "y"))
    rows = prepare(write_job(tmp_path, numbered(200), "y")).rows
    assert rows.train + rows.eval == 200


def test_a_folder_of_the_users_own_files_is_left_alone(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/prepared").write_text("mine")
    with pytest.raises(JobError, match="'prepared', which is not estrata's"):
        prepare(write_job(tmp_path, numbered(100), "y"))
    assert (tmp_path / "run/prepared").read_text() == "mine"


@pytest.mark.parametrize(
    ("labels", "task", "classes"),
    [
        ([0, 1] * 20, "classification", ("0", "1")),
        ([True, False] * 20, "classification", ("False", "True")),
        (list(range(1, 11)) * 4, "classification", tuple(map(str, range(1, 11)))),
        ([3, 7, 20, 21] * 10, "regression", ()),
        ([0] * 3000 + list(range(50)), "regression", ()),
        ([0] * 3000 + list(range(5000)), "regression", ()),
    ],
)
def test_the_task_is_inferred_from_every_row(tmp_path, monkeypatch, labels, task, classes):
    monkeypatch.setattr("estrata.data.files.reader._SAMPLE_ROWS", 1000)
    schema = prepare(
        write_job(tmp_path, pd.DataFrame({"x": range(len(labels)), "y": labels}), "y")
    ).table
    assert (schema.task, schema.classes) == (task, classes)


def test_a_failed_preparation_leaves_nothing_half_made(tmp_path):
    evaluation = trips(50).assign(tipped="maybe")
    with pytest.raises(DataError, match=r"eval.csv, line 2: the label 'maybe' never occurs"):
        prepare(write_job(tmp_path, trips(100), "tipped", evaluation))
    assert not (tmp_path / "run/prepared").exists()


def test_a_tracking_password_stays_out_of_the_job_folder(tmp_path):
    prepare(
        write_job(
            tmp_path, numbered(50), "y", tracking={"mlflow": "postgresql://me:secret@db/runs"}
        )
    )
    assert not [path for path in snapshot(tmp_path / "run") if b"secret" in path.read_bytes()]


def test_an_error_is_not_hidden_by_a_worker_that_writes_during_the_clean_up(tmp_path, monkeypatch):
    frame = trips(300).astype({"fare": object})
    frame.loc[250, "fare"] = "free"
    job_file, rmtree = write_job(tmp_path, frame), shutil.rmtree

    def racing(path, **options):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.ENOTEMPTY, "Directory not empty", path)
        rmtree(path, **options)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="line 252: 'free'"):
        patch.setattr(shutil, "rmtree", racing)
        prepare(job_file)
    assert prepare(write_job(tmp_path, trips(300))).rows.train == 240


def test_the_shuffle_is_the_feistel_network_that_earlier_folders_were_made_with():
    found = shuffled_positions(np.array([0, 1, 2, 4999]), 5000, 7).tolist()
    assert found == [4333, 2232, 2271, 4350]


def test_workers_in_other_processes_report_their_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_IN_A_LOG", (0.01, 0.01))
    with progress.shown(), show_progress("Reading", 8, str(tmp_path)) as reporter:
        for name in ("first", "second", "second"):  # A runner may do some work twice.
            worker = multiprocessing.get_context("fork").Process(
                target=reporter.add, args=(name, 500, 3)
            )
            worker.start()
            worker.join(30)
        wait_for(lambda: "Reading   75%  1,000 rows" in capsys.readouterr().err, "the line", 30)
    assert not os.listdir(tmp_path)


def test_each_pass_of_preparation_adds_up_to_its_total(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_BYTES", 10_000)
    lines, leave = [], progress.Progress.__exit__
    monkeypatch.setattr(
        progress.Progress, "__exit__", lambda self, *_: lines.append(self._line()) or leave(self)
    )
    with progress.shown():
        prepare(write_job(tmp_path, numbered(2000), "y"))
    assert [line.split()[:3] for line in lines] == [
        [title, "100%", "2,000"] for title in ("Reading", "Splitting", "Shuffling")
    ]
