"""TFRecord files: as a table of text cells, or as the serialized records that a model takes."""

import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from estrata.data.files.formats import (
    CHUNK_BYTES,
    RECORD,
    CopyableFormat,
    LocatedRecords,
    Positions,
    RawBatch,
    Split,
    record_table,
    row_locator,
)
from estrata.data.files.magic_bytes import has_record_length, masked_crc, open_decompressed
from estrata.data.files.records import NOT_TEXT, Record, StreamedRecords
from estrata.errors import DataError
from estrata.process.lazy import tf

# A record is framed as: its length, the length's CRC, the record, and the record's CRC.
_LENGTH_BYTES, _CRC_BYTES = 8, 4
_HEADER_BYTES = _LENGTH_BYTES + _CRC_BYTES
_FRAME_BYTES = _HEADER_BYTES + _CRC_BYTES
_READ_BYTES = 1 << 20
_length_at: Any = struct.Struct("<Q").unpack_from
_FIRST_RECORDS, _RECORDS_PER_BATCH = 1000, 25_000
_DTYPES = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}


def _complete_records(data: bytes) -> tuple[list[bytes], list[int]]:
    """Returns the complete records and their frames' offsets, plus the offset after the last."""
    starts, start, last = [0], 0, len(data) - _FRAME_BYTES
    while start <= last and (length := _length_at(data, start)[0]) <= last - start:
        starts.append(start := start + length + _FRAME_BYTES)
    bounds = itertools.pairwise(starts)
    return [data[start + _HEADER_BYTES : end - _CRC_BYTES] for start, end in bounds], starts


def _checksums(chunks: list[bytes]) -> Any:
    return masked_crc(np.fromiter(map(google_crc32c.value, chunks), np.int64, len(chunks)))


def _count_intact(data: bytes, records: list[bytes], starts: list[int]) -> int:
    """Counts the records before the first one that fails a checksum."""
    if not records:
        return 0
    bounds = np.array(starts)
    uint32_at: Any = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))  # By byte offset.
    lengths, inverse = np.unique(np.diff(bounds) - _FRAME_BYTES, return_inverse=True)
    length_crcs = _checksums([n.to_bytes(_LENGTH_BYTES, "little") for n in lengths.tolist()])
    is_wrong = length_crcs[inverse] != uint32_at[bounds[:-1] + _LENGTH_BYTES]
    is_wrong |= _checksums(records) != uint32_at[bounds[1:] - _CRC_BYTES]
    return int(is_wrong.argmax()) if is_wrong.any() else len(records)


def _record_blocks(path: str, compression: str | None) -> Iterator[list[bytes]]:
    count, data, wanted = 0, b"", _READ_BYTES
    with open_decompressed(path, compression) as stream:
        while more := stream.read(wanted):
            data += more
            records, starts = _complete_records(data)
            intact = _count_intact(data, records, starts)
            yield records[:intact]
            count, data = count + intact, data[starts[intact] :]
            is_bad_header = len(data) >= _HEADER_BYTES and not has_record_length(data)
            if intact < len(records) or is_bad_header:
                break
            wanted = max(_READ_BYTES, len(data))
    if data:
        raise DataError(f"{path} is truncated or damaged at record {count + 1}.")


def tf_records(path: str, compression: str | None) -> Iterator[bytes]:
    """Yields a file's records. tf.data would download a remote file each time it is opened."""
    return itertools.chain.from_iterable(_record_blocks(path, compression))


def _parse_example(data: bytes) -> Any:
    """A `tf.Example` has the same bytes as a `tf.SequenceExample` with only a context."""
    return tf.train.SequenceExample.FromString(data)


def _feature_values(feature: Any) -> list[Any]:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    if kind == "bytes_list":
        return [value.decode() for value in values]
    if kind == "float_list":  # Convert through str(), so that 39.1 stays 39.1.
        return [float(str(np.float32(value))) for value in values]
    return values


