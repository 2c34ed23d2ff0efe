"""Bytes to cells: formats known by content, dialects, rows of units, and nested objects."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import zipfile

import fastavro
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest

from estrata.columns.arrow import from_frame
from estrata.columns.kinds import KINDS
from estrata.data.files import json_records, reader, records
from estrata.data.files.discovery import find_files, open_file
from estrata.data.files.formats import Split
from estrata.data.options import ReadOptions
from estrata.errors import DataError
from estrata.prediction.input_files import SchemaFiles
from trainer.data.preparation.inference import infer_schema
from trainer.data.schema import Schema
from trainer.job import validate

ROWS = [{"city": ["New York", "Oslo"][i % 2], "x": i + 0.5, "y": i / 4} for i in range(30)]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False).encode()
FIELDS = {"city": "string", "x": "double", "y": "double"}


def written(write, rows=ROWS, **options):
    write(pa.Table.from_pylist(rows), output := io.BytesIO(), **options)
    return output.getvalue()


def arrow_stream(table, output):
    with pa.ipc.new_stream(output, table.schema) as writer:
        writer.write_table(table)


def avro_record(name, fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


def avro(rows=ROWS, fields=FIELDS, codec="null"):
    fastavro.writer(output := io.BytesIO(), avro_record("row", fields), rows, codec)
    return output.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def tfrecords(path, rows=ROWS, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, float):
                    feature.float_list.value.append(value)
                else:
                    feature.bytes_list.value.append(
                        value.encode() if isinstance(value, str) else value
                    )
            writer.write(example.SerializeToString())


def zipped(members):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


def saved(path, content):
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows_of(path, **data):
    paths = find_files([str(path)])
    schema = infer_schema(validate({"data": {"train": str(path), "label": "y"} | data}), paths)
    tables = [reader.TypedFile(open_file(p, schema.read_options), schema.columns) for p in paths]
    return [row for table in tables for batch in table.read() for row in batch.cells.to_pylist()]


BINARY = {
    "train-00000-of-00002": tfrecords,
    "data_tfrecord-00000-of-00001.gz": lambda path: tfrecords(path, compression="GZIP"),
    "train.record": tfrecords,
    "part-r-00000": lambda path: tfrecords(path, compression="ZLIB"),
    "000000000000": written(pyarrow.parquet.write_table),
    "rows.parquet.gzip": written(pyarrow.parquet.write_table, compression="gzip"),
    "rows.avro": avro(),
    "snappy": avro(codec="snappy"),
    "deflate": avro(codec="deflate"),
    "000000_0": written(pyarrow.orc.write_table),
    "rows.ftr": written(pyarrow.feather.write_feather),
    "stream.arrow": written(arrow_stream),
}
TEXT = {
    "rows.csv.bz2": bz2.compress(CSV),
    "rows.csv.xz": lzma.compress(CSV),
    "rows.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "gzipped.csv": gzip.compress(CSV),
    "unpacked-by-a-browser.csv.gz": CSV,
    "zipped.csv": zipped({"rows.jsonl": json_lines()}),
    "export-000000000000": json_lines(),
    "rows.jsonl.zst": pa.compress(json_lines(), "zstd", asbytes=True),
    "old-mac.jsonl": json_lines().replace(b"\n", b"\r"),
    "array.json": json.dumps(ROWS),
    "indented.json.gz": gzip.compress(("\ufeff" + json.dumps(ROWS, indent=2)).encode()),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "part-00000": FRAME.to_csv(index=False, sep="\x01"),
    "spaces.csv": FRAME.to_csv(index=False, sep=" "),
    "lined-up.tab": "  city        x      y\r\n"
    + "".join(f"{json.dumps(r['city']):>11} {r['x']:5} {r['y']:6}  \r\n" for r in ROWS),
}


@pytest.mark.parametrize("name", BINARY | TEXT)
def test_a_file_is_known_by_its_content_alone_and_in_a_folder(tmp_path, name):
    assert rows_of(saved(tmp_path / name, (BINARY | TEXT)[name])) == ROWS
    saved(tmp_path / "README", "city x y\n1 2 3\n")
    saved(tmp_path / "schema.pbtxt", 'feature { name: "x" }')
    saved(tmp_path / "_SUCCESS", "")
    saved(tmp_path / "plot.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    tfrecords(tmp_path / "events.out.tfevents.1700000000.host")
    assert rows_of(tmp_path) == ROWS


@pytest.mark.parametrize(("suffix", "compression"), [("gz", "GZIP"), ("zlib", "ZLIB")])
def test_empty_shards_add_no_rows(tmp_path, suffix, compression):
    for index, rows in enumerate([[], ROWS, []]):
        tfrecords(tmp_path / f"rows-{index:05d}-of-00003.{suffix}", rows, compression)
    assert rows_of(tmp_path) == rows_of(tmp_path / "rows-*") == ROWS


@pytest.mark.parametrize("name", ["ORCID", "PAR1", "BZh9", "ARROW1", "x^2"])
def test_a_header_that_begins_like_a_signature_is_text(tmp_path, name):
    assert rows_of(saved(tmp_path / "rows", f"{name},y\n1.5,2.5\n"), kinds={"y": "number"}) == [
        {name: 1.5, "y": 2.5}
    ]


FAULTS = {
    "plot": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is a binary file of an unknown kind"),
    "rows.pkl": (pickle.dumps(ROWS), "is a pickle"),
    "book": (zipped({"xl/workbook.xml": "", "a": ""}), "is a spreadsheet"),
    "rows.gz": (gzip.compress(BINARY["000000000000"]), "is Parquet inside gzip"),
    **{
        f"cut-{name}": ((BINARY | TEXT)[name][:-20], "is truncated")
        for name in (
            "rows.csv.bz2",
            "rows.csv.xz",
            "rows.csv.zst",
            "snappy",
            "000000_0",
            "rows.ftr",
        )
    },
    "nul.csv": (CSV + b"Os\0lo,1,2\n", "line 32 holds a NUL byte"),
    "totals.csv": (CSV + b"Total,450,108.75\n,,\n", "line 32: this looks like a row of totals"),
    "deep.jsonl": ('{"y": 1}\n{"x":' + "[" * 10**5 + "]" * 10**5 + "}", "line 2: .* too deeply"),
    "deep.json": ('[\n{"x":' + '{"a":' * 10**5 + "1" + "}" * 10**5 + "}]", "line 2: .* too deeply"),
    "cut.json": ('[\n{"x": 1, "y": 2},\n{"x": 1, "y": 2}', "line 3: .*cut short"),
    "lists.json": ('[\n{"x": 1, "y": 2},\n[1, 2]]', "line 3: expected a JSON object"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_file_that_cannot_be_read_gets_its_true_cause(tmp_path, name):
    content, message = FAULTS[name]
    with pytest.raises(DataError, match=f"{name},? {message}"):
        rows_of(saved(tmp_path / name, content))


def test_a_json_array_is_read_across_the_ends_of_its_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "CHUNK_BYTES", 70)
    monkeypatch.setattr(records, "_RECORDS_PER_BATCH", 7)
    assert rows_of(saved(tmp_path / "rows.json", json.dumps(ROWS, indent=1))) == ROWS


def test_images_in_a_tfrecord_need_only_be_ignored(tmp_path):
    tfrecords(tmp_path / "rows.tfrecord", [row | {"image": b"\xff\xd8\xff"} for row in ROWS])
    assert rows_of(tmp_path, ignore="image") == ROWS
    with pytest.raises(DataError, match=r"'image' holds binary.*data\.ignore"):
        rows_of(tmp_path)


def cells_of(path, content, **options):
    file = open_file(str(saved(path, content)), ReadOptions(**options))
    splits = file.splits(64)
    return [list(row.values()) for s in splits for b in file.read(s) for row in b.cells.to_pylist()]


@pytest.mark.parametrize(
    ("header", "line", "cells"),
    [
        ("tags,y", "a|b|c|d|e|f,1", ["a|b|c|d|e|f", "1"]),
        ("the vector,y", "1 2 3 4 5 6,1", ["1 2 3 4 5 6", "1"]),
        ("Prices, in euros\na;b;c", "1,5;2,5;3,5", ["1,5", "2,5", "3,5"]),
        ("my code,id", "1 2 3,a|b", ["1 2 3", "a|b"]),
        ("y,path", "1,C:\\new\\", ["1", "C:\\new\\"]),
        ("doc,y", r'"{""a"": ""x\""y""}",1', [r'{"a": "x\"y"}', "1"]),
        ("full name", "Ann Lee", ["Ann Lee"]),
        ("sent at", "2024-01-01 10:00:00", ["2024-01-01 10:00:00"]),
        ("a b c", "1  3\n1 2 3", ["1", None, "3"]),
        ("path,y", '"C:\\new\\",1', ["C:\\new\\", "1"]),
        ("a\tb", "x\\\ty\\\nz\t\\N", ["x\ty\nz", "\\N"]),
    ],
)
def test_only_the_true_separator_splits_a_row(tmp_path, header, line, cells):
    assert cells_of(tmp_path / "rows.csv", f"{header}\n" + f"{line}\n" * 20)[-2::-2] == [cells] * (
        20 if "3\n" in line else 10
    )


def test_backslash_n_is_missing_in_a_mysql_dump(tmp_path):
    content = "note,member,y\n" + '"a \\"b\\"",yes,1.5\n\\N,\\N,2.5\n"c\\\\",no,3.5\n' * 9
    assert rows_of(saved(tmp_path / "dump.csv", content))[:3] == [
        {"note": 'a "b"', "member": True, "y": 1.5},
        {"note": None, "member": None, "y": 2.5},
        {"note": "c\\", "member": False, "y": 3.5},
    ]


def predicted_rows(path, second_line, **options):
    content = CSV.replace(b"\n", f"\n{second_line}\n".encode(), 1)
    features = (KINDS["category"](name="city"), KINDS["number"](name="x"))
    schema = Schema(task="regression", features=features, labels=(KINDS["number"](name="y"),))
    batches = SchemaFiles(schema, options).read([str(saved(path, content))])
    return sum(len(rows) for rows, _ in batches)


@pytest.mark.parametrize("line", [",kg,m/s", ",-,EUR", "(name),[furlong],[-]", "----,---,---"])
def test_a_row_of_units_is_skipped(tmp_path, line):
    assert predicted_rows(tmp_path / "rows.csv", line) == len(ROWS)
    assert rows_of(tmp_path / "rows.csv") == ROWS


@pytest.mark.parametrize("line", [",-,-", ",-,", "name,-,kg", ",furlongs,stones"])
def test_a_row_that_may_be_units_gets_a_message(tmp_path, line):
    with pytest.raises(DataError, match=r"line 2: .* may be a row of units"):
        predicted_rows(tmp_path / "rows.csv", line)


def test_a_first_row_with_missing_values_is_a_row(tmp_path):
    assert predicted_rows(tmp_path / "rows.csv", "Paris,,") == len(ROWS) + 1
    assert predicted_rows(tmp_path / "rows.csv", "Oslo,,kg") == len(ROWS) + 1
    assert predicted_rows(tmp_path / "rows.csv", ",,-", missing=("-",)) == len(ROWS) + 1


def test_a_category_called_total_is_data(tmp_path):
    assert len(rows_of(saved(tmp_path / "rows.csv", CSV + b"Total,1,2\nTotal,3,4\n"))) == 32


@pytest.mark.parametrize("word", ["sum", "Total"])
def test_a_last_row_is_totals_only_if_its_numbers_add_up(tmp_path, word):
    path, rows = tmp_path / "rows.csv", CSV.decode().replace(",", ";").replace(".", ",")
    assert cells_of(path, f"{rows}{word};12,5;3\n")[-1] == [word, "12,5", "3"]
    with pytest.raises(DataError, match="line 32: this looks like a row of totals"):
        cells_of(path, f"{rows}{word};;108,8\n")  # Over several splits, and rounded.


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_in_one_column_only_the_blank_lines_between_rows_are_missing_values(tmp_path, ending):
    cells = ["word", None, None] * 40 + ["last"]
    content = ending.join(["note", *(cell or "" for cell in cells), "", " ", ""])
    assert cells_of(tmp_path / "rows.txt", content) == [[cell] for cell in cells]
    assert cells_of(tmp_path / "rows.txt", 'note\nword\n""\n\n') == [["word"], [None]]


@pytest.mark.parametrize(
    "lines",
    [
        ["good, good food", "bad, bad service", "slow, bad, bad"],
        ["Smith, Ann", "Lee, Bo"],
        ["fine"] * 300 + ["late, but fine; thanks"],
    ],
)
def test_a_file_of_one_column_may_hold_commas(tmp_path, lines):
    path = saved(tmp_path / "rows.txt", "\n".join(["review", *lines]))
    labels = (KINDS["number"](name="y"),)
    schema = Schema(task="regression", features=(KINDS["text"](name="review"),), labels=labels)
    batches = SchemaFiles(schema, {}).read([str(path)])
    assert [v for rows, _ in batches for v in rows[0].to_pylist()] == lines


NESTED = [
    {"user": {"age": r["x"], "home": {"city": r["city"]}} if i % 5 else None, "x": 1.5, "y": r["y"]}
    for i, r in enumerate(ROWS)
]
FLAT = [
    {"user.age": r["x"] if i % 5 else None, "user.home.city": r["city"] if i % 5 else None}
    | {"x": 1.5, "y": r["y"]}
    for i, r in enumerate(ROWS)
]
USER = avro_record("user", {"age": "double", "home": avro_record("home", {"city": "string"})})
NESTED_FILES = {
    "rows.jsonl": json_lines(NESTED),
    "half-flat.jsonl": json_lines(NESTED[:9] + FLAT[9:]),
    "rows.json": json.dumps(NESTED),
    "rows.avro": avro(NESTED, {"user": ["null", USER], "x": "double", "y": "double"}),
    "rows.parquet": written(pyarrow.parquet.write_table, NESTED),
    "rows.orc": written(pyarrow.orc.write_table, NESTED),
    "rows.feather": written(pyarrow.feather.write_feather, NESTED),
    "json.parquet": lambda path: pa.parquet.write_table(
        pa.Table.from_pylist(NESTED).set_column(
            0, "user", pa.array([r["user"] and json.dumps(r["user"]) for r in NESTED], pa.json_())
        ),
        path,
        store_schema=False,
    ),
    "frame.parquet": lambda path: pa.parquet.write_table(from_frame(pd.DataFrame(NESTED)), path),
}


def only(*names):
    return [{name: row[name] for name in names} for row in FLAT]


@pytest.mark.parametrize("name", NESTED_FILES)
def test_nested_fields_are_columns_and_their_parent_stands_for_them(tmp_path, name):
    path = saved(tmp_path / name, NESTED_FILES[name])
    assert rows_of(path) == FLAT
    assert rows_of(path, ignore="user") == only("x", "y")
    assert rows_of(path, features="user") == only("user.age", "user.home.city", "y")
    assert rows_of(path, features="user", ignore="user.home") == only("user.age", "y")


def test_an_object_that_was_learnt_as_a_category_is_still_its_json_text(tmp_path):
    path = saved(tmp_path / "rows.jsonl", json_lines(NESTED))
    texts = [row["user"] and json.dumps(row["user"]) for row in NESTED]
    assert rows_of(path, kinds={"user": "category"}) == [
        row | {"user": text} for row, text in zip(NESTED, texts, strict=True)
    ]
    table = reader.TypedFile(open_file(str(path), ReadOptions()), [KINDS["category"](name="user")])
    assert next(table.read()).cells["user"].to_pylist() == texts
    assert from_frame(pd.DataFrame(NESTED), ["user"]).to_pydict() == {"user": texts}


def test_the_client_reads_the_fields_of_a_struct(tmp_path):
    from serving import client

    path = saved(tmp_path / "rows.parquet", NESTED_FILES["rows.parquet"])
    rows = client._read(str(path), ["user.age", "x"])
    assert rows.select(["user.age", "x"]).to_pylist() == only("user.age", "x")


def test_a_dotted_name_is_no_field_of_a_plain_column(tmp_path):
    path = saved(tmp_path / "rows.csv", FRAME.rename(columns={"city": "x.1"}).to_csv(index=False))
    assert set(rows_of(path, ignore="x")[0]) == {"x.1", "y"}


def test_a_frame_gives_the_fields_that_are_asked_for_whatever_their_types():
    frame = pd.DataFrame({"user": [{"id": 7}, float("nan"), {"id": "a7"}], "other": [1, "a", ...]})
    assert from_frame(frame, ["user.id"]).to_pydict() == {"user.id": ["7", None, "a7"]}


def test_no_value_is_lost_beside_objects_and_keys_that_are_data_make_no_columns(tmp_path):
    rows = [{"user": {"age": 1} if i else "guest", "seen": {f"p{i}": 1}} for i in range(200)]
    file = open_file(str(saved(tmp_path / "rows.jsonl", json_lines(rows))), ReadOptions())
    assert (file.names, list(file.objects)) == (["user", "user.age", "seen"], [])
    assert next(file.read(Split())).cells["user"][0].as_py() == "guest"
    mixed = saved(
        tmp_path / "mixed.jsonl", json_lines([NESTED[0] | {"user": "guest"}, *NESTED[1:]])
    )
    assert rows_of(mixed, ignore="user") == only("x", "y")
    assert set(rows_of(mixed, kinds={"user": "category"})[0]) == {"user", "x", "y"}
