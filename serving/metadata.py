"""Asks a served estrata export for its outputs' meaning and its inputs' text formats."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from estrata.columns import list_cells, parsing
from estrata.columns.arrow import row_shape
from estrata.columns.parsing import CellFormat
from estrata.prediction.outputs import OUTPUT_SPEC, OutputSpec
from estrata.prediction.saved_model import DEFAULT_SIGNATURE
from serving.errors import RequestError

Signatures = Mapping[str, Any]
# Calls a signature by its name.
Call = Callable[[str, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


class ExportMetadata(NamedTuple):
    spec: OutputSpec
    formats: dict[str, CellFormat]
    list_names: list[str]


def _ask(signatures: Signatures, call: Call, name: str) -> dict[str, Any]:
    """Calls a signature with one empty string, and returns its outputs for that row."""
    if name not in signatures:
        return {}
    asked = dict.fromkeys(signatures[name].inputs, np.array([b""], object))
    return {output: values[0] for output, values in call(name, asked).items()}


def _labels(signatures: Signatures) -> tuple[str, ...]:
    """Returns the labels in order, from the numbers of their signatures' slices of `prediction`."""
    if "regress" in signatures:
        return ("",)  # With one label, no output column uses its name.
    by_number = {}
    for name, signature in signatures.items():
        if re.match(r"regress_(?!quantile_0\.)", name) and "outputs" in signature.outputs:
            tensor = signature.outputs["outputs"].name
            if match := re.fullmatch(r"strided_slice(?:_(\d+))?:0", tensor):
                by_number[int(match[1] or 0)] = name.removeprefix("regress_")
    return tuple(by_number[number] for number in sorted(by_number))


def _spec_from_signatures(signatures: Signatures, call: Call) -> OutputSpec | None:
    """Backward compatibility: infers the spec, which exports of 0.1.0 and 0.2.0 do not state."""
    if (default := signatures.get(DEFAULT_SIGNATURE)) is None:
        return None
    key = min(set(signatures.get("with_key", default).inputs) - set(default.inputs), default=None)
    outputs = set(default.outputs)
    if outputs == {"prediction", "probabilities"}:
        try:
            classes = _ask(signatures, call, "classify").get("classes", ())
        except RequestError as error:
            if error.code != "INVALID_ARGUMENT":
                raise
            return None  # Not estrata's model, though its outputs have the same names.
        names = tuple(name.decode() for name in classes)
        return OutputSpec(("",), names, key=key) if names else None
    levels = [re.fullmatch(r"quantile_(0\.\d+)", name) for name in outputs - {"prediction"}]
    labels = _labels(signatures)
    if not labels or "prediction" not in outputs or not all(levels):
        return None
    if row_shape(default.outputs["prediction"]) != ((len(labels),) if labels[1:] else ()):
        return None
    quantiles = sorted(float(level[1]) for level in levels if level)
    return OutputSpec(labels, quantiles=tuple(quantiles), key=key)


def export_metadata(signatures: Signatures, call: Call) -> ExportMetadata | None:
    """Returns None for a model that estrata did not make."""
    answers = _ask(signatures, call, parsing.FORMATS_SIGNATURE)
    if OUTPUT_SPEC in answers:
        spec: OutputSpec | None = OutputSpec.from_json(answers[OUTPUT_SPEC])
    else:
        spec = _spec_from_signatures(signatures, call)
    if spec is None:
        return None
    listed = json.loads(answers.get("spellings", "{}"))
    formats = {
        name: CellFormat(is_time, learnt, tuple(missing), unit)
        for name, (is_time, learnt, missing, unit) in listed.items()
    }
    return ExportMetadata(spec, formats, json.loads(answers.get(list_cells.LISTS_KEY, "[]")))
