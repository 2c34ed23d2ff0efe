"""A signature's inputs as one typed column each, so that rows of any two files can be mixed."""

import math

import numpy as np
import pyarrow as pa

from estrata.columns.arrow import columns_for
from estrata.errors import JobError
from estrata.prediction.examples import Features
from estrata.prediction.inputs import SignatureInputs, feature_values
from estrata.prediction.values import Values, fitted_values
from estrata.process.lazy import tf
from estrata.types import Rows


def _features(inputs: SignatureInputs, alias: str) -> Features:
    if (features := inputs.record_inputs[alias]) is None:
        raise JobError(
            f"{inputs.signature_name} takes records, but its graph does not list their features as "
            "parse_example does, so they cannot be told apart. Choose another with --signature."
        )
    return dict(sorted(features.items()))


def input_names(inputs: SignatureInputs) -> list[str]:
    """Returns the named inputs, and the features of each input that takes records."""
    features = [name for alias in inputs.record_inputs for name in _features(inputs, alias)]
    return sorted({*inputs.named, *features})


def _as_arrow(flat: np.ndarray) -> pa.Array:
    if flat.dtype == object:
        return pa.array(flat, pa.large_binary())
    return pa.array(flat.astype(np.float32) if flat.dtype == np.float16 else flat)


def _parsed(records: np.ndarray, features: Features) -> pa.Table:
    specs = {name: tf.io.RaggedFeature(tf.as_dtype(each.dtype)) for name, each in features.items()}
    lists = {
        name: pa.LargeListArray.from_arrays(each.row_splits.numpy(), _as_arrow(each.values.numpy()))
        for name, each in tf.io.parse_example(tf.constant(records, tf.string), specs).items()
    }
    return pa.table(lists)


def _as_column(values: Values, declared: tuple[int, ...] | None) -> pa.Array:
    column, sizes = _as_arrow(values.flat), np.diff(values.starts)
    rank = max(map(len, values.shapes)) if declared is None else len(declared)
    if declared is not None and set(declared) <= {1}:
        return column.take(pa.array(values.starts[:-1], mask=sizes == 0))
    if rank < 2 or (declared is not None and declared.count(-1) < 2):  # A flat list is reshaped.
        return pa.LargeListArray.from_arrays(values.starts, column)
    shapes = [shape if math.prod(shape) else (0,) * rank for shape in values.shapes]
    axes = np.array([(1,) * (rank - len(shape)) + shape for shape in shapes])[values.shape_ids]
    for axis in reversed(range(rank)):
        lengths = np.repeat(axes[:, axis], axes[:, :axis].prod(1))
        column = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), column)
    return column


def input_columns(inputs: SignatureInputs, rows: Rows) -> pa.Table:
    """Returns the columns of `input_names`, in the model's types. Records are parsed for them."""
    columns = {}
    for alias in inputs.record_inputs:
        features, cells = _features(inputs, alias), rows
        if inputs.record_column(alias, rows.schema.names):
            cells = _parsed(inputs.records(rows, alias), features)
        for name, values in feature_values(cells, features).items():
            columns[name] = _as_column(values, features[name].shape)
    for name, column in columns_for(inputs.named, rows).items():
        spec = inputs.named[name]
        columns[name] = _as_column(fitted_values(column, spec), spec.shape)
    return pa.table(dict(sorted(columns.items())))
