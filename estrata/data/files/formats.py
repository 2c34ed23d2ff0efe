"""The base classes of the file formats, and helpers that the formats share."""

import abc
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.arrow import match_names
from estrata.columns.limits import MAX_CELL_BYTES, MAX_COLUMNS
from estrata.data.files.magic_bytes import compress, open_decompressed
from estrata.data.options import ReadOptions
from estrata.errors import DataError

T = TypeVar("T")
CHUNK_BYTES = 8 << 20
_COLUMNS_PER_CHUNK, _MAX_CHUNKS = 500, 6  # See `Format.chunks_per_piece`.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
Positions: TypeAlias = NDArray[np.int64]
RECORD = "__record__"  # The column that holds whole records as bytes.


class Split(NamedTuple):
    """A part of a file that can be read on its own. A length of None means to the end."""

    start: int = 0
    length: int | None = None
    first_line: int = 1


class RawBatch(NamedTuple):
    """A batch of cells. `locate_row(row)` gives a row's location in its file, such as "line 12"."""

    cells: pa.RecordBatch
    locate_row: Callable[[int], str]


@dataclasses.dataclass
class Format(abc.ABC):
    """One input file. `names` are its `data_names`, plus those of its partition folders."""

    path: str
    options: ReadOptions
    compression: str | None = None
    data_names: list[str] = dataclasses.field(init=False)
    # Columns of nested objects. Their fields are columns too, and are used instead.
    objects: Sequence[str] = dataclasses.field(init=False, default=())
    # The likely types of text columns. A format may use them to parse those columns itself.
    likely_types: Mapping[str, pa.DataType] = dataclasses.field(init=False, default_factory=dict)
    # Columns that are read as text but stored as numbers, so their decimal mark is a point.
    typed_numbers: Collection[str] = dataclasses.field(init=False, default=())
    # Whether every cell is padded with spaces, which are then not part of the values.
    pads_cells: bool = dataclasses.field(init=False, default=False)

    @abc.abstractmethod
    def __post_init__(self) -> None:
        """Inspects the file, and sets `data_names`."""

    @functools.cached_property
    def folder_cells(self) -> dict[str, str | None]:
        """The values of the partition columns, which are in folder names and not in the file."""
        return {n: v for n, v in folder_values(self.path).items() if n not in self.data_names}

    @functools.cached_property
    def names(self) -> list[str]:
        return [*self.data_names, *self.folder_cells] if self.data_names else []

    @property
    def chunks_per_piece(self) -> int:
        """How many times `CHUNK_BYTES` to read at once. A wide file's batches are larger."""
        return min(1 + len(self.data_names) // _COLUMNS_PER_CHUNK, _MAX_CHUNKS)

    def fields_of(self, name: str) -> list[str]:
        """Returns a nested column's fields, such as `user.age` for `user`, or else []."""
        plain = [each for each in self.names if each not in self.objects]
        if match_names([name], plain):
            return []
        return [each for each in plain if each.casefold().startswith(f"{name.casefold()}.")]

    def splits(self, chunk_bytes: int) -> list[Split]:
        return [Split()]

    @abc.abstractmethod
    def read_data(self, split: Split) -> Iterator[RawBatch]:
        """Yields the cells stored in the file, without the partition columns."""

    def read(self, split: Split) -> Iterator[RawBatch]:
        """Yields a split's cells with the partition columns. `Split()` is the whole file."""
        for cells, locate_row in self.read_data(split):
            for name, value in self.folder_cells.items():
                column = pa.repeat(pa.scalar(value, pa.string()), len(cells))
                cells = cells.append_column(name, column)
            yield RawBatch(cells, locate_row)


def partition_folders(path: str) -> list[str]:
    """Returns the `name=value` folders around a file, as in `year=2024/month=3/a.parquet`."""
    inner_first = reversed(path.split("/")[:-1])
    return list(itertools.takewhile(lambda name: "=" in name[1:], inner_first))[::-1]


def folder_values(path: str) -> dict[str, str | None]:
    """Returns the partition values, which Spark, Hive and Arrow store only in folder names."""
    pairs = [map(unquote, folder.split("=", 1)) for folder in partition_folders(path)]
    return {tidy_name(name): None if value == _HIVE_NULL else value for name, value in pairs}


def batched(
    records: Iterable[T], size_of: Callable[[T], int], max_records: int, max_bytes: int
) -> Iterator[tuple[list[T], Callable[[int], str]]]:
    """Groups records into lists. Each comes with a function that gives a record's location."""
    batch, first, size = [], 1, 0
    for record in records:
        batch.append(record)
        size += size_of(record)
        if len(batch) == max_records or size >= max_bytes:
            yield batch, row_locator("record", first)
            batch, first, size = [], first + len(batch), 0
    if batch:
        yield batch, row_locator("record", first)


def row_locator(word: str, first: int) -> Callable[[int], str]:
    """Returns a function that maps a row's index in a batch to a location such as "row 12"."""
    return lambda row: f"{word} {first + row}"


def count_byte(data: bytes, byte: bytes, start: int = 0, end: int | None = None) -> int:
    """Counts a byte several times faster than `bytes.count`, and without holding the GIL."""
    if byte not in data:
        return 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8)[start:end] == ord(byte)))


