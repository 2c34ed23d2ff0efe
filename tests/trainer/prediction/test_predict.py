"""`predict` goes round the parsing of text, and works on several threads, to the same answers."""

import re
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from estrata import progress
from estrata.columns.arrow import as_inputs, from_frame
from estrata.columns.strings import is_one_of
from estrata.data.files import formats
from estrata.data.files.discovery import open_file
from estrata.data.options import ReadOptions
from estrata.data.prefetch import prefetch
from estrata.prediction import input_files, saved_model
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, SavedModel
from tests.support import FEATURES, export_of, trips
from trainer.prediction.batch import batch_predict
from trainer.prediction.predict import predict


def odd_rows(count):
    frame = trips(count, seed=5)
    frame.loc[::7, "zone/área"] = " SOUTH"
    frame.loc[::11, "zone/área"] = "never seen"
    frame.loc[::13, "start"] -= np.timedelta64(70 * 365 * 86_400_000 + 250, "ms")
    return from_frame(frame, FEATURES)


@pytest.mark.parametrize("name", ["regression", "classes"])
def test_typed_rows_give_what_a_request_gives(finished, monkeypatch, name):
    model, rows = SavedModel(str(export_of(finished(name) / "run"))), odd_rows(1000)
    request = as_inputs(rows, model.signatures[DEFAULT_SIGNATURE].inputs)
    served = model.run(DEFAULT_SIGNATURE, request)
    zone, start = rows["zone/área"].dictionary_encode(), rows["start"]
    stored_otherwise = rows.drop(["zone/área", "start"]).append_column("zone/área", zone)
    stored_otherwise = stored_otherwise.append_column(
        "start", start.cast(pa.timestamp("ns", "CET"))
    )
    for typed in rows, stored_otherwise:
        assert not any(
            fed.dtype.hasobject for fed in model._feeds(typed, DEFAULT_SIGNATURE).values()
        )
        np.testing.assert_equal(model.run_rows(typed), served)
    monkeypatch.setattr(saved_model, "_BATCH_ROWS", 64)
    for output, values in model.run_rows(rows).items():
        is_text = values.dtype.hasobject
        assert values.ravel().tolist() == (
            served[output].ravel().tolist()
            if is_text
            else pytest.approx(served[output].ravel(), abs=1e-4)
        )
    assert len(model.run_rows(rows[:0])["prediction"]) == 0


def test_many_small_files_give_what_one_does(finished, tmp_path):
    job_dir, frame = str(finished("classes") / "run"), trips(300, seed=5)
    frame.to_csv(tmp_path / "all.csv", index=False)
    for number, start in enumerate(range(0, 330, 30)):  # The last has no rows.
        spelling = "%d.%m.%Y %H:%M:%S" if number == 3 else None
        frame[start : start + 30].to_csv(
            tmp_path / f"part-{number:02d}.csv", index=False, date_format=spelling
        )
    for name, pattern in ("one", "all.csv"), ("many", "part-*.csv"):
        assert predict(job_dir, [str(tmp_path / pattern)], str(tmp_path / f"{name}.csv"), {}) == 300
    assert (tmp_path / "many.csv").read_text() == (tmp_path / "one.csv").read_text()


@pytest.mark.parametrize("command", ["predict", "batch-predict"])
def test_progress_counts_every_row_and_byte(finished, tmp_path, monkeypatch, command):
    frame, job_dir = trips(40, seed=5), str(finished("regression") / "run")
    (folder := tmp_path / "rows").mkdir()
    frame.to_parquet(folder / "a.parquet")
    for name in "b.csv", "c.csv.gz":
        frame.to_csv(folder / name, index=False)
    monkeypatch.setattr(formats, "CHUNK_BYTES", 1000)
    lines, leave = [], progress.Progress.__exit__

    def leave_with_a_line(self, *fault):
        leave(self, *fault)
        lines.append(self._line())

    monkeypatch.setattr(progress.Progress, "__exit__", leave_with_a_line)
    with progress.shown():
        if command == "predict":
            predict(job_dir, [f"{folder}/*"], str(tmp_path / "out.csv"), {})
        else:
            batch_predict(job_dir, [f"{folder}/*"], str(tmp_path / "out"), "csv", {}, [])
            assert all(each.is_file() for each in (tmp_path / "out").iterdir())
    (line,) = lines
    assert re.fullmatch(r"Predicting  100%  120 rows  [\d,]+ rows/s  0:00 left", line)


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz"])
def test_a_long_file_tells_how_far_it_is_read(tmp_path, name):
    numbers = np.random.default_rng(0).integers(10**8, 10**9, 100_000)
    pd.DataFrame({"x": numbers}).to_csv(tmp_path / name, index=False)
    file = open_file(str(tmp_path / name), ReadOptions())
    batches = (data for _, data in file.chunks(formats.Split(), 100_000))
    rows = (input_files.InputBatch(pa.record_batch({"x": data.split()}), str) for data in batches)
    done = np.cumsum([size for _, size in input_files.with_bytes_read(rows, file)])
    shares = done / (tmp_path / name).stat().st_size
    np.testing.assert_allclose(shares, np.linspace(0.1, 1, len(shares)), atol=0.2)
    assert shares[-1] == 1


def test_a_word_is_matched_as_it_is_written():
    words = ["", "n.a.", "?", "\\N", "#DIV/0!", "a b", "\u2013", "(x|y)", "a\nb"]
    others = ["nxax", "N", " ", "x", "??", "a\nb\n", b"\xff"]
    found = is_one_of(tf.constant([*words, *others]), words)
    assert found.numpy().tolist() == [True] * len(words) + [False] * len(others)
    assert not is_one_of(tf.constant([""]), []).numpy().any()


def test_a_stage_works_one_item_ahead_and_keeps_its_errors_in_order():
    has_made = [threading.Event() for _ in range(3)]

    def numbers():
        for number, event in enumerate(has_made):
            event.set()
            yield number
        raise KeyError("last")

    stream = prefetch(numbers())
    assert next(stream) == 0
    assert has_made[1].wait(30)
    assert not has_made[2].is_set()
    assert [next(stream), next(stream)] == [1, 2]
    with pytest.raises(KeyError, match="last"):
        next(stream)


@pytest.mark.parametrize("command", ["predict", "batch-predict"])
def test_a_jobs_kept_columns_are_not_parsed(finished, tmp_path, command):
    job_dir, keep = str(finished("regression") / "run"), ["distance (km)", "id", "note", "start"]
    frame = trips(6, seed=3).assign(note=["a", "", "007", "NA", "b", "c"])
    frame["distance (km)"] = ["1.50", "2", "NA", "", "3e0", "4"]
    frame[:3].to_csv(tmp_path / "a.csv", index=False)
    frame[3:].to_csv(tmp_path / "b.csv", index=False)
    data, output = [str(tmp_path / "?.csv")], tmp_path / "out"
    if command == "predict":
        predict(job_dir, data, str(output), {}, keep=keep)
    else:
        batch_predict(job_dir, data, str(output), "csv", {}, [], keep=keep)
        (output,) = output.glob("part-*")
    found = pd.read_csv(output, dtype=str, keep_default_na=False)
    assert list(found) == ["id", "distance (km)", "note", "start", "prediction"]
    assert found[keep].values.tolist() == frame[keep].astype(str).values.tolist()
    predict(job_dir, data, str(tmp_path / "plain.csv"), {})
    assert list(found["prediction"].astype(float)) == pytest.approx(
        list(pd.read_csv(tmp_path / "plain.csv")["prediction"])
    )
