"""The metrics of an exported checkpoint, which travel with the export for `push` to compare."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from estrata import storage
from estrata.lifecycle.coordination import paths
from estrata.lifecycle.curves import find_model_dir, read_curves

FILE = "assets.extra/estrata_metrics.json"
# Each evaluation's metrics, by the evaluation's name. The usual, unnamed one has "".
Evaluations = Mapping[str, Mapping[str, Any]]


def encode(evaluations: Evaluations) -> bytes:
    """Keeps the metrics that are single numbers. JSON has no NaN, so that becomes null."""
    stored = {
        evaluation: {
            name: float(value) if math.isfinite(value) else None
            for name, value in metrics.items()
            if isinstance(value, int | float | np.integer | np.floating)
        }
        for evaluation, metrics in evaluations.items()
    }
    return json.dumps(stored, indent=1, sort_keys=True).encode()


def write(export_dir: str, evaluations: Evaluations) -> None:
    if evaluations:
        storage.write_bytes(os.path.join(export_dir, FILE), encode(evaluations))


def read(export_dir: str) -> Evaluations:
    """Returns what `write` stored, or nothing if the file is missing or damaged."""
    stored = storage.read_json(os.path.join(export_dir, FILE))
    try:
        return {
            evaluation: {name: math.nan if v is None else float(v) for name, v in metrics.items()}
            for evaluation, metrics in stored.items()
        }
    except (AttributeError, TypeError, ValueError):
        return {}


def logged(export_dir: str, model_dir: str) -> Evaluations:
    """Returns what `Estimator.evaluate` logged in `model_dir` for the exported global step."""
    import tensorflow as tf

    weights = os.path.join(paths.literal(export_dir), "variables", "variables")
    try:
        step = int(tf.train.load_variable(weights, tf.compat.v1.GraphKeys.GLOBAL_STEP))
    except (tf.errors.OpError, ValueError):
        return {}
    evaluations = {}
    for name in storage.list_folder(model_dir):
        folder = os.path.join(model_dir, name)
        if name.partition("_")[0] == "eval" and storage.is_folder(folder):
            curves = read_curves(folder)
            metrics = {tag: curve[step] for tag, curve in curves.items() if step in curve}
            if metrics:
                evaluations[name.partition("_")[2]] = metrics
    return evaluations


def find(export_dir: str) -> Evaluations:
    """Returns an export's own record, or else the log of the `model_dir` that it lies in."""
    if evaluations := read(export_dir):
        return evaluations
    model_dir = find_model_dir(export_dir)
    return logged(export_dir, model_dir) if model_dir else {}
