"""Files as their cells stand, for a model that brings no schema of estrata's."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf
from google.protobuf.message import DecodeError

from estrata.columns import cells, spelling
from estrata.columns.arrow import decoded, is_text, matched
from estrata.data.files.discovery import format_of, open_file
from estrata.data.files.formats import CHUNK_BYTES, Format, RawBatch, Split, counted_from
from estrata.data.files.gridded import Gridded
from estrata.data.files.magic_bytes import look_into
from estrata.data.files.records import Records
from estrata.data.files.tfrecord import tf_records
from estrata.data.options import ReadOptions
from estrata.errors import DataError

RECORD = "record"


class Serialized(Format):
    """A TFRecord file, as one column of its records, whatever they hold."""

    def __post_init__(self) -> None:
        self.own_names = [RECORD]

    def read_own(self, split: Split) -> Iterator[RawBatch]:
        records: list[bytes] = []
        first, size = 1, 0
        for record in tf_records(self.path, self.compression):
            records.append(record)
            size += len(record)
            if size >= CHUNK_BYTES:
                yield _batch(records, first)
                records, first, size = [], first + len(records), 0
        if records:
            yield _batch(records, first)


def _batch(records: list[bytes], first: int) -> RawBatch:
    cells = pa.record_batch({RECORD: pa.array(records, pa.binary())})
    return RawBatch(cells, counted_from("record", first))


class Source(NamedTuple):
    """What `pipelines.Pieces` splits."""

    file: Format


def open_source(path: str, options: ReadOptions) -> Source:
    if format_of(path) is not Gridded:  # That may be a folder.
        content = look_into(path)
        if content.is_tfrecord:
            return Source(Serialized(path, options, content.compression))
    return Source(open_file(path, options))


def _feature_values(example: Any, name: str) -> list[Any] | None:
    """A feature list gives its steps' values end to end."""
    features, lists = example.context.feature, example.feature_lists.feature_list
    steps = [features[name]] if name in features else lists[name].feature if name in lists else []
    kinds = [(step, kind) for step in steps if (kind := step.WhichOneof("kind"))]
    values = [value for step, kind in kinds for value in getattr(step, kind).value]
    return values if kinds else None


def _feature_columns(path: str, batch: RawBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    examples = []  # A tf.Example has the bytes of a SequenceExample with only a context.
    for row, record in enumerate(batch.cells[RECORD].to_pylist()):
        try:
            examples.append(tf.train.SequenceExample.FromString(record))
        except DecodeError:
            raise DataError(f"{path}, {batch.place(row)}: not a tf.Example.") from None
    columns = {}
    for name in names:
        try:
            columns[name] = pa.array([_feature_values(example, name) for example in examples])
        except pa.ArrowException:
            raise DataError(f"{path}: the feature {name!r} has more than one type.") from None
        if columns[name].null_count == len(examples) and batch.place(0) == "record 1":
            first = {**examples[0].feature_lists.feature_list, **examples[0].context.feature}
            found = sorted(key for key, feature in first.items() if feature.ByteSize())
            raise DataError(f"{path} has no feature {name!r}. Its first record has {found}.")
    return columns


def _plain_numbers(
    file: Format, batch: RawBatch, columns: dict[str, pa.Array]
) -> dict[str, pa.Array]:
    """The columns of text, read by the file's one decimal mark and spelled with a point."""
    typed = matched(columns, file.typed_numbers)
    texts = {
        name: cells.as_text(decoded(column), cells.MISSING_VALUE)
        for name, column in columns.items()
        if is_text(column.type) and name not in typed
    }
    decimal = file.options.decimal or spelling.proven_mark(texts)
    doubted = ".," if getattr(file, "delimiter", None) == ";" else ","
    mark = spelling.Mark(decimal, "") if decimal else spelling.Mark(".", doubted)
    plain = {}
    for name, text in texts.items():
        if mark.decimal == "," or "." in mark.doubted or pc.match_substring(text, ",").true_count:
            is_number = pc.match_substring_regex(text, r"^[^\[]*\d")  # Not a list, nor a word.
            row = pc.index(pc.and_(is_number, mark.parse(text).is_null()), True).as_py()
            if row >= 0 and (fault := spelling.mark_fault(name, text[row].as_py())):
                raise DataError(
                    f"{file.path}, {batch.place(row)}: {fault} --decimal sets the mark."
                )
            plain[name] = mark.plain(text)
    return plain


def columns_of(
    file: Format, batch: RawBatch, names: Sequence[str], numbers: Collection[str] = ()
) -> dict[str, pa.Array]:
    """Each named column of a table, or feature of its records. One that is absent is all null."""
    if isinstance(file, Serialized):
        return _feature_columns(file.path, batch, names) if names else {}
    columns = dict.fromkeys(names, pa.nulls(batch.cells.num_rows))
    for name, found in matched(names, batch.cells.schema.names).items():
        column = batch.cells.column(found)
        if isinstance(file, Records) and pa.types.is_binary(column.type):
            raise DataError(
                f"{file.path}: column {found!r} holds bytes that are not text, which can be read "
                "from Parquet or TFRecords only."
            )
        is_padded = file.pads_cells and is_text(column.type)
        columns[name] = pc.utf8_trim_whitespace(column) if is_padded else column
    return columns | _plain_numbers(file, batch, {name: columns[name] for name in numbers})
