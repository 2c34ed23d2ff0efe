"""Turns what any model takes and gives into columns of the kinds that drift is measured on."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.arrow import unchunk
from estrata.columns.category import ID_NAME, Category
from estrata.columns.column import ARRAYS
from estrata.columns.kinds import Column, Number, Text, Timestamp
from estrata.columns.statistics import as_floats
from estrata.prediction.input_files import SignatureFiles
from estrata.prediction.inputs import SignatureInputs
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.process.lazy import tf
from estrata.types import Rows

_MAX_WIDTH = 16  # A vector up to this long is compared element by element.
_FEW_VALUES = 20  # Numbers with so few values are codes or flags, which deciles would merge.
# This century as numbers: 20240301, and seconds to nanoseconds since 1970.
_CENTURY = [(2e7, 2.1e7), *((9.46e8 * unit, 4.1e9 * unit) for unit in (1, 1e3, 1e6, 1e9))]


class Compared(NamedTuple):
    """A column of the reference rows and then the new rows, from the input or output `source`."""

    source: str
    column: Column
    values: pa.Array
    is_output: bool = False
    is_time: bool = False  # Later values are expected, and are not drift.


class _Ragged(NamedTuple):
    """All rows' values, concatenated, and how many each row has."""

    flat: np.ndarray
    lengths: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence["_Ragged"]) -> "_Ragged":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def at(self, positions: Any) -> pa.Array:
        """Returns one value of each row, or null if the row has none there."""
        is_present = positions < self.lengths
        picked = self.flat[(np.cumsum(self.lengths) - self.lengths + positions)[is_present]]
        if picked.dtype.kind == "O":
            values = pa.array(picked, pa.large_binary())
        else:
            values = pa.array(picked.astype("q" if picked.dtype.kind in "biu" else "d"))
        values = values.take(pa.array(np.cumsum(is_present) - 1, mask=~is_present))
        is_missing = pc.equal(values, b"") if picked.dtype.kind == "O" else pc.is_nan(values)
        return pc.if_else(is_missing, None, values)


def _inputs(inputs: SignatureInputs, rows: Rows) -> Iterator[tuple[str, _Ragged]]:
    """Yields the named inputs, and the features that the graph parses from records."""
    for alias, values in inputs.feeds(rows).items():
        if alias in inputs.named:
            yield alias, _Ragged(values.flat, np.diff(values.starts))
        elif features := inputs.record_inputs[alias]:
            specs = {n: tf.io.RaggedFeature(tf.as_dtype(f.dtype)) for n, f in features.items()}
            for name, parsed in tf.io.parse_example(values.flat, specs).items():
                yield name, _Ragged(parsed.values.numpy(), np.diff(parsed.row_splits.numpy()))


def _output(values: np.ndarray) -> _Ragged:
    if values.dtype == object and isinstance(values.flat[0], np.ndarray):  # Of unequal shapes.
        flat = np.concatenate([row.ravel() for row in values])
        return _Ragged(flat, np.array([row.size for row in values]))
    return _Ragged(values.ravel(), np.full(len(values), values.size // len(values)))


def _parts(name: str, values: _Ragged, is_output: bool) -> Iterator[tuple[str, pa.Array]]:
    """Yields named columns of one value a row, since drift's tests need independent values."""
    lengths, width = values.lengths, int(values.lengths.max())
    is_fixed = bool(np.isin(lengths, (0, width)).all())
    if width <= 1:
        yield name, values.at(0)
    elif is_fixed and width <= _MAX_WIDTH:
        yield from ((f"{name}[{index}]", values.at(index)) for index in range(width))
    else:
        yield name, values.at(np.random.default_rng(0).integers(np.maximum(lengths, 1)))
        if not is_fixed:
            yield f"{name} (length)", pa.array(lengths)
        elif is_output and values.flat.dtype.kind == "f" and lengths.all():
            yield f"{name} (argmax)", pa.array(values.flat.reshape(-1, width).argmax(1))


def _are_times(numbers: pa.Array) -> bool:
    low, high = pc.min_max(numbers).as_py().values()
    return low is not None and any(first <= low and high <= last for first, last in _CENTURY)


def _typed_text(name: str, values: pa.Array, before: int) -> tuple[Column, pa.Array, bool]:
    try:
        values[:before].cast(pa.large_string())
    except pa.ArrowInvalid:  # Such as an encoded image.
        return Number(name=f"{name} (bytes)"), pc.binary_length(values), False
    text = pa.array([v and v.decode(errors="replace") for v in values.to_pylist()], pa.string())
    reference = text[:before].drop_null()
    if len(reference) and not pc.match_substring_regex(reference, r"^\d{4}-\d\d-\d\d").false_count:
        times = cells.parse_times(text, cells.ISO)
        if times[:before].null_count == text[:before].null_count:
            return Timestamp(name=name), times, True
    if Text.matches(reference, (), None):
        return Text(name=name), text, False
    return Category(name=name, is_id=True), text, False  # To the model, "US" is not "us".


def _typed(
    name: str, values: pa.Array, before: int, is_output: bool
) -> tuple[Column, pa.Array, bool]:
    """Returns the kind that suits the first `before` values, the values, and if they are times."""
    if pa.types.is_large_binary(values.type):
        return _typed_text(name, values, before)
    reference, is_integer = values[:before], pa.types.is_integer(values.type)
    is_id = is_integer and bool(ID_NAME.search(name))
    if not is_id and _are_times(reference):
        return Number(name=name), values, True
    distinct = pc.count_distinct(reference).as_py()
    # A predicted float may differ in its last digit from one batch to the next.
    is_code = distinct <= min(_FEW_VALUES, before // 20) and (is_integer or not is_output)
    if is_id or is_code:
        return Category(name=name, is_id=True), values.cast(pa.string()), False
    return Number(name=name), values, False


def _job_inputs(features: Sequence[Column], batches: Sequence[Rows], before: int) -> list[Compared]:
    compared = []
    for column in features:
        if column.form == ARRAYS:
            continue
        values = pa.concat_arrays(
            [unchunk(b[column.name]).cast(column.arrow_type) for b in batches]
        )
        is_time = isinstance(column, Timestamp) or (
            column.is_amount and _are_times(pa.array(as_floats(values[:before]), from_pandas=True))
        )
        compared.append(Compared(column.name, column, values, is_time=is_time))
    return compared


def compared_columns(
    model: SavedModelPredictor, batches: Sequence[Rows], before: int
) -> list[Compared]:
    """Runs the model, and returns its inputs and outputs. The first `before` rows set the kinds."""
    files = model.input_files()
    tensors: dict[tuple[str, bool], list[_Ragged]] = collections.defaultdict(list)
    for rows in batches:
        outputs = model(rows)  # First, since it explains a record that does not parse.
        if isinstance(files, SignatureFiles):
            for name, values in dict(_inputs(files.inputs, rows)).items():
                tensors[name, False].append(values)
        for name, output in outputs.items():
            tensors[name, True].append(_output(output))
    compared = _job_inputs(model.schema.features, batches, before) if model.schema else []
    for (source, is_output), parts in tensors.items():
        for name, part in _parts(source, _Ragged.concatenate(parts), is_output):
            if is_output and pc.count_distinct(part, "all").as_py() == 1:  # Such as class names.
                continue
            column, typed, is_time = _typed(name, part, before, is_output)
            if is_output:
                column = column.model_copy(update={"name": f"{column.name} (output)"})
            compared.append(Compared(source, column, typed, is_output, is_time))
    return compared