def _feature_cell(feature: Any) -> Any:
    try:
        values = _feature_values(feature)
    except UnicodeDecodeError:
        return NOT_TEXT
    return values[0] if len(values) == 1 else values or None


def _feature_list_cell(feature_list: Any) -> Any:
    """Returns float feature lists as [steps, values]. String and int lists are flattened."""
    try:
        steps = list(map(_feature_values, feature_list.feature))
    except UnicodeDecodeError:
        return NOT_TEXT
    values = [value for step in steps for value in step]
    if values and isinstance(values[0], float):
        gap = [None] * max(map(len, steps))
        return [step or gap for step in steps]
    return values or None


class TFRecord(StreamedRecords):
    """`tf.Example` or `tf.SequenceExample` records as a table. An absent feature is missing."""

    def _records(self) -> Iterator[tuple[Record, int]]:
        for number, data in enumerate(tf_records(self.path, self.compression), 1):
            try:
                example = _parse_example(data)
            except (DecodeError, UnicodeDecodeError) as error:
                raise DataError(
                    f"{self.path}, record {number}: not a tf.Example ({error})."
                ) from None
            features, lists = example.context.feature, example.feature_lists.feature_list
            record = {name: _feature_cell(features[name]) for name in sorted(features)}
            for name in sorted(lists):
                column = f"{name}.steps" if name in features else name
                record[column] = _feature_list_cell(lists[name])
            yield record, len(data)


class _FeatureType(NamedTuple):
    dtype: str
    is_feature_list: bool


def _feature_types(records: Iterable[bytes], until: str | None = None) -> dict[str, _FeatureType]:
    """Returns each feature's type in the first record that has it. Skips unparsable records.

    It stops once it has found the feature `until`.
    """
    types: dict[str, _FeatureType] = {}
    for data in records:
        if until in types:
            break
        try:
            example = _parse_example(data)
        except (DecodeError, UnicodeDecodeError):
            continue
        context, lists = example.context.feature, example.feature_lists.feature_list
        features = [(name, context[name], False) for name in sorted(context)]
        features += [(name, step, True) for name in sorted(lists) for step in lists[name].feature]
        for name, feature, is_feature_list in features:
            if name not in types and (kind := feature.WhichOneof("kind")):
                types[name] = _FeatureType(_DTYPES[kind], is_feature_list)
    return types


def _as_lists(ragged: Any) -> pa.Array:
    """Returns one list per record. The steps of a feature list are concatenated."""
    ragged = ragged.merge_dims(1, -1)
    values = pa.array(ragged.values.numpy(), pa.binary() if ragged.dtype == tf.string else None)
    return pa.ListArray.from_arrays(ragged.row_splits.numpy(), values)


def _parse_features(
    records: Sequence[bytes], types: Mapping[str, _FeatureType]
) -> dict[str, pa.Array]:
    """Returns a column of lists per feature. Omits a feature that does not parse as its type."""
    specs = {name: tf.io.RaggedFeature(tf.as_dtype(each.dtype)) for name, each in types.items()}
    lists = {name: specs[name] for name in specs if types[name].is_feature_list}
    context = {name: specs[name] for name in specs if name not in lists}
    try:
        serialized = tf.constant(records, tf.string) if types else None
        parsed = tf.io.parse_example(serialized, context) if context else {}
        parsed |= tf.io.parse_sequence_example(serialized, None, lists)[1] if lists else {}
    except tf.errors.InvalidArgumentError:
        if len(types) == 1:  # Otherwise, retry the features one by one.
            return {}
        singly = [_parse_features(records, {name: types[name]}) for name in types]
        return {name: values for each in singly for name, values in each.items()}
    return {name: _as_lists(ragged) for name, ragged in parsed.items()}


