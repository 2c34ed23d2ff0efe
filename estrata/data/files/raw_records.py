"""Files whose records can be found, fetched and written again exactly as they were."""

import abc
import copy
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from estrata import storage
from estrata.columns import cells, spelling
from estrata.columns.kinds import Number
from estrata.data.files.columnar import Parquet, int96_columns
from estrata.data.files.delimited import Delimited
from estrata.data.files.discovery import open_file
from estrata.data.files.formats import CHUNK_BYTES, Split, tidy_name
from estrata.data.files.magic_bytes import look_into, open_unpacked, packed
from estrata.data.files.tfrecord import FRAME_BYTES, tf_records
from estrata.data.options import ReadOptions
from estrata.errors import DataError
from estrata.process.lazy import tf

Places = NDArray[np.int64]
_FIRST_RECORDS = 1000
_MOST_BATCH_ROWS = 100_000


class Found(NamedTuple):
    """Some columns of a run of records, and where each record is in its file."""

    columns: dict[str, pa.Array]
    starts: Places
    lengths: Places


class Verbatim(abc.ABC):
    path: str
    compression: str | None = None

    @property
    @abc.abstractmethod
    def names(self) -> list[str]: ...

    @property
    @abc.abstractmethod
    def form(self) -> dict[str, Any]:
        """What files must share for their records to go in one file."""

    @property
    def suffix(self) -> str:
        name = re.sub(r"-\d+-of-\d+", "", os.path.basename(self.path))
        return re.findall(r"(?:\.[A-Za-z]\w*){0,2}$", name)[0]

    def splits(self) -> list[Split]:
        return [Split()]

    @abc.abstractmethod
    def find(self, split: Split, names: Sequence[str]) -> Iterator[Found]:
        """A column that cannot be read is left out."""

    @abc.abstractmethod
    def fetch(self, starts: Places, lengths: Places) -> pa.Table:
        """The records at these places, which are in order."""

    @abc.abstractmethod
    def write(self, path: str, records: pa.Table) -> None: ...

    def _write_bytes(self, path: str, data: bytes) -> None:
        storage.write_bytes(path, packed(data, self.compression, os.path.basename(path)))


def _as_records(records: list[bytes]) -> pa.Table:
    return pa.table({"record": pa.array(records, pa.large_binary())})


