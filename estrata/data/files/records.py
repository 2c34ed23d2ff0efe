"""The base of the formats whose rows name their fields: JSON, Avro and TFRecord."""

import abc
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import TypeAlias

import pyarrow as pa

from estrata.columns.arrow import match_names
from estrata.data.files.fields import Fields, Record
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    batched,
    checked_names,
    tidy_name,
)

RecordList: TypeAlias = tuple[Sequence[Record], Callable[[int], str]]

_RECORDS_PER_BATCH = 20_000
_BYTES_PER_BATCH = 8 * CHUNK_BYTES


class Records(Format):
    """The file's columns are the fields of its first batch of records."""

    @abc.abstractmethod
    def _record_lists(self, split: Split) -> Iterator[RecordList]:
        """Batches of records, each with a function that names a record's place in the file."""

    def __post_init__(self) -> None:
        records = next((records for records, _ in self._record_lists(Split())), [])
        self._fields = Fields(self.path, records)
        self.own_names = checked_names(self.path, self._fields.names)
        self.objects, self.typed_numbers = self._fields.objects, self._fields.numbers

    def fields_of(self, name: str) -> list[str]:
        """A column that mixes objects with other values stands for itself too."""
        for key in match_names([name], set(self.own_names) - set(self.objects)).values():
            nested = self._fields.nested.items()
            fields = [field for field, (top, _) in nested if tidy_name(top) == key]
            if fields:
                return [name, *fields]
        return super().fields_of(name)

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        for records, place in self._record_lists(split):
            yield RawBatch(pa.record_batch(self._fields.columns(records)), place)


class StreamedRecords(Records):
    """Read from start to end, a record at a time."""

    @abc.abstractmethod
    def _records(self) -> Iterator[tuple[Record, int]]:
        """Each record, and about how many bytes it takes."""

    def _record_lists(self, split: Split) -> Iterator[RecordList]:
        sized = self._records()
        for batch, place in batched(sized, itemgetter(1), _RECORDS_PER_BATCH, _BYTES_PER_BATCH):
            yield [record for record, _ in batch], place
