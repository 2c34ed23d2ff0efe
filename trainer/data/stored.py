"""The format of the training shards: fixed-width records, and a second file of lists' ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata import storage
from estrata.columns import ids
from estrata.columns.arrow import unchunk
from estrata.columns.column import ARRAYS, CODES, LISTS, NUMBERS, RaggedIds
from estrata.columns.features import derive_numerics, encode_column, fit_features
from estrata.columns.statistics import Statistics
from estrata.errors import DataError
from estrata.types import Floats, Rows
from trainer.data.manifest import Manifest, Prepared
from trainer.data.schema import Schema

_FIXED_FORMS = {NUMBERS: "<f8", CODES: "<u2", ARRAYS: "<f4"}
_VALUE = np.dtype("<i4")


def record_type(schema: Schema, extra_fields: Sequence[Any] = ()) -> np.dtype[Any]:
    """Returns the dtype of a record. A field that the job does not use has a size of 0."""
    lists = len(schema.in_form(LISTS))
    fields = {
        form: (form, dtype, (sum(column.size for column in schema.in_form(form)),))
        for form, dtype in _FIXED_FORMS.items()
    }
    if schema.id_columns:
        fields[CODES] = (CODES, "<i4", (len(schema.in_form(CODES)) + len(schema.id_columns),))
    return np.dtype(
        [
            *fields.values(),
            ("labels", "<f8", (len(schema.labels),)),
            ("weight", "<f4", (1 if schema.weight else 0,)),
            ("fold", "u1", (min(schema.folds, 1),)),
            ("lengths", "<u4", (lists,)),
            ("first_value", "<i8", (min(lists, 1),)),  # The row's offset in the .values file.
            *extra_fields,
        ]
    )


def row_bytes(schema: Schema) -> int:
    """Returns the size of a row whose lists have their usual lengths."""
    values = sum(column.size for column in schema.in_form(LISTS))
    return record_type(schema).itemsize + values * _VALUE.itemsize


def _as_bytes(records: NDArray[Any]) -> NDArray[Any]:
    """Views records as opaque bytes, which NumPy copies several times faster."""
    return records.view(f"V{records.itemsize}")


class EncodedRows(NamedTuple):
    """Records, and in `values` the ids of their lists, whose sizes are in `records["lengths"]`."""

    records: NDArray[Any]
    values: NDArray[np.int32] = np.zeros(0, _VALUE)

    def _offsets(self) -> NDArray[np.int64]:
        return np.append(0, np.cumsum(self.records["lengths"].sum(1), dtype=np.int64))

    def bags(self) -> tuple[RaggedIds, ...]:
        lengths = self.records["lengths"].astype(np.int32)
        rows, columns = lengths.shape
        column = np.repeat(np.tile(np.arange(columns, dtype=np.int16), rows), lengths.ravel())
        return tuple(
            RaggedIds(self.values[column == i], lengths[:, i].copy()) for i in range(columns)
        )

    def take(self, rows: Any) -> "EncodedRows":
        if isinstance(rows, slice) and not len(self.values):
            return EncodedRows(self.records[rows])
        if not (isinstance(rows, np.ndarray) and rows.dtype.kind == "i"):  # A mask or a slice.
            rows = np.arange(len(self.records))[rows]
        records = _as_bytes(self.records).take(rows).view(self.records.dtype)
        if not len(self.values):
            return EncodedRows(records)
        lists = pa.LargeListArray.from_arrays(self._offsets(), self.values)
        return EncodedRows(records, lists.take(rows).values.to_numpy())

    @classmethod
    def concatenate(cls, pieces: Sequence["EncodedRows"]) -> "EncodedRows":
        records = np.concatenate([_as_bytes(piece.records) for piece in pieces])
        values = np.concatenate([piece.values for piece in pieces])
        return cls(records.view(pieces[0].records.dtype), values)

    @classmethod
    def scatter(
        cls, pieces: Sequence["EncodedRows"], positions: Sequence[NDArray[np.int64]]
    ) -> "EncodedRows":
        """Joins the pieces, and puts each row at its position."""
        if any(len(piece.values) for piece in pieces):
            return cls.concatenate(pieces).take(np.argsort(np.concatenate(positions)))
        records = np.empty(sum(map(len, positions)), pieces[0].records.dtype)
        for piece, indices in zip(pieces, positions, strict=True):
            _as_bytes(records).put(indices, _as_bytes(piece.records))
        return cls(records)

    def drop_extra_fields(self, dtype: np.dtype[Any]) -> "EncodedRows":
        """Returns a view without the fields that follow those of `dtype`."""
        rest = self.records.itemsize - dtype.itemsize
        split = [("kept", f"V{dtype.itemsize}"), ("rest", f"V{rest}")]
        return self._replace(records=self.records.view(split)["kept"].view(dtype))

    def write(self, path: str) -> None:
        if len(self.values):
            self.records["first_value"][:, 0] = self._offsets()[:-1]
            storage.write_bytes(f"{path}.values", self.values.astype(_VALUE).tobytes())
        with storage.open_write(path) as file:
            file.write(np.ascontiguousarray(self.records).view(np.uint8).data)

    @classmethod
    def read(cls, path: str, dtype: np.dtype[Any], first: int, count: int) -> "EncodedRows":
        records = _read_items(path, dtype, first, count)
        if not records["lengths"].size or not (length := int(records["lengths"].sum())):
            return cls(records)
        start = int(records["first_value"][0, 0])
        return cls(records, _read_items(f"{path}.values", _VALUE, start, length))


def _read_items(path: str, dtype: np.dtype[Any], first: int, count: int) -> NDArray[Any]:
    with storage.open_read(path) as file:
        file.seek(first * dtype.itemsize)
        data = file.read(count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise OSError(f"{path} is cut short.")
    return np.frombuffer(data, dtype)


def training_rows(prepared: Prepared, manifest: Manifest, max_rows: int) -> EncodedRows:
    """Returns the validation rows, and then up to `max_rows` of the shuffled training rows."""
    dtype, wanted = record_type(manifest.table), min(manifest.gradient_rows, max_rows)
    pieces = [EncodedRows.read(prepared.shard(-1), dtype, 0, manifest.rows.validation)]
    for shard, start in enumerate(range(0, wanted, manifest.shard_rows)):
        count = min(manifest.shard_rows, wanted - start)
        pieces.append(EncodedRows.read(prepared.shard(shard), dtype, 0, count))
    return EncodedRows.concatenate(pieces)


def encode(
    schema: Schema, statistics: Statistics, rows: Rows, extra_fields: Sequence[Any] = ()
) -> EncodedRows:
    """Encodes rows for training. The caller fills in any `extra_fields`."""
    records = np.zeros(rows.num_rows, record_type(schema, extra_fields))
    for form in _FIXED_FORMS:
        start = 0
        for column in schema.in_form(form):
            values = encode_column(column, statistics, rows).reshape(-1, column.size)
            records[form][:, start : start + column.size] = values
            start += column.size
            if column.name in schema.id_columns:
                text = column.lookup_text(unchunk(rows[column.name]), values[:, 0], statistics)
                from_end = schema.id_columns.index(column.name) - len(schema.id_columns)
                records[CODES][:, from_end] = ids.lookup(text, statistics.large[column.name])
    records["labels"] = schema.eval_task.truth(rows)
    if schema.weight:
        records["weight"][:, 0] = schema.row_weights(rows) / statistics.weight_mean
    if not (lists := [encode_column(column, statistics, rows) for column in schema.in_form(LISTS)]):
        return EncodedRows(records)
    records["lengths"] = np.column_stack([pc.list_value_length(x).fill_null(0) for x in lists])
    by_row = np.arange(len(lists) * rows.num_rows).reshape(len(lists), -1).T.ravel()
    return EncodedRows(records, pa.concat_arrays(lists).take(by_row).flatten().to_numpy())


def record_weights(records: NDArray[Any]) -> NDArray[np.float32]:
    """Returns the weights, scaled to a mean near 1 so that they do not rescale the loss."""
    weights: NDArray[np.float32] = records["weight"].prod(1)  # With no weight field, 1.
    return weights


def fold_mask(records: NDArray[Any], folds: int) -> NDArray[np.bool_]:
    """Returns a [rows, folds] mask that is true where a fold holds a row out."""
    return np.asarray(records["fold"] == np.arange(folds))


def numeric_values(schema: Schema, records: NDArray[Any]) -> dict[str, Floats]:
    return derive_numerics(schema.features, records[NUMBERS].T)


def fit_statistics(schema: Schema, rows: pa.Table) -> Statistics:
    weights = schema.row_weights(rows)
    if schema.weight and not weights.any():
        raise DataError(f"The weight {schema.weight.name!r} is 0 in every training row.")
    statistics = schema.head.fit(schema.eval_task.truth(rows), weights / weights.mean())
    statistics.weight_mean = float(weights.mean())
    fit_features(schema.features, rows, statistics)
    return statistics