class WholeTFRecords(Verbatim):
    """Records of any kind. The features of `tf.Example`s are columns of lists."""

    def __init__(self, path: str, compression: str | None, first: "WholeTFRecords | None") -> None:
        self.path, self.compression = path, compression
        self._dtypes, self._batch_rows = first._layout() if first else self._look()

    def _layout(self) -> tuple[dict[str, str], int]:
        return self._dtypes, self._batch_rows

    def _look(self) -> tuple[dict[str, str], int]:
        from google.protobuf.message import DecodeError

        dtypes = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}
        found: dict[str, str] = {}
        sizes: list[int] = []
        for records in itertools.islice(self._batches(10), _FIRST_RECORDS // 10):
            for record in records:
                sizes.append(len(record) + FRAME_BYTES)
                try:
                    features = tf.train.Example.FromString(record).features.feature
                except (DecodeError, UnicodeDecodeError):
                    continue
                for name in sorted(features):
                    if kind := features[name].WhichOneof("kind"):
                        found.setdefault(name, dtypes[kind])
            if sum(sizes) > 4 * CHUNK_BYTES:
                break
        return found, int(np.clip(4 * CHUNK_BYTES / np.mean(sizes), 1, _MOST_BATCH_ROWS))

    @property
    def names(self) -> list[str]:
        return list(self._dtypes)

    @property
    def form(self) -> dict[str, Any]:
        return {"format": "TFRecord", "compression": self.compression}

    def _batches(self, rows: int) -> Iterator[list[bytes]]:
        records = tf_records(self.path, self.compression)
        while batch := list(itertools.islice(records, rows)):
            yield batch

    def _parse(self, records: Any, names: Sequence[str]) -> dict[str, pa.Array]:
        if not names:
            return {}
        wanted = {name: tf.io.RaggedFeature(tf.as_dtype(self._dtypes[name])) for name in names}
        try:
            parsed = tf.io.parse_example(tf.constant(records, tf.string), wanted)
        except tf.errors.InvalidArgumentError:  # A feature changes its type. Keep the others.
            apart = [self._parse(records, [name]) for name in names if len(names) > 1]
            return {name: values for each in apart for name, values in each.items()}
        return {
            name: pa.ListArray.from_arrays(lists.row_splits.numpy(), pa.array(lists.values.numpy()))
            for name, lists in parsed.items()
        }

    def find(self, split: Split, names: Sequence[str]) -> Iterator[Found]:
        start = 0
        for records in self._batches(self._batch_rows):
            lengths = np.fromiter(map(len, records), np.int64) + FRAME_BYTES
            ends = start + np.cumsum(lengths)
            yield Found(self._parse(records, names), ends - lengths, lengths)
            start = ends[-1]

    def fetch(self, starts: Places, lengths: Places) -> pa.Table:
        records = []
        with open_unpacked(self.path, self.compression) as stream:
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
                stream.seek(start)
                records.append(stream.read(length))
        return _as_records(records)

    def write(self, path: str, records: pa.Table) -> None:
        self._write_bytes(path, b"".join(records["record"].to_pylist()))


def _with_plain_numbers(
    columns: dict[str, pa.Array], missing: Sequence[str]
) -> dict[str, pa.Array]:
    """Spells numbers such as "41,25" or "1,250.5" with a point alone, by the table's one mark."""
    first = {name: values[:_FIRST_RECORDS] for name, values in columns.items()}
    with_commas = [name for name in first if pc.match_substring(first[name], ",").true_count]
    if not any(Number.holds(first[name], missing, None) for name in with_commas):
        return columns
    texts = {
        name: cells.as_text(columns[name], missing)
        for name in first
        if Number.holds(first[name], missing, None)
    }
    proven = spelling.proven_mark(texts)
    mark = spelling.Mark(proven, "") if proven else spelling.Mark()
    return columns | {name: mark.plain(text) for name, text in texts.items()}


class WholeLines(Verbatim):
    """A CSV's rows. Each file that is written begins with all that stands above the first row."""

    def __init__(self, file: Delimited) -> None:
        self.file, self.path, self.compression = file, file.path, file.compression
        with file.open() as stream:
            head = stream.read(len(file.preamble.encode()) + CHUNK_BYTES // 8)
        self._mark = b"\xef\xbb\xbf" if head.startswith(b"\xef\xbb\xbf") else b""
        ending = re.search(rb"\r\n?|\n", head)
        self._ending = ending[0] if ending else b"\n"
        numbers = cells.parse_numbers(pa.array(file.own_names, pa.string()), ".")
        if not file.options.columns and numbers.null_count < len(numbers):
            raise DataError(
                f"{self.path}: the header has a number in it, so it may be a row of data. List "
                "the columns' names in --columns."
            )

    @property
    def names(self) -> list[str]:
        return [name for name in self.file.own_names if name]

    @property
    def form(self) -> dict[str, Any]:
        return {
            "format": "CSV",
            "compression": self.compression,
            "columns": self.file.own_names,
            "delimiter": self.file.delimiter,
        }

    def splits(self) -> list[Split]:
        return self.file.splits(CHUNK_BYTES)

    def _spans(self, data: bytes, line: int, rows: int) -> tuple[Places, Places]:
        codes = np.frombuffer(data, np.uint8)
        is_feed = codes == ord("\n")
        is_end = is_feed | ((codes == ord("\r")) & ~np.append(is_feed[1:], False))
        is_end[-1] = True
        bounds = np.append(0, np.flatnonzero(is_end) + 1)
        if len(bounds) - 1 == rows:
            return bounds[:-1], bounds[1:]
        lines = np.array(self.file.lines_of_rows(data, line), np.int64).reshape(-1, 2)
        if len(lines) != rows:
            raise DataError(f"{self.path}, from line {line}: it is not clear where each row ends.")
        return bounds[lines[:, 0] - 1], bounds[lines[:, 1]]

    def find(self, split: Split, names: Sequence[str]) -> Iterator[Found]:
        for start, line, data, (table, _) in self.file.read_with_text(split):
            starts, ends = self._spans(data, line, table.num_rows)
            # Spreadsheets save an empty row as a run of separators.
            is_filled = np.zeros(table.num_rows, bool)
            for column in table.columns:
                if not is_filled.all():
                    is_filled |= np.asarray(cells.as_text(column, [""]).is_valid())
            columns = {name: table.column(name).filter(is_filled) for name in names}
            columns = _with_plain_numbers(columns, self.file.options.missing)
            yield Found(columns, start + starts[is_filled], (ends - starts)[is_filled])

    def fetch(self, starts: Places, lengths: Places) -> pa.Table:
        rows = []
        for chunk, data in self.file.chunks(Split()):
            inside = slice(*np.searchsorted(starts, [chunk.start, chunk.start + len(data)]))
            for start, length in zip(starts[inside] - chunk.start, lengths[inside], strict=True):
                row = data[start : start + length]
                rows.append(row if row.endswith((b"\n", b"\r")) else row + self._ending)
        return _as_records(rows)

    def write(self, path: str, records: pa.Table) -> None:
        text = b"".join([self._mark, self.file.preamble.encode(), *records["record"].to_pylist()])
        self._write_bytes(path, text.decode().encode(self.file.options.encoding))


class WholeParquet(Verbatim):
    def __init__(self, file: Parquet) -> None:
        self.file, self.path = file, file.path
        with file.open() as stored:
            self._schema = stored.schema_arrow
            self._int96 = sorted({path.partition(".")[0] for path in int96_columns(stored)})
            groups = stored.num_row_groups
            codec = stored.metadata.row_group(0).column(0).compression if groups else "SNAPPY"
        self._codec = codec.replace("UNCOMPRESSED", "NONE")

    @property
    def names(self) -> list[str]:
        return [name for name in self.file.own_names if name and name not in self.file.objects]

    @property
    def form(self) -> dict[str, Any]:
        return {"format": "Parquet", "columns": [f"{c.name}: {c.type}" for c in self._schema]}

    def splits(self) -> list[Split]:
        return self.file.splits(CHUNK_BYTES)

    @staticmethod
    def _batches(
        file: Parquet, split: Split, columns: Sequence[str] | None
    ) -> Iterator[pa.RecordBatch]:
        """Without the views that Polars writes, which few of Arrow's functions take."""
        plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
        with file.open() as stored:
            for batch in file.batches(stored, split, columns):
                fields = [each.with_type(plain.get(each.type, each.type)) for each in batch.schema]
                yield batch.cast(pa.schema(fields)) if fields else batch

    def find(self, split: Split, names: Sequence[str]) -> Iterator[Found]:
        stems = {name.partition(".")[0] for name in names}
        needed = [n for n in self._schema.names if tidy_name(n).partition(".")[0] in stems]
        first = split.first_line
        for batch in self._batches(self.file, split, needed):
            rows = np.arange(first, first + batch.num_rows)
            columns = self.file.columns(batch, first)
            yield Found({name: columns[name] for name in names}, rows, np.ones_like(rows))
            first += batch.num_rows

    def _take(self, file: Parquet, starts: Places, columns: Sequence[str] | None) -> pa.Table:
        taken, first = [], 1
        for batch in self._batches(file, Split(), columns):
            inside = slice(*np.searchsorted(starts, [first, first + batch.num_rows]))
            taken.append(batch.take(starts[inside] - first))
            first += batch.num_rows
        return pa.Table.from_batches(taken)

    def fetch(self, starts: Places, lengths: Places) -> pa.Table:
        """INT96 times follow once more in nanoseconds. Neither unit holds every one of them."""
        records = self._take(self.file, starts, None)
        if self._int96:
            in_nanoseconds = copy.copy(self.file)
            in_nanoseconds.int96_unit = "ns"
            fine = self._take(in_nanoseconds, starts, self._int96)
            for name in fine.schema.names:
                records = records.append_column(name, fine[name])
        return records

    def write(self, path: str, records: pa.Table) -> None:
        width = len(self._schema)
        table = records.select(range(width)).cast(self._schema)
        for name, fine in zip(records.schema.names[width:], records.columns[width:], strict=True):
            if fine.cast(table[name].type, safe=False).equals(table[name]):
                place = table.schema.get_field_index(name)
                table = table.set_column(place, table.field(place).with_type(fine.type), fine)
        with storage.open_write(path) as file:
            pyarrow.parquet.write_table(
                table,
                file,
                compression=self._codec,
                use_deprecated_int96_timestamps=bool(self._int96),
                use_compliant_nested_type=False,  # Which would rename a list's items.
            )


def open_verbatim(
    path: str, options: ReadOptions, first: Verbatim | None = None
) -> Verbatim | None:
    """None for an empty file, as Beam writes for a shard with no rows."""
    content = look_into(path)
    if not content.head and not content.members:
        return None
    found: Verbatim
    if content.is_tfrecord:
        like = first if isinstance(first, WholeTFRecords) else None
        found = WholeTFRecords(path, content.compression, like)
    elif isinstance(file := open_file(path, options), Delimited):
        found = WholeLines(file)
    elif isinstance(file, Parquet):
        found = WholeParquet(file)
    else:
        raise DataError(f"{path} is not TFRecords, CSV or Parquet, so it cannot be sampled.")
    for what, value in found.form.items():
        if first and value != first.form[what]:
            raise DataError(
                f"{path} and {first.path} differ in their {what} ({value} and {first.form[what]}), "
                "so their records cannot share a file. Sample files of one kind."
            )
    return found
