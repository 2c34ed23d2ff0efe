"""Small files that are read together give what each gives alone."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from estrata.columns.kinds import KINDS, infer_column
from estrata.data.files import reader, small_files
from estrata.data.options import ReadOptions
from estrata.errors import DataError
from tests.support import eval_rows, prepare, trips, write_job
from tests.trainer.data.test_prepare import shard_records

NUMBERS = ["1", "2.5", "2,5", "1.234", "1,234", "1.234,5", "1,234.5", "", "NA", "x"]
DATES = ["2024-03-01", "01/02/2024", "13/02/2024", "02/13/2024", ""]
MARKS = st.sampled_from([None, ".", ","])
ROWS = st.tuples(*map(st.sampled_from, [NUMBERS, NUMBERS[:5], DATES, ["a", " b", ""]]))
FILES = st.tuples(st.sampled_from(",;\t"), st.lists(ROWS, min_size=1, max_size=2))


def read_together(tables):
    return (read for reads in small_files.read_together(tables) for read in reads)


def outcome(batches):
    try:
        return [(number, batch.cells.to_pylist()) for number, batch in batches]
    except DataError as error:
        return str(error)


@example([(",", [("2.5", "1.234", "", "a")])] * 2, None, ",", None)
@example([(";", [("2.5", "1", "", "a")]), (";", [("1,234", "1", "", "a")])], ".", ".", None)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(FILES, min_size=2, max_size=4), MARKS, MARKS, st.sampled_from([None, "%d/%m/%Y"]))
def test_each_file_keeps_its_own_spelling(tmp_path_factory, files, first, second, date_format):
    missing = infer_column("x", pa.array(["1"])).missing
    columns = [
        KINDS["number"](name="x", written_as=first, missing=missing),
        KINDS["number"](name="y", written_as=second, missing=missing),
        KINDS["timestamp"](name="day", written_as=date_format, missing=missing),
        KINDS["category"](name="word"),
    ]
    folder, tables = tmp_path_factory.mktemp("files"), []
    for number, (delimiter, rows) in enumerate(files):
        path = folder / f"{number}.csv"
        lines = [delimiter.join(f'"{cell}"' for cell in row) for row in rows]
        path.write_text("\n".join([delimiter.join(c.name for c in columns), *lines]))
        try:
            tables.append(reader.TypedFile(reader.open_file(str(path), ReadOptions()), columns))
        except DataError:  # Its first row passes for one of units.
            continue
    readable = []
    for table in tables:
        alone = outcome((0, batch) for batch in table.read())
        assert outcome(read_together([table])) == alone
        if not isinstance(alone, str):
            readable.append(table)
    alone = [(n, batch) for n, table in enumerate(readable) for batch in table.read()]
    assert outcome(read_together(readable)) == outcome(alone)


def test_files_of_any_layout_give_the_rows_of_one_file_and_a_fault_names_its_own(tmp_path):
    frame = trips(240)[["id", "distance (km)", "zone/área", "fare"]].round(2)
    frame.loc[6:11, "fare"] = None  # A whole file has no label.
    (tmp_path / "parts").mkdir()
    writers = [
        ("csv", lambda rows, path: rows.to_csv(path, index=False)),
        ("csv", lambda rows, path: rows.iloc[:, ::-1].to_csv(path, index=False)),
        ("csv", lambda rows, path: rows.to_csv(path, index=False, sep=";", decimal=",")),
        ("csv", lambda rows, path: rows.to_csv(path, index=False, encoding="utf-8-sig")),
        ("csv.gz", lambda rows, path: rows.to_csv(path, index=False, sep="\t")),
        ("parquet", lambda rows, path: rows.to_parquet(path, index=False)),
        ("jsonl", lambda rows, path: rows.to_json(path, orient="records", lines=True)),
    ]
    for number in range(40):
        suffix, write = writers[number % len(writers)]
        write(frame[6 * number : 6 * number + 6], tmp_path / f"parts/{number:02d}.{suffix}")
    job = write_job(tmp_path, frame, data={"kinds": {"distance (km)": "number", "fare": "number"}})
    prepare(job, tmp_path / "one")
    parts = [f"data.train={tmp_path / 'parts'}"]
    assert prepare(job, tmp_path / "many", parts).eval_files == 1
    assert shard_records(tmp_path / "one").tobytes() == shard_records(tmp_path / "many").tobytes()
    assert eval_rows(tmp_path / "one").equals(eval_rows(tmp_path / "many"))
    rows = [{**frame.iloc[0].dropna().to_dict(), "fare": fare} for fare in (1, None, 1e40)]
    (tmp_path / "parts/20.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(DataError, match=r"20\.jsonl, line 3: the label 'fare' is 1e\+40"):
        prepare(job, tmp_path / "bad", parts)


def test_natural_repeats_keep_their_sides_however_files_are_bundled(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    (tmp_path / "parts").mkdir()
    for number in range(6):
        rows = pd.DataFrame(random.integers(0, 3, (100, 3)), columns=["a", "b", "fare"])
        rows.mask(random.random(rows.shape) < 0.05).to_csv(
            tmp_path / f"parts/{number}.csv", index=False
        )
    job = write_job(tmp_path, data={"train": "parts"})
    assert prepare(job, tmp_path / "bundled").split.repeats_are_natural
    monkeypatch.setattr(small_files, "_MAX_FILES", 1)
    assert prepare(job, tmp_path / "apart").eval_files == 6
    assert eval_rows(tmp_path / "bundled").equals(eval_rows(tmp_path / "apart"))
