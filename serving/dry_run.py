"""Sends each signature a made-up request, to find a model that loads but cannot answer."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estrata.columns.arrow import declared_shape, numpy_type
from estrata.errors import ServingError
from estrata.prediction import encoding, examples
from estrata.prediction.saved_model import SavedModel, cause_of
from estrata.prediction.signatures import outputs_without_rows
from serving.errors import RequestError
from serving.servable import CLASSIFY, REGRESS, check_output_shapes

_ROWS = 2
# TensorFlow's errors that blame the model rather than the request, each with its remedy.
_REMEDIES = {
    "Table not initialized": (
        "Export it again, with the table's initializer in the TABLE_INITIALIZERS collection, or "
        "with the table as an attribute of the saved object."
    ),
    r"uninitialized|Could not find variable|(Container|Resource) \S+ does not exist": (
        "Export it again, with every variable and table that the signature uses."
    ),
    "You must feed a value": "Add that placeholder to the signature, or give it a default.",
    "is both fed and fetched": "Pass that input through tf.identity, and export it again.",
    "callback .*is not found|Could not find callback": (
        "An export holds no Python, so replace tf.py_function with TensorFlow's ops."
    ),
    r"No (registered '\w+' )?OpKernel|Op type not registered": "Export it with standard ops only.",
}


class _DummyValues(NamedTuple):
    text: bytes
    number: int
    open_size: int  # The size to give each unknown dimension, other than the batch dimension.
    has_optional_features: bool

    def array(self, dtype: np.dtype[Any], shape: Sequence[int]) -> np.ndarray:
        sizes = [self.open_size if size < 0 else size for size in shape]
        return np.full(sizes, self.text if dtype.kind == "O" else self.number, dtype)

    def record(self, features: examples.Features) -> bytes:
        values = {
            name: self.array(feature.dtype, [abs(math.prod(feature.shape))])
            for name, feature in features.items()
            if feature.is_required or self.has_optional_features
        }
        one_row = {name: (flat, np.array([0, len(flat)])) for name, flat in values.items()}
        return bytes(encoding.serialize(one_row, 1)[0].as_py())


# A model that refuses zeros and empty text may accept ones.
_DUMMY_VALUES = (_DummyValues(b"", 0, 1, False), _DummyValues(b"1", 1, 32, True))


def _request(
    signature: Any, parsed: Mapping[str, examples.Features | None], dummy: _DummyValues
) -> dict[str, np.ndarray]:
    inputs = {}
    for alias, info in signature.inputs.items():
        shape = declared_shape(info)
        if shape is None or shape[:1] == (-1,):
            shape = (_ROWS, *(shape or ())[1:])
        text = dummy.record(parsed[alias] or {}) if alias in parsed else dummy.text
        inputs[alias] = dummy.array(numpy_type(info), shape)
        if inputs[alias].dtype == object:
            inputs[alias].fill(text)
    return inputs


def _model_error(cause: str) -> str:
    """Returns the cause and its remedy, or an empty string if the request may be to blame."""
    remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause))
    return next((f"{cause} {remedy}" for remedy in remedies), "")


class RefusedError(ServingError):
    """A signature refused the made-up requests. It may still accept real ones."""


def answer(
    model: SavedModel, graph_def: Any, name: str, outputs: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Returns the outputs for the first made-up request that a signature accepts."""
    signature = model.signatures[name]
    for info in (*signature.inputs.values(), *signature.outputs.values()):
        if not info.name or not tf.as_dtype(info.dtype).is_numpy_compatible:
            raise RefusedError("it has a tensor that is not dense, which no server can carry")
    parsed = examples.parsed_inputs(graph_def, signature)
    for dummy in _DUMMY_VALUES:
        try:
            return model.run(name, _request(signature, parsed, dummy), outputs)
        except tf.errors.OpError as error:
            cause = cause_of(error)
            if fault := model.missing_asset_in(error) or _model_error(cause):
                raise ServingError(f"its signature {name!r} cannot answer: {fault}") from None
    raise RefusedError(f"it refuses made-up inputs ({cause[:200]})")


def try_signatures(model: SavedModel) -> Iterator[str]:
    """Raises if a signature can answer no request. Yields a warning for each lesser problem."""
    graph_def = model.graph_def()
    for name, signature in sorted(model.signatures.items()):
        try:
            outputs = answer(model, graph_def, name)
        except RefusedError as error:
            yield (
                f"The signature {name!r} could not be tried, because {error}. Add a real request "
                "to assets.extra/tf_serving_warmup_requests, and every push will replay it."
            )
            continue
        if signature.method_name in (CLASSIFY, REGRESS):
            inputs = [declared_shape(info) for info in signature.inputs.values()]
            rows = max((shape[0] for shape in inputs if shape and shape[0] > 0), default=_ROWS)
            try:
                check_output_shapes(signature.method_name, outputs, rows)
            except RequestError as error:
                verb = signature.method_name.rpartition("/")[2]
                yield f"The signature {name!r} can never answer :{verb}. {error} Use :predict."
        for output in outputs_without_rows(signature):
            yield (
                f"The output {output!r} of {name!r} is not one value per row, so a server can "
                "neither batch it nor answer a request of 'instances'. Tile it to the batch's size."
            )
