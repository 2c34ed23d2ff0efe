"""Reads many small files together, since each call to Arrow has a fixed cost."""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from estrata.data.files import formats
from estrata.data.files.discovery import format_of
from estrata.data.files.formats import RawBatch, Split
from estrata.data.files.gridded import XarrayFile
from estrata.data.files.reader import TypedFile
from estrata.data.files.remote import size_of

TINY_BYTES = 20_000
_MAX_FILES = 1000
_Predicate = Callable[[TypedFile], bool]


class FileBatch(NamedTuple):
    """A typed batch, and the index of the table that it came from."""

    number: int
    batch: RawBatch


class _SmallFile(NamedTuple):
    """A file whose raw cells came in one batch."""

    number: int
    table: TypedFile
    raw: RawBatch

    @property
    def layout(self) -> Hashable:
        """The properties that decide how cells are parsed. Equal layouts are parsed together."""
        file = self.table.file
        return (
            self.raw.cells.schema.serialize().to_pybytes(),
            getattr(file, "delimiter", None),
            file.pads_cells,
            tuple(file.typed_numbers),
            file.options.decimal,
            file.options.date_format,
            len(self.table.columns),
        )


def _is_small(path: str) -> bool:
    """Whether a file is at most half a chunk. A Zarr store is a folder, so its size is unknown."""
    return format_of(path) is not XarrayFile and 2 * size_of(path) <= formats.CHUNK_BYTES


def _only_batch(file: formats.Format) -> RawBatch | None:
    """Returns a small file's only batch. None if the file is large, or has no batch or several."""
    first = list(itertools.islice(file.read(Split()), 2)) if _is_small(file.path) else []
    return first[0] if len(first) == 1 else None


def file_groups(paths: Sequence[str]) -> list[range]:
    """Groups consecutive small files, up to `CHUNK_BYTES` in all. A large file stands alone."""
    groups: list[range] = []
    room = 0
    for number, path in enumerate(paths):
        size, is_small = size_of(path), _is_small(path)
        if is_small and size < room and len(groups[-1]) < _MAX_FILES:
            groups[-1], room = range(groups[-1].start, number + 1), room - size
        else:
            groups.append(range(number, number + 1))
            room = formats.CHUNK_BYTES - size if is_small else 0
    return groups


def _convert_together(group: Sequence[_SmallFile]) -> dict[int, pa.RecordBatch]:
    """Returns typed cells by file number. Bisects to leave out files that must be read alone."""
    typed = group[0].table.convert_joined(pa.concat_batches([small.raw.cells for small in group]))
    if typed is None:
        half = len(group) // 2
        return _convert_together(group[:half]) | _convert_together(group[half:]) if half else {}
    by_number, start = {}, 0
    for number, _, raw in group:
        by_number[number] = typed.slice(start, raw.cells.num_rows)
        start += raw.cells.num_rows
    return by_number


def _typed(files: Sequence[_SmallFile], keeps_blank_rows: _Predicate) -> Iterator[list[FileBatch]]:
    by_layout = collections.defaultdict(list)
    for small in files:
        by_layout[small.layout].append(small)
    typed: dict[int, pa.RecordBatch] = {}
    for group in by_layout.values():
        typed |= _convert_together(group)
    reads = []
    for number, table, raw in files:
        if number in typed:
            batches = [table.located(typed[number], raw, keeps_blank_rows(table))]
        else:
            batches = list(table.read(Split(), keeps_blank_rows(table)))
        reads += [FileBatch(number, batch) for batch in batches]
    if reads:
        yield reads


def read_together(
    tables: Iterable[TypedFile], keeps_blank_rows: _Predicate = lambda table: False
) -> Iterator[list[FileBatch]]:
    """Yields the same batches as each table's `read`, in lists of about `CHUNK_BYTES`."""
    files: list[_SmallFile] = []
    size = 0
    for number, table in enumerate(tables):
        if raw := _only_batch(table.file):
            files.append(_SmallFile(number, table, raw))
            size += raw.cells.get_total_buffer_size()
        if not raw or size >= formats.CHUNK_BYTES or len(files) >= _MAX_FILES:
            yield from _typed(files, keeps_blank_rows)
            files, size = [], 0
        if not raw:
            for batch in table.read(Split(), keeps_blank_rows(table)):
                yield [FileBatch(number, batch)]
    yield from _typed(files, keeps_blank_rows)


def concatenate(reads: Sequence[FileBatch], paths: Sequence[str]) -> RawBatch:
    """Joins batches into one, whose `locate_row` also names the file. `paths` has one per table."""
    batches = [read.batch.cells for read in reads]
    starts = [0, *itertools.accumulate(map(len, batches))]

    def locate_row(row: int) -> str:
        index = bisect.bisect_right(starts, row) - 1
        number, batch = reads[index]
        return f"{paths[number]}, {batch.locate_row(row - starts[index])}"

    return RawBatch(pa.concat_batches(batches) if batches[1:] else batches[0], locate_row)