def line_bounds(data: bytes) -> np.ndarray:
    """Returns the offset at which each line starts, followed by the length of `data`."""
    octets = np.frombuffer(data, np.uint8)
    is_feed = octets == ord("\n")
    is_end = is_feed | ((octets == ord("\r")) & ~np.append(is_feed[1:], False))
    is_end[-1] = True
    return np.append(0, np.flatnonzero(is_end) + 1)


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def checked_names(path: str, names: Sequence[str]) -> list[str]:
    """Tidies a header's names. Raises if there are too many, or if one is repeated."""
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{path} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    first: dict[str, int] = {}
    for number, name in enumerate(map(tidy_name, names), 1):
        if name and first.setdefault(name, number) != number:
            raise DataError(
                f"{path}: columns {first[name]} and {number} are both called {name!r}. Rename one. "
                "If that row is data, not a header, list the names in data.columns."
            )
    return [tidy_name(name) for name in names]


class _Transcoded(io.RawIOBase):
    def __init__(self, stream: IO[bytes], encoding: str) -> None:
        self._text = io.TextIOWrapper(stream, encoding, newline="")

    def read(self, size: int = -1) -> bytes:
        return self._text.read(size).encode()


class TextFormat(Format):
    """Lines of text, which can be split between workers unless they are compressed."""

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file as UTF-8."""
        try:
            with open_decompressed(self.path, self.compression) as stream:
                if self.options.encoding != "utf-8":
                    stream = _Transcoded(stream, self.options.encoding)  # type: ignore[assignment]
                yield stream
        except UnicodeError as error:
            raise DataError(f"{self.path} is not {self.options.encoding} text: {error}.") from None

    def decode(self, data: bytes, first_line: int) -> str:
        try:
            return data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = first_line + data.count(b"\n", 0, error.start)
            raise DataError(
                f"{self.path}, line {line}: this is not UTF-8 text. Save the file as UTF-8, or "
                "name its encoding in data.encoding (for example cp1252 or utf-16)."
            ) from None

    def row_end(self, block: bytes) -> int:
        """Returns the end offset of the last complete row. The block must begin with a row."""
        return (block.rfind(b"\n") + 1) or (block.rfind(b"\r") + 1)

    def _blocks(self, chunk_bytes: int) -> Iterator[tuple[Split, bytes]]:
        """Yields each split of complete rows, and a block that holds them and perhaps more."""
        with self.open() as stream:
            start, line, block = 0, 1, stream.read(chunk_bytes)
            while block:
                following = stream.read(chunk_bytes)
                end = self.row_end(block) if following else len(block)
                if not end and len(block) > 8 * MAX_CELL_BYTES:
                    raise DataError(f"{self.path}, line {line}: the row is over 8 MB long.")
                if end:
                    yield Split(start, end, line), block
                line += count_byte(block, b"\n", 0, end) or count_byte(block, b"\r", 0, end)
                start, block = start + end, block[end:] + following

    def chunks(self, split: Split, chunk_bytes: int = CHUNK_BYTES) -> Iterator[tuple[Split, bytes]]:
        """Yields chunks of complete rows, each with the split that it covers."""
        if split.length is None:
            yield from ((part, block[: part.length]) for part, block in self._blocks(chunk_bytes))
            return
        with self.open() as stream:
            stream.seek(split.start)
            yield split, stream.read(split.length)

    def splits(self, chunk_bytes: int) -> list[Split]:
        if self.compression or self.options.encoding != "utf-8":  # It cannot seek.
            return [Split()]
        return [split for split, _ in self._blocks(chunk_bytes)]


class LocatedRecords(NamedTuple):
    """Some columns of consecutive records, and where each record is in its file."""

    columns: dict[str, pa.Array]
    starts: Positions
    lengths: Positions


class CopyableFormat(Format):
    """A format whose records can be copied unchanged to a new file, to write a sample."""

    @property
    def stored_names(self) -> list[str]:
        """The columns that `locate` can give. Those of partition folders are not in the records."""
        return [name for name in self.data_names if name and name not in self.objects]

    @property
    def suffix(self) -> str:
        """The file's extension, such as `.csv.gz`, without a shard's number."""
        name = re.sub(r"-\d+-of-\d+", "", os.path.basename(self.path))
        return re.findall(r"(?:\.[A-Za-z]\w*){0,2}$", name)[0]

    @property
    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """The properties that two files must share for their records to be copied into one."""

    @abc.abstractmethod
    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        """Reads the named columns, and each record's position. Omits any unreadable column."""

    @abc.abstractmethod
    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        """Reads the records at these positions, which must be in ascending order."""

    @abc.abstractmethod
    def write(self, path: str, records: pa.Table) -> None:
        """Writes records from `fetch` to a new file of this format."""

    def _write_compressed(self, path: str, data: bytes) -> None:
        storage.write_bytes(path, compress(data, self.compression, os.path.basename(path)))


def record_table(records: list[bytes]) -> pa.Table:
    return pa.table({RECORD: pa.array(records, pa.large_binary())})
