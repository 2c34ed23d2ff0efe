"""What other tools write: far times, rarer types and codecs, and tables that keep deleted rows."""

import datetime
import decimal
import io
import struct
import uuid

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet
import pytest
import tensorflow as tf

from estrata.data.files.discovery import find_files, open_copyable, open_serialized
from estrata.data.files.formats import Split
from estrata.data.options import ReadOptions
from estrata.errors import DataError
from tests.estrata.data.test_formats import FRAME, ROWS, avro, rows_of, saved, tfrecords

TIMES = [
    datetime.datetime(9999, 12, 31),
    datetime.datetime(9999, 12, 31, 23, 59, 59, 999999),
    datetime.datetime(1, 1, 1),
    datetime.datetime(2500, 1, 1),
    datetime.datetime(1960, 3, 4, 5, 6, 7),
    datetime.datetime(2024, 5, 6, 7, 8, 9, 123456),
    None,
]


def with_label(**columns):
    table = pa.table(columns)
    return table.append_column("y", pa.array(np.arange(len(table)) / 4))


def write_int96(table, path, **options):
    options |= {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pyarrow.parquet.write_table(table, path, **options)


def copy_of_records(path, folder, step=1):
    """As `estrata sample` finds, fetches and writes them."""
    file = open_copyable(str(path), ReadOptions())
    (found,) = file.locate(Split(), file.stored_names)
    file.write(str(folder / "copy"), file.fetch(found.starts[::step], found.lengths[::step]))
    return folder / "copy"


@pytest.mark.parametrize("write", [write_int96, pyarrow.orc.write_table])
def test_times_beyond_nanoseconds_are_read_as_written(tmp_path, write):
    write(with_label(t=TIMES), tmp_path / "rows")
    assert [row["t"] for row in rows_of(tmp_path / "rows")] == TIMES


def test_int96_times_with_negative_nanoseconds_are_before_1970(tmp_path):
    write_int96(with_label(t=TIMES), output := io.BytesIO(), compression="none")
    in_day, day = 18_367 * 10**9, 2_436_998
    usual, negative = struct.pack("<qi", in_day, day), (in_day - 86_400 * 10**9, day + 1)
    assert usual in output.getvalue()
    content = output.getvalue().replace(usual, struct.pack("<qi", *negative))
    assert [row["t"] for row in rows_of(saved(tmp_path / "rows", content))] == TIMES


def test_a_sample_keeps_int96_times_that_are_far_or_fine(tmp_path):
    fine = pa.array(1_700_000_000_123_456_789 + np.arange(len(TIMES)), pa.timestamp("ns"))
    write_int96(with_label(far=TIMES, fine=fine), tmp_path / "rows")
    copy = copy_of_records(tmp_path / "rows", tmp_path)
    file = pyarrow.parquet.ParquetFile(copy, coerce_int96_timestamp_unit="us")
    assert (file.schema[0].physical_type, file.read()["far"].to_pylist()) == ("INT96", TIMES)
    assert pyarrow.parquet.read_table(copy)["fine"].combine_chunks() == fine


def test_parquet_uuids_are_text_and_a_sample_keeps_their_type(tmp_path):
    ids = [uuid.UUID(int=2**127 + i) for i in range(9)]
    table = with_label(
        ref=pa.array([each.bytes for each in ids] + [None], pa.uuid()),
        size=pa.array(["1.125"] * 9 + ["null"], pa.json_()),
    )
    pyarrow.parquet.write_table(table, path := tmp_path / "rows", store_schema=False)
    rows = rows_of(path, decimal=",")
    assert [row["ref"] for row in rows] == [*map(str, ids), None]
    assert [row["size"] for row in rows] == [1.125] * 9 + [None]
    assert pyarrow.parquet.read_table(copy_of_records(path, tmp_path)) == table


def zstandard_avro():
    plain = avro()
    (block,) = fastavro.block_reader(io.BytesIO(plain))
    output = io.BytesIO()
    output.write(plain[: block.offset].replace(b"\x08null", b"\x12zstandard"))
    fastavro.schemaless_writer(output, "long", block.num_records)
    fastavro.schemaless_writer(output, "bytes", pa.compress(block.bytes_.read(), "zstd", True))
    return output.getvalue() + plain[-16:]


def test_avro_may_be_zstandard(tmp_path):
    assert rows_of(saved(tmp_path / "rows.avro", zstandard_avro())) == ROWS


@pytest.mark.parametrize("kind", ["timestamp-nanos", "local-timestamp-nanos"])
def test_avro_has_nanoseconds_and_arrays_of_decimals(tmp_path, kind):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 6, "scale": 2}
    fields = {
        "t": {"type": "long", "logicalType": kind},
        "prices": {"type": "array", "items": price},
        "y": "double",
    }
    prices = [decimal.Decimal(text) for text in ("1.25", "-2.50", "300.00")]
    rows = [{"t": 1_714_979_289_123_456_789, "prices": prices, "y": i / 4} for i in range(9)]
    found = rows_of(saved(tmp_path / "rows.avro", avro(rows, fields)))[0]
    assert found == {"t": TIMES[5], "prices": [1.25, -2.5, 300], "y": 0}


