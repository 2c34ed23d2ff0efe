"""What is learnt about each column from training rows, and the rows' stored form."""

import collections
import functools
import itertools
import unicodedata
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from serving import cells
from trainer.data.schema import Column, Schema, other_spelling
from trainer.job import Section

# Ids 0 and 1 of every category column; its vocabulary follows.
UNSEEN, MISSING, FIRST_VALUE = 0, 1, 2
MAX_VOCABULARY = 10_000
_MAX_ALL_VOCABULARIES = 50_000
_MAX_KNOTS = 64
_KNOT_PER_VALUE_UP_TO = 128
_DAY = 86_400.0
_ROWS_TO_STAND_APART = 50


class Quantity(Section):
    """A numeric input: where its piecewise-linear encoding bends, and its centre and scale."""

    knots: tuple[float, ...]
    median: float
    mean: float
    scale: float


class Channels(Section):
    """An array's centre and scale along its last axis."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]


class Statistics(Section):
    quantities: tuple[Quantity, ...]
    vocabularies: dict[str, tuple[str, ...]]
    label_mean: tuple[float, ...]  # For classes, each one's share of the rows.
    label_scale: tuple[float, ...]
    # Number columns that lose nothing as float32, and are always rounded to it. A tf.Example's
    # floats then give the very same prediction as doubles do.
    float32_columns: tuple[str, ...] = ()
    arrays: dict[str, Channels] = {}


def numeric_columns(schema: Schema) -> list[Column]:
    return schema.of_kind("number", "timestamp")


def coded_columns(schema: Schema) -> list[Column]:
    return schema.of_kind("category", "boolean")


def derive_quantities(schema: Schema, numbers: Any) -> dict[str, Any]:
    """The model's numeric inputs, from a [columns, rows] float64 array or tensor alike.

    A time, given as seconds since 1970, also yields its place in the day, week and year, and the
    time since the previous time column, such as a trip's duration.
    """
    columns = numeric_columns(schema)
    derived = {column.name: numbers[i] for i, column in enumerate(columns)}
    times = {column.name: derived[column.name] for column in schema.of_kind("timestamp")}
    for name, seconds in times.items():
        derived[f"{name} (hour)"] = seconds % _DAY / 3600.0
        derived[f"{name} (weekday)"] = (seconds // _DAY + 3.0) % 7.0
        derived[f"{name} (day of year)"] = seconds // _DAY % 365.2425
    for earlier, later in itertools.pairwise(times):
        derived[f"{later} (since {earlier})"] = times[later] - times[earlier]
    return derived


def as_floats(values: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """Numbers, or seconds since 1970, with NaN for the missing."""
    if pa.types.is_timestamp(values.type):
        return as_floats(values.cast(pa.int64())) / 1e6
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def number_matrix(columns: list[Column], rows: pa.RecordBatch | pa.Table) -> NDArray[np.float64]:
    matrix = np.empty((rows.num_rows, len(columns)))
    for i, column in enumerate(columns):
        matrix[:, i] = as_floats(rows.column(column.name))
    return matrix


def label_matrix(schema: Schema, rows: pa.RecordBatch | pa.Table) -> NDArray[np.float64]:
    """[rows, labels]: the numbers, or each class's position in `schema.classes`."""
    if schema.task == "regression":
        return number_matrix(list(schema.labels), rows)
    positions = pc.index_in(rows.column(schema.labels[0].name), pa.array(schema.classes))
    return as_floats(positions)[:, None]


def magnitude(values: NDArray[np.float64]) -> float:
    """A power of two to divide by, which loses no digit, so that sums and squares stay finite."""
    largest = np.abs(values[np.isfinite(values)]).max(initial=0)
    return float(np.ldexp(1.0, np.frexp(largest)[1] - 1))


def _spread(values: NDArray[np.float64]) -> float:
    unit = magnitude(values)
    spread = float((values / unit).std() * unit)
    return spread if spread > 1e-300 else 0.0  # Its inverse must be finite.