class SerializedRecords(CopyableFormat):
    """A TFRecord file as one column of records, of any kind. Features are parsed on request."""

    def __post_init__(self) -> None:
        self.data_names = [RECORD]
        self._seen_types: dict[str, _FeatureType] = {}

    def _batches(self, max_records: int, max_bytes: int) -> Iterator[tuple[list[bytes], Any]]:
        """Yields records, and their locator, once either limit is reached. Both may be passed."""
        batch, first, size = list[bytes](), 1, 0
        for block in _record_blocks(self.path, self.compression):
            batch += block
            size += sum(map(len, block))
            if len(batch) >= max_records or size >= max_bytes:
                yield batch, row_locator("record", first)
                batch, first, size = [], first + len(batch), 0
        if batch:
            yield batch, row_locator("record", first)

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        for records, locate_row in self._batches(_RECORDS_PER_BATCH, CHUNK_BYTES):
            yield RawBatch(pa.record_batch({RECORD: pa.array(records, pa.binary())}), locate_row)

    @functools.cached_property
    def feature_types(self) -> dict[str, _FeatureType]:
        """The types of the first records' features."""
        records, _ = next(self._batches(_FIRST_RECORDS, 4 * CHUNK_BYTES), ([], None))
        return _feature_types(records[:_FIRST_RECORDS])

    def features(
        self, batch: RawBatch, names: Sequence[str], optional: Set[str] = frozenset()
    ) -> dict[str, pa.Array]:
        """Parses a batch from `read` into a column of lists for each named feature.

        A feature that no record so far has had is an error or, if it is `optional`, left out.
        """
        if not names:
            return {}
        records = batch.cells[RECORD].to_numpy(zero_copy_only=False)
        for name in names:
            if name not in self._seen_types:  # Parsing in Python is slow, so find the name first.
                candidates = (record for record in records if name.encode() in record)
                self._seen_types = _feature_types(candidates, name) | self._seen_types
        types = {name: self._seen_types[name] for name in names if name in self._seen_types}
        columns = _parse_features(records, types)
        for name in names:
            if name not in columns and (name in types or name not in optional):
                raise self._parsing_error(batch, records, name)
        return {name: columns[name] for name in names if name in columns}

    def _parsing_error(self, batch: RawBatch, records: Sequence[bytes], name: str) -> DataError:
        for row, data in enumerate(records):
            try:
                _parse_example(data)
            except (DecodeError, UnicodeDecodeError):
                return DataError(f"{self.path}, {batch.locate_row(row)}: not a tf.Example.")
        if name in self._seen_types:
            return DataError(f"{self.path}: the feature {name!r} has more than one type.")
        names = sorted(self.feature_types)
        return DataError(f"{self.path} has no feature {name!r}. Its first records have {names}.")

    @property
    def stored_names(self) -> list[str]:
        return [name for name, each in self.feature_types.items() if not each.is_feature_list]

    @property
    def layout(self) -> dict[str, Any]:
        return {"format": "TFRecord", "compression": self.compression}

    def locate(self, split: Split, names: Sequence[str]) -> Iterator[LocatedRecords]:
        types, start = {name: self.feature_types[name] for name in names}, 0
        for records, _ in self._batches(_RECORDS_PER_BATCH, 4 * CHUNK_BYTES):
            lengths = np.fromiter(map(len, records), np.int64) + _FRAME_BYTES
            ends = start + np.cumsum(lengths)
            yield LocatedRecords(_parse_features(records, types), ends - lengths, lengths)
            start = ends[-1]

    def fetch(self, starts: Positions, lengths: Positions) -> pa.Table:
        framed, position = [], 0
        with open_decompressed(self.path, self.compression) as stream:
            for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
                if stream.seekable():
                    stream.seek(start)
                else:
                    for skipped in range(position, start, CHUNK_BYTES):
                        stream.read(min(CHUNK_BYTES, start - skipped))
                framed.append(stream.read(length))
                position = start + length
        return record_table(framed)

    def write(self, path: str, records: pa.Table) -> None:
        self._write_compressed(path, b"".join(records[RECORD].to_pylist()))