def test_zlib_records_are_sampled_and_predicted_and_a_cut_file_is_refused(tmp_path):
    random = np.random.default_rng(0)
    rows = [row | {"noise": random.bytes(9000)} for row in ROWS]
    tfrecords(path := tmp_path / "rows", rows, "ZLIB")
    records = list(tf.data.TFRecordDataset(str(path), "ZLIB").as_numpy_iterator())
    copy = tf.data.TFRecordDataset(str(copy_of_records(path, tmp_path, step=13)), "ZLIB")
    assert list(copy.as_numpy_iterator()) == records[::13]
    joined = saved(tmp_path / "joined", path.read_bytes() * 2)
    (batch,) = open_serialized(str(joined), ReadOptions()).read(Split())
    assert batch.cells[0].to_pylist() == records * 2
    with pytest.raises(DataError, match="cut is truncated"):
        rows_of(saved(tmp_path / "cut", path.read_bytes()[:-2]), ignore="noise")


def test_the_feature_lists_of_a_sequence_example_are_columns(tmp_path):
    with tf.io.TFRecordWriter(path := str(tmp_path / "rows")) as writer:
        for row in range(12):
            example = tf.train.SequenceExample()
            example.context.feature["y"].float_list.value.append(row / 4)
            lists = example.feature_lists.feature_list
            for step in range(1 + row % 3):
                lists["point"].feature.add().float_list.value.extend([row + 0.5, step])
                lists["item"].feature.add().int64_list.value.append(row + step)
                lists["word"].feature.add().bytes_list.value.append(b"abc"[step : step + 1])
            writer.write(example.SerializeToString())
    row = rows_of(path)[1]
    np.testing.assert_array_equal(row["point"], [1.5, 0, 1.5, 1, *[np.nan] * 4])
    assert (row["item"], row["word"]) == ("[1, 2]", '["a", "b"]')
    file = open_serialized(path, ReadOptions())
    columns = file.features(next(file.read(Split())), ["item", "y"])
    assert [values[1].as_py() for values in columns.values()] == [[1, 2], [0.25]]


@pytest.mark.parametrize(
    ("kind", "marker", "folder"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Iceberg", "metadata/v2.metadata.json", "data"),
        ("Iceberg", f"metadata/00002-{uuid.UUID(int=7)}.metadata.json", "data/day=1"),
        ("Hive", "_orc_acid_version", "delete_delta_0000002_0000002_0000"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_however_it_is_named(
    tmp_path, kind, marker, folder
):
    table, rows = tmp_path / "table", tmp_path / "table" / folder / "part-0.parquet"
    for path in (table / marker, rows):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    FRAME.to_parquet(rows)
    for named in (tmp_path, table, rows.parent, rows.parent / "*.parquet", rows):
        with pytest.raises(DataError, match=f"{kind} table, whose files also hold deleted"):
            find_files([str(named)])
    FRAME.to_parquet(tmp_path / "beside.parquet")
    assert find_files([str(tmp_path / "beside.parquet")])
