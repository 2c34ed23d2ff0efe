"""What every file format provides, and the byte streams under the text formats."""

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
from estrata.data.files.magic_bytes import compress, open_unpacked
from estrata.data.options import ReadOptions
from estrata.errors import DataError

T = TypeVar("T")
CHUNK_BYTES = 8 << 20
_COLUMNS_PER_CHUNK, _MOST_CHUNKS = 500, 6
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
Positions: TypeAlias = NDArray[np.int64]
RECORD = "__record__"  # The column that holds whole records as bytes.


class Split(NamedTuple):
    """A part of a file that can be read on its own. A length of None means to the end."""

    start: int = 0
    length: int | None = None
    first_line: int = 1


class RawBatch(NamedTuple):
    """Cells as the file holds them, and a way to say where a row is, such as "line 12"."""

    cells: pa.RecordBatch
    place: Callable[[int], str]


@dataclasses.dataclass
class Format(abc.ABC):
    """One file. `own_names` are its columns, and `names` adds those of partition folders."""

    path: str
    options: ReadOptions
    compression: str | None = None
    own_names: list[str] = dataclasses.field(init=False)
    # Columns of nested objects. Their fields are columns too, and are used instead.
    objects: Sequence[str] = dataclasses.field(init=False, default=())
    # The types that columns of text are likely to hold. A format may parse them so itself.
    likely_types: Mapping[str, pa.DataType] = dataclasses.field(init=False, default_factory=dict)
    # Text columns that the file itself holds as numbers, so that their decimal mark is a point.
    typed_numbers: Collection[str] = dataclasses.field(init=False, default=())
    # Whether the writer put space around every cell, so that it is no part of any.
    pads_cells: bool = dataclasses.field(init=False, default=False)

    @abc.abstractmethod
    def __post_init__(self) -> None:
        """Inspects the file, and sets `own_names`."""

    @functools.cached_property
    def folder_cells(self) -> dict[str, str | None]:
        """The columns that only the file's folders hold."""
        return {n: v for n, v in folder_values(self.path).items() if n not in self.own_names}

    @functools.cached_property
    def names(self) -> list[str]:
        return [*self.own_names, *self.folder_cells] if self.own_names else []

    @property
    def chunks_in_a_piece(self) -> int:
        """How many times `CHUNK_BYTES` to read at once. A wide file's batches are larger."""
        return min(1 + len(self.own_names) // _COLUMNS_PER_CHUNK, _MOST_CHUNKS)

    def fields_of(self, name: str) -> list[str]:
        """The columns that `user` stands for, such as `user.age`. A plain column has none."""
        plain = [each for each in self.names if each not in self.objects]
        if match_names([name], plain):
            return []
        return [each for each in plain if each.casefold().startswith(f"{name.casefold()}.")]

    def splits(self, chunk_bytes: int) -> list[Split]:
        return [Split()]

    @abc.abstractmethod
    def read_own(self, split: Split) -> Iterator[RawBatch]:
        """The cells inside the file."""

    def read(self, split: Split) -> Iterator[RawBatch]:
        """`Split()` reads the whole file."""
        for cells, place in self.read_own(split):
            for name, value in self.folder_cells.items():
                column = pa.repeat(pa.scalar(value, pa.string()), len(cells))
                cells = cells.append_column(name, column)
            yield RawBatch(cells, place)


def partition_folders(path: str) -> list[str]:
    """The folders around a file that are named as in `year=2024/month=3/rows.parquet`."""
    inner_first = reversed(path.split("/")[:-1])
    return list(itertools.takewhile(lambda name: "=" in name[1:], inner_first))[::-1]


def folder_values(path: str) -> dict[str, str | None]:
    """Spark, Hive and Arrow leave a partition column out of the files, and name folders by it."""
    pairs = [map(unquote, folder.split("=", 1)) for folder in partition_folders(path)]
    return {tidy_name(name): None if value == _HIVE_NULL else value for name, value in pairs}


def batched(
    records: Iterable[T], size_of: Callable[[T], int], most_records: int, most_bytes: int
) -> Iterator[tuple[list[T], Callable[[int], str]]]:
    """Groups a stream of records. Each list comes with a function that names a record's place."""
    batch, first, size = [], 1, 0
    for record in records:
        batch.append(record)
        size += size_of(record)
        if len(batch) == most_records or size >= most_bytes:
            yield batch, counted_from("record", first)
            batch, first, size = [], first + len(batch), 0
    if batch:
        yield batch, counted_from("record", first)


def counted_from(word: str, first: int) -> Callable[[int], str]:
    """Names a batch's rows by their number in the file, such as "row 12"."""
    return lambda row: f"{word} {first + row}"


def count_byte(data: bytes, byte: bytes, start: int = 0, end: int | None = None) -> int:
    """Several times faster than `bytes.count`, and without the interpreter lock."""
    if byte not in data:
        return 0
    return int(np.count_nonzero(np.frombuffer(data, np.uint8)[start:end] == ord(byte)))


def line_bounds(data: bytes) -> np.ndarray:
    """The offset at which each line starts, and then the length of `data`."""
    codes = np.frombuffer(data, np.uint8)
    is_feed = codes == ord("\n")
    is_end = is_feed | ((codes == ord("\r")) & ~np.append(is_feed[1:], False))
    is_end[-1] = True
    return np.append(0, np.flatnonzero(is_end) + 1)


def tidy_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def checked_names(path: str, names: Sequence[str]) -> list[str]:
    """Tidies a header's names. Raises if there are too many, or if one is repeated."""
    if len(names) > MAX_COLUMNS:
        raise DataError(f"{path} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")
    first: dict[str, int] = {}
    for place, name in enumerate(map(tidy_name, names), 1):
        if name and first.setdefault(name, place) != place:
            raise DataError(
                f"{path}: columns {first[name]} and {place} are both called {name!r}. Rename one. "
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
            with open_unpacked(self.path, self.compression) as stream:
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
        """Where the last whole row of a block ends; the block begins with a row."""
        return (block.rfind(b"\n") + 1) or (block.rfind(b"\r") + 1)

    def _blocks(self, chunk_bytes: int) -> Iterator[tuple[Split, bytes]]:
        """Yields each split of whole rows, with a block that begins with them and may be longer."""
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
        """Yields chunks of whole rows, each with its own split."""
        if split.length is None:
            yield from ((own, block[: own.length]) for own, block in self._blocks(chunk_bytes))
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


class Copyable(Format):
    """Its records can be located, fetched and written again unchanged, as a sample's are."""

    @property
    def stored_names(self) -> list[str]:
        """The columns that `locate` can give. Those of partition folders are not in the records."""
        return [name for name in self.own_names if name and name not in self.objects]

    @property
    def suffix(self) -> str:
        """Such as `.csv.gz`, without a shard's number."""
        name = re.sub(r"-\d+-of-\d+", "", os.path.basename(self.path))
        return re.findall(r"(?:\.[A-Za-z]\w*){0,2}$", name)[0]

    @property
    @abc.abstractmethod
    def layout(self) -> dict[str, Any]:
        """What must be equal in two files for their records to go into one."""

    @abc.abstractmethod
    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        """Reads the named columns, and each record's position. Leaves out an unreadable column."""

    @abc.abstractmethod
    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        """The records at these positions, which must be in ascending order."""

    @abc.abstractmethod
    def write(self, path: str, records: pa.Table) -> None:
        """Writes records from `fetch` to a new file of this format."""

    def _write_compressed(self, path: str, data: bytes) -> None:
        storage.write_bytes(path, compress(data, self.compression, os.path.basename(path)))


def record_table(records: list[bytes]) -> pa.Table:
    return pa.table({RECORD: pa.array(records, pa.large_binary())})
