"""The base of JSON, Avro and TFRecord: records as columns of text, with one for each field."""

import abc
import datetime
import decimal
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import pyarrow as pa

from estrata.columns.arrow import match_names
from estrata.columns.nested import field_paths, field_values
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    batched,
    checked_names,
    tidy_name,
)
from estrata.errors import DataError

Record: TypeAlias = dict[str, Any]
NOT_TEXT = b"\xff"  # Stands for bytes, such as an image's, that no kind of column can use.
RecordList: TypeAlias = tuple[Sequence[Record], Callable[[int], str]]

_RECORDS_PER_BATCH = 20_000
_BYTES_PER_BATCH = 8 * CHUNK_BYTES


def nesting_error(location: str) -> DataError:
    return DataError(f"{location}: objects or lists are nested too deeply to read. Flatten them.")


def _as_json(value: Any) -> int | float | str:
    if not isinstance(value, decimal.Decimal):
        return str(value)
    return int(value) if value.as_tuple().exponent == 0 else float(value)


def _as_cell(value: Any) -> str | bytes | None:
    if value is None or isinstance(value, str):
        return value or None
    if type(value) in (int, float):
        return repr(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=_as_json)
    if isinstance(value, bytes):
        try:
            return value.decode() or None
        except UnicodeDecodeError:
            return NOT_TEXT
    return value.isoformat() if isinstance(value, datetime.date) else str(value)


def _column(values: Iterable[Any]) -> pa.Array:
    """Converts values to text, as in a CSV, so that a bad value can be reported with its row."""
    cells = pa.array([_as_cell(value) for value in values])
    return cells if pa.types.is_binary(cells.type) else cells.cast(pa.string())


def _are_numbers(values: Sequence[Any]) -> bool:
    types = set(map(type, values))
    return bool(types & {int, float, decimal.Decimal}) and str not in types


class Fields:
    """The columns of a file of records, nested fields included, as its first records show them."""

    def __init__(self, path: str, records: Sequence[Record]) -> None:
        self._path = path
        # For a column such as `user.age`: the record's key, and the keys below it.
        self.nested: dict[str, tuple[str, tuple[str, ...]]] = {}
        names, self.objects = [], []
        for key in dict.fromkeys(itertools.chain(*records)):
            values = [record.get(key) for record in records]
            try:
                paths = field_paths(values)
            except RecursionError:
                raise nesting_error(f"{path}, column {key!r}") from None
            fields = {tidy_name(".".join((key, *keys))): (key, keys) for keys in paths}
            self.nested |= fields
            names += [tidy_name(key), *fields]
            if paths and all(isinstance(v, dict) or v in (None, "", []) for v in values):
                self.objects.append(tidy_name(key))
        self.names = list(dict.fromkeys(names))
        self.numbers = [n for n, values in self._values(records).items() if _are_numbers(values)]

    def _values(self, records: Sequence[Record]) -> dict[str, list[Any]]:
        keys = dict.fromkeys(itertools.chain(self.names, *records))
        columns = {tidy_name(key): [record.get(key) for record in records] for key in keys}
        for name, (key, path) in self.nested.items():
            # A record may also have the flat key "user.age".
            pairs = zip(columns[name], field_values(columns[tidy_name(key)], path), strict=True)
            columns[name] = [inner if flat is None else flat for flat, inner in pairs]
        return columns

    def columns(self, records: Sequence[Record]) -> dict[str, pa.Array]:
        try:
            return {name: _column(values) for name, values in self._values(records).items()}
        except RecursionError:
            raise nesting_error(self._path) from None


class Records(Format):
    """The file's columns are the fields of its first batch of records."""

    @abc.abstractmethod
    def _record_lists(self, split: Split) -> Iterator[RecordList]:
        """Yields batches of records, each with a function that gives a record's location."""

    def __post_init__(self) -> None:
        records = next((records for records, _ in self._record_lists(Split())), [])
        self._fields = Fields(self.path, records)
        self.data_names = checked_names(self.path, self._fields.names)
        self.objects, self.typed_numbers = self._fields.objects, self._fields.numbers

    def fields_of(self, name: str) -> list[str]:
        """Also returns the column itself, if it mixes objects with other values."""
        for key in match_names([name], set(self.data_names) - set(self.objects)).values():
            nested = self._fields.nested.items()
            fields = [field for field, (top, _) in nested if tidy_name(top) == key]
            if fields:
                return [name, *fields]
        return super().fields_of(name)

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        for records, locate_row in self._record_lists(split):
            yield RawBatch(pa.record_batch(self._fields.columns(records)), locate_row)


class StreamedRecords(Records):
    """A format that can only be read from start to end, one record at a time."""

    @abc.abstractmethod
    def _records(self) -> Iterator[tuple[Record, int]]:
        """Yields each record, and its approximate size in bytes."""

    def _record_lists(self, split: Split) -> Iterator[RecordList]:
        sized = self._records()
        for batch, locate in batched(sized, itemgetter(1), _RECORDS_PER_BATCH, _BYTES_PER_BATCH):
            yield [record for record, _ in batch], locate
