"""Many small files, whose cells are converted together, since each call to Arrow has its cost."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from estrata.data.files import formats
from estrata.data.files.discovery import format_of
from estrata.data.files.formats import RawBatch, Split, only_batch
from estrata.data.files.gridded import Gridded
from estrata.data.files.reader import Table
from estrata.data.files.remote import size_of

TINY_BYTES = 20_000
_MOST_FILES = 1000
_Choice = Callable[[Table], bool]


class Read(NamedTuple):
    number: int  # Of its table.
    batch: RawBatch


class _Whole(NamedTuple):
    """A file that came in one batch."""

    number: int
    table: Table
    raw: RawBatch

    @property
    def layout(self) -> Hashable:
        """All that decides how its cells are converted."""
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
    """A Zarr store is a folder, whose own size says nothing."""
    return format_of(path) is not Gridded and 2 * size_of(path) <= formats.CHUNK_BYTES


def bundles(paths: Sequence[str]) -> list[range]:
    """Parts the files into runs: of small ones that add up to a piece at most, or of one."""
    found: list[range] = []
    room = 0
    for number, path in enumerate(paths):
        size, is_small = size_of(path), _is_small(path)
        if is_small and size < room and len(found[-1]) < _MOST_FILES:
            found[-1], room = range(found[-1].start, number + 1), room - size
        else:
            found.append(range(number, number + 1))
            room = formats.CHUNK_BYTES - size if is_small else 0
    return found


def _presumed(alike: Sequence[_Whole]) -> dict[int, pa.RecordBatch]:
    """By file. Halving leaves out those that must settle their own spelling."""
    typed = alike[0].table.as_presumed(pa.concat_batches([whole.raw.cells for whole in alike]))
    if typed is None:
        half = len(alike) // 2
        return _presumed(alike[:half]) | _presumed(alike[half:]) if half else {}
    found, start = {}, 0
    for number, _, raw in alike:
        found[number] = typed.slice(start, raw.cells.num_rows)
        start += raw.cells.num_rows
    return found


def _converted(wholes: Sequence[_Whole], keeps_blank_rows: _Choice) -> Iterator[list[Read]]:
    by_layout = collections.defaultdict(list)
    for whole in wholes:
        by_layout[whole.layout].append(whole)
    typed: dict[int, pa.RecordBatch] = {}
    for alike in by_layout.values():
        typed |= _presumed(alike)
    reads = []
    for number, table, raw in wholes:
        if number not in typed:
            batches = list(table.read(Split(), keeps_blank_rows(table)))
        elif keeps_blank_rows(table):
            batches = [RawBatch(typed[number], raw.place)]
        else:
            batches = [table.filled(typed[number], raw)]
        reads += [Read(number, batch) for batch in batches]
    if reads:
        yield reads


def read_together(
    tables: Iterable[Table], keeps_blank_rows: _Choice = lambda table: False
) -> Iterator[list[Read]]:
    """What each table's own `read` gives, in order, and in runs that come to about a piece."""
    wholes: list[_Whole] = []
    size = 0
    for number, table in enumerate(tables):
        if raw := _is_small(table.file.path) and only_batch(table.file.read(Split())):
            wholes.append(_Whole(number, table, raw))
            size += raw.cells.get_total_buffer_size()
        if not raw or size >= formats.CHUNK_BYTES or len(wholes) >= _MOST_FILES:
            yield from _converted(wholes, keeps_blank_rows)
            wholes, size = [], 0
        if not raw:
            for batch in table.read(Split(), keeps_blank_rows(table)):
                yield [Read(number, batch)]
    yield from _converted(wholes, keeps_blank_rows)


def joined(reads: Sequence[Read]) -> pa.RecordBatch:
    batches = [read.batch.cells for read in reads]
    return pa.concat_batches(batches) if batches[1:] else batches[0]