def _fit_quantity(values: NDArray[np.float64], rows_per_knot: int = 16) -> Quantity:
    known = values[np.isfinite(values)]
    if not len(known):
        return Quantity(knots=(0.0,), median=0.0, mean=0.0, scale=1.0)
    knots = np.unique(known)
    most = int(np.clip(len(known) // rows_per_knot, 2, _KNOT_PER_VALUE_UP_TO))
    if len(knots) > most:
        levels = np.linspace(0, 1, min(most, _MAX_KNOTS))
        knots = np.unique(np.quantile(known, levels, method="nearest"))
    # One wild value must not squash the rest of the column to nothing.
    tame = np.clip(known, *np.quantile(known, [0.001, 0.999], method="nearest"))
    unit = magnitude(tame)
    return Quantity(
        knots=tuple(knots),
        median=np.median(known / 2) * 2,
        mean=(tame / unit).mean() * unit,
        scale=_spread(tame) or _spread(known) or 1.0,
    )


def _fit_vocabulary(column: Column, values: pa.ChunkedArray, most: int) -> tuple[str, ...]:
    if column.kind == "boolean":
        return ("false", "true")
    counted = pa.Table.from_struct_array(pc.value_counts(values.drop_null())).sort_by(
        [("counts", "descending"), ("values", "ascending")]
    )
    folds = cells.folded(counted["values"], not column.is_id)
    commonest: dict[str, tuple[str, int]] = {}
    counts = collections.Counter[str]()
    for fold, value, count in zip(folds, *counted.to_pydict().values(), strict=True):
        usual, usual_count = commonest.setdefault(fold, (value, count))
        # With rows enough to learn it from, "Mb" may mean something else than "MB".
        stands_apart = count >= _ROWS_TO_STAND_APART or (count > 1 and 5 * count >= usual_count)
        counts[value if stands_apart else usual] += count
    # Values seen once stand in for the unseen, so the model learns what to make of those.
    return tuple(value for value, count in counts.most_common(most) if count > 1)


def array_values(column: Column, rows: pa.RecordBatch | pa.Table) -> NDArray[np.float32]:
    values = rows.column(column.name)
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    return values.flatten().to_numpy(zero_copy_only=False).reshape(rows.num_rows, column.size)


def _fit_channels(column: Column, rows: pa.Table) -> Channels:
    values = np.ma.masked_invalid(
        array_values(column, rows).reshape(-1, column.shape[-1]).astype(np.float64)
    )
    scale = values.std(0).filled(0)
    return Channels(
        mean=tuple(values.mean(0).filled(0)), scale=tuple(np.where(scale > 0, scale, 1))
    )


def _suits_float32(values: NDArray[np.float64]) -> bool:
    known = values[np.isfinite(values)]
    largest = np.abs(known).max(initial=0)
    if not 1e-20 < largest < 2**24:
        return False
    return bool(largest < 1e4 * known.std() and (known != np.round(known)).any())


def feature_numbers(
    schema: Schema, float32_columns: Collection[str], rows: pa.RecordBatch | pa.Table
) -> NDArray[np.float64]:
    numbers = number_matrix(numeric_columns(schema), rows)
    with np.errstate(over="ignore"):
        for place, column in enumerate(numeric_columns(schema)):
            if column.name in float32_columns:
                numbers[:, place] = numbers[:, place].astype(np.float32)
    return numbers


def fit_statistics(schema: Schema, rows: pa.Table) -> Statistics:
    narrow = tuple(
        c.name for c in schema.of_kind("number") if _suits_float32(as_floats(rows[c.name]))
    )
    with np.errstate(invalid="ignore"):
        derived = derive_quantities(schema, feature_numbers(schema, narrow, rows).T)
    coded = coded_columns(schema)
    most = min(
        MAX_VOCABULARY, max(_MAX_ALL_VOCABULARIES // max(len(schema.of_kind("category")), 1), 100)
    )
    labels = label_matrix(schema, rows)
    if schema.task == "regression":
        mean = labels.mean(0)
        scale = np.where(labels.std(0) > 0, labels.std(0), 1.0)
    else:
        counts = np.bincount(labels[:, 0].astype(int), minlength=len(schema.classes)) + 0.5
        mean, scale = counts / counts.sum(), np.ones(1)
    return Statistics(
        quantities=tuple(map(_fit_quantity, derived.values())),
        vocabularies={c.name: _fit_vocabulary(c, rows.column(c.name), most) for c in coded},
        label_mean=tuple(mean),
        label_scale=tuple(scale),
        float32_columns=narrow,
        arrays={c.name: _fit_channels(c, rows) for c in schema.of_kind("array")},
    )


def record_type(schema: Schema) -> np.dtype[Any]:
    """One row of a training shard."""
    return np.dtype(
        [
            ("numbers", "<f8", (len(numeric_columns(schema)),)),
            ("codes", "<u2", (len(coded_columns(schema)),)),
            ("arrays", "<f4", (sum(column.size for column in schema.of_kind("array")),)),
            ("labels", "<f8", (len(schema.labels),)),
        ]
    )


class CategoryIds(NamedTuple):
    """Text that `exact` lacks is looked up again in `folded`, after `cells.folded`."""

    exact: dict[str, int]
    folded: dict[str, int]


@functools.lru_cache(1024)
def category_ids(column: Column, vocabulary: tuple[str, ...]) -> CategoryIds:
    exact = {value: FIRST_VALUE + place for place, value in enumerate(vocabulary)}
    if column.kind == "boolean":
        exact = dict.fromkeys(cells.FALSE_WORDS, exact["false"]) | dict.fromkeys(
            cells.TRUE_WORDS, exact["true"]
        )
    for value, code in list(exact.items()):
        if other := other_spelling(value):
            exact.setdefault(other, code)
    exact |= dict.fromkeys(("", *column.missing), MISSING)
    folded: dict[str, int] = {}
    for form in ("NFC", "NFD"):  # macOS writes é as two characters.
        normal = pa.array([unicodedata.normalize(form, value) for value in exact])
        for fold, code in zip(cells.folded(normal, not column.is_id), exact.values(), strict=True):
            folded.setdefault(fold, code)
    return CategoryIds(exact, folded)


def _codes(column: Column, vocabulary: tuple[str, ...], values: pa.Array) -> NDArray[np.uint16]:
    ids = category_ids(column, vocabulary)
    text = values.cast(pa.string()).fill_null("")
    distinct = pc.unique(text)
    codes = np.array([ids.exact.get(value, UNSEEN) for value in distinct.to_pylist()], np.uint16)
    folds = cells.folded(distinct.filter(codes == UNSEEN), not column.is_id)
    codes[codes == UNSEEN] = [ids.folded.get(fold, UNSEEN) for fold in folds]
    return codes[np.asarray(pc.index_in(text, distinct))]


def code_matrix(
    schema: Schema, statistics: Statistics, rows: pa.RecordBatch | pa.Table
) -> NDArray[np.uint16]:
    codes = np.empty((rows.num_rows, len(statistics.vocabularies)), np.uint16)
    for i, column in enumerate(coded_columns(schema)):
        codes[:, i] = _codes(column, statistics.vocabularies[column.name], rows.column(column.name))
    return codes


def encode(schema: Schema, statistics: Statistics, rows: pa.RecordBatch | pa.Table) -> NDArray[Any]:
    records = np.empty(rows.num_rows, record_type(schema))
    records["numbers"] = feature_numbers(schema, statistics.float32_columns, rows)
    records["codes"] = code_matrix(schema, statistics, rows)
    if schema.of_kind("array"):
        records["arrays"] = np.hstack(
            [array_values(column, rows) for column in schema.of_kind("array")]
        )
    records["labels"] = label_matrix(schema, rows)
    return records
