"""Formats whose rows name their fields: JSON, Avro and TFRecord."""

import abc
import functools
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import matched
from estrata.data.files import avro
from estrata.data.files.fields import NOT_TEXT, Fields, Record, too_deep
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    TextFormat,
    checked_names,
    counted_from,
    tidy_name,
)
from estrata.data.files.magic_bytes import open_unpacked
from estrata.data.files.tfrecord import tf_records
from estrata.errors import DataError

Run: TypeAlias = tuple[Sequence[Record], Callable[[int], str]]

_RECORDS_PER_BATCH = 20_000
_BYTES_PER_BATCH = 8 * CHUNK_BYTES
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


class Records(Format):
    """The first run of records settles the columns."""

    @abc.abstractmethod
    def _runs(self, split: Split) -> Iterator[Run]: ...

    def __post_init__(self) -> None:
        records = next((records for records, _ in self._runs(Split())), [])
        self._fields = Fields(self.path, records)
        self.own_names = checked_names(self.path, self._fields.names)
        self.objects, self.typed_numbers = self._fields.objects, self._fields.numbers

    def fields_of(self, name: str) -> list[str]:
        """A column that mixes objects with other values stands for itself too."""
        for key in matched([name], set(self.own_names) - set(self.objects)).values():
            nested = self._fields.nested.items()
            fields = [field for field, (top, _) in nested if tidy_name(top) == key]
            if fields:
                return [name, *fields]
        return super().fields_of(name)

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        for records, place in self._runs(split):
            yield RawBatch(pa.record_batch(self._fields.columns(records)), place)


def _unique(path: str, line: int, pairs: list[tuple[str, Any]]) -> Record:
    record = dict(pairs)
    if len(record) < len(pairs):
        checked_names(f"{path}, line {line}", [name for name, _ in pairs])
    return record


class JsonLines(Records, TextFormat):
    def _record(self, text: str, line: int) -> Record:
        try:
            record = json.loads(text, object_pairs_hook=functools.partial(_unique, self.path, line))
        except json.JSONDecodeError as error:
            record = error
        except RecursionError:
            raise too_deep(f"{self.path}, line {line}") from None
        if not isinstance(record, dict):
            cause = f" ({record.msg})" if isinstance(record, json.JSONDecodeError) else ""
            raise DataError(
                f"{self.path}, line {line}: expected one whole JSON object on the line{cause}. "
                "The file may be cut short, or may not be JSON Lines."
            )
        return record

    def _runs(self, split: Split) -> Iterator[Run]:
        for chunk, data in self.chunks(split):
            ending = "\n" if b"\n" in data else "\r"
            lines = enumerate(self.decode(data, chunk.first_line).split(ending), chunk.first_line)
            records = {line: self._record(text, line) for line, text in lines if text.strip()}
            if records:
                yield list(records.values()), [f"line {line}" for line in records].__getitem__


class _Streamed(Records):
    """Read from start to end, a record at a time."""

    @abc.abstractmethod
    def _records(self) -> Iterator[tuple[Record, int]]:
        """Each record, and about how many bytes it takes."""

    def _runs(self, split: Split) -> Iterator[Run]:
        records, first, total = [], 1, 0
        for record, size in self._records():
            records.append(record)
            total += size
            if len(records) == _RECORDS_PER_BATCH or total >= _BYTES_PER_BATCH:
                yield records, counted_from("record", first)
                records, first, total = [], first + len(records), 0
        if records:
            yield records, counted_from("record", first)


class JsonArray(_Streamed):
    """An array of objects, or indented objects one after another. It is read as a stream."""

    def _records(self) -> Iterator[tuple[Record, int]]:
        encoding = "utf-8-sig" if self.options.encoding == "utf-8" else self.options.encoding
        with open_unpacked(self.path, self.compression) as stream:
            try:
                yield from self._objects(io.TextIOWrapper(stream, encoding))
            except UnicodeError:
                raise DataError(
                    f"{self.path} is not {self.options.encoding} text. Name its encoding in "
                    "data.encoding."
                ) from None

    def _objects(self, stream: io.TextIOWrapper) -> Iterator[tuple[Record, int]]:
        text, end, line, in_array = "", 0, 1, False
        decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: _unique(self.path, line, pairs))
        while True:
            if len(text) - end < CHUNK_BYTES and (more := stream.read(2 * CHUNK_BYTES)):
                text, end = text[end:] + more, 0
            start = _BETWEEN_RECORDS.match(text, end).end()  # type: ignore[union-attr]
            line += text.count("\n", end, start)
            if start == len(text) and not in_array:
                return
            if text.startswith("]" if in_array else "[", start):
                end, in_array = start + 1, not in_array
                continue
            try:
                record, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                line += text.count("\n", start, error.pos)
                raise DataError(
                    f"{self.path}, line {line}: this is not valid JSON ({error.msg}). The file "
                    "may be cut short, or a record may be over 8 MB long."
                ) from None
            except RecursionError:
                raise too_deep(f"{self.path}, line {line}") from None
            if not isinstance(record, dict):
                raise DataError(
                    f"{self.path}, line {line}: expected a JSON object for each row, but found "
                    f"{text[start:end][:40]}."
                )
            yield record, end - start
            line += text.count("\n", start, end)


class Avro(_Streamed):
    def _records(self) -> Iterator[tuple[Record, int]]:
        with open_unpacked(self.path, self.compression) as stream:
            try:
                for block in avro.library().block_reader(stream):
                    for record in block:
                        if not isinstance(record, dict):
                            raise ValueError(f"it holds {type(record).__name__} values")
                        yield record, block.size // block.num_records
            except Exception as error:  # Each of Avro's codecs has errors of its own.
                if getattr(error, "errno", None):  # The disk or the store failed.
                    raise
                raise DataError(
                    f"{self.path} is truncated, or is not an Avro file of records: {error}."
                ) from None


def _feature_values(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    if kind == "bytes_list":
        return [value.decode() for value in values]
    if kind == "float_list":  # By way of its shortest spelling, so that 39.1 stays 39.1.
        return [float(str(np.float32(value))) for value in values]
    return values


def _feature_cell(feature: Any) -> Any:
    try:
        values = _feature_values(feature)
    except UnicodeDecodeError:
        return NOT_TEXT
    return values[0] if len(values) == 1 else values or None


def _feature_list_cell(feature_list: Any) -> Any:
    """Floats keep their steps, and so are a sequence. Words and whole numbers are one list."""
    try:
        steps = list(map(_feature_values, feature_list.feature))
    except UnicodeDecodeError:
        return NOT_TEXT
    values = [value for step in steps for value in step]
    if values and isinstance(values[0], float):
        gap = [None] * max(map(len, steps))
        return [step or gap for step in steps]
    return values or None


class TFRecord(_Streamed):
    """`tf.Example` or `tf.SequenceExample` records. An absent feature is a missing value."""

    def _records(self) -> Iterator[tuple[Record, int]]:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        number = 1
        try:
            for data in tf_records(self.path, self.compression):
                # A tf.Example has the bytes of a SequenceExample with only a context.
                example = tf.train.SequenceExample.FromString(data)
                features, lists = example.context.feature, example.feature_lists.feature_list
                record = {name: _feature_cell(features[name]) for name in sorted(features)}
                for name in sorted(lists):
                    own_name = f"{name}.steps" if name in features else name
                    record[own_name] = _feature_list_cell(lists[name])
                yield record, len(data)
                number += 1
        except (DecodeError, UnicodeDecodeError) as error:
            raise DataError(f"{self.path}, record {number}: not a tf.Example ({error}).") from None
