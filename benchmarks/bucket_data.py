"""What preparation downloads from a bucket, for each byte of its input.

It needs a network namespace with nothing but loopback, as the Cloud Storage stand-in does.
"""

import io
import os
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.common import print_table
from benchmarks.scale import trips
from tests import bucket as stand_in
from trainer.job import validate
from trainer.runs.folder import JobFolder

# The rows at the smaller size, and how many files are many. TFRecords are slow to parse.
SIZES = {
    "csv": (500_000, 20),
    "csv.gz": (200_000, 10),
    "parquet": (200_000, 10),
    "tfrecord": (5_000, 10),
}


def _tfrecords(rows: pa.Table, folder: Path) -> bytes:
    import tensorflow as tf

    rows = rows.set_column(0, rows.schema.names[0], rows.column(0).cast(pa.string()))
    with tf.io.TFRecordWriter(str(folder / "records")) as writer:
        for row in rows.to_pylist():
            example = tf.train.Example()
            for name, value in row.items():
                feature = example.features.feature[name]
                if isinstance(value, str):
                    feature.bytes_list.value.append(value.encode())
                else:
                    feature.float_list.value.append(value)
            writer.write(example.SerializeToString())
    return (folder / "records").read_bytes()


def content(rows: pa.Table, suffix: str, folder: Path) -> bytes:
    if suffix == "tfrecord":
        return _tfrecords(rows, folder)
    file = io.BytesIO()
    if suffix == "parquet":
        pyarrow.parquet.write_table(rows, file)
        return file.getvalue()
    pyarrow.csv.write_csv(rows, file, pyarrow.csv.WriteOptions(quoting_style="none"))
    if suffix == "csv":
        return file.getvalue()
    return bytes(pa.Codec("gzip", 4).compress(file.getvalue(), asbytes=True))


def put_trips(bucket: Any, name: str, rows: int, files: int, folder: Path) -> int:
    """Fills the folder `name`, whose suffix is the format. Returns the bytes."""
    suffix, size = name.partition(".")[2], 0
    for number in range(files):
        data = content(trips(rows // files, [number]), suffix, folder)
        bucket.put(f"{name}/{number:04d}.{suffix}", data)
        size += len(data)
    return size


def prepare(data: str, job_dir: str) -> None:
    folder = JobFolder(
        validate({"data": {"train": data, "label": "fare", "split": "random"}}, "job"), job_dir
    )
    with folder.owned():
        folder.reconcile()
        folder.prepare()


def _downloaded(bucket: Any, inputs: dict[str, bytes], is_local: bool) -> str:
    bucket.objects.clear()
    for name, data in inputs.items():  # A new version, of which nothing has been kept.
        bucket.put(name, data)
    bucket.requests.clear()
    with mock.patch("estrata.data.runner.is_local", return_value=is_local):
        prepare(f"{bucket.url}/in", f"{bucket.url}/run")
    return f"{bucket.downloaded / sum(map(len, inputs.values())):.2f}x"


def _measure(bucket: Any, suffix: str, rows: int, files: int, folder: Path) -> list[str]:
    size = put_trips(bucket, f"in/rows.{suffix}", rows, files, folder)
    inputs = {name: bucket.get(name) for name in bucket.names("in/")}
    ratios = [_downloaded(bucket, inputs, True)]
    ratios.append(_downloaded(bucket, inputs, False) if files == 1 else "")
    bucket.objects.clear()
    return [suffix, f"{rows:,}", str(files), f"{size / 1e6:.1f}", *ratios]


def main(folder: Path) -> None:
    if not stand_in.is_cut_off():
        print("Skipped: this needs a network namespace with nothing but loopback.")
        return
    with stand_in.running() as bucket, mock.patch.dict(os.environ, bucket.environment):
        print_table(
            ["Format", "Rows", "Files", "MB", "Downloaded", "With the shuffle in the bucket"],
            (
                _measure(bucket, suffix, rows * times, files, folder)
                for suffix, (rows, many) in SIZES.items()
                for times in (1, 10)
                for files in (1, many * times)
            ),
        )
