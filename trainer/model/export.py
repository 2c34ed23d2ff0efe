"""Writes an export: its signatures, warm-up requests, and a record of its training data."""

import json
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

import estrata
from estrata import storage
from estrata.columns import list_cells, parsing
from estrata.errors import JobError
from estrata.evaluation import profile
from estrata.lifecycle.evaluator.exporting import PostprocessingExporter
from estrata.prediction.outputs import OUTPUT_SPEC
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, RECORD
from serving.servable import WARM_UP
from serving.tensors import to_proto
from trainer.data.manifest import FORMAT, Manifest
from trainer.data.schema import Schema
from trainer.data.splitting.overlap import split_record
from trainer.model.eval_metrics import THRESHOLD
from trainer.model.examples import parse_examples
from trainer.model.final_figures import FinalPass

_EXAMPLES_COLLECTION = "serialized_examples"
_THRESHOLD_COLLECTION = "threshold"
_PREDICT = tf.saved_model.PREDICT_METHOD_NAME
Tensors = dict[str, tf.Tensor]


def serving_inputs(schema: Schema) -> tf.estimator.export.ServingInputReceiver:
    """Builds inputs that every signature shares: raw columns, which default to parsed examples."""
    examples = tf.compat.v1.placeholder(tf.string, [None], "examples")
    parsed = parse_examples(schema, examples)
    raw = {
        name: tf.compat.v1.placeholder_with_default(value, [None, *value.shape[1:]])
        for name, value in parsed.items()
    }
    if schema.key:
        raw[schema.key.name] = tf.compat.v1.placeholder(tf.string, [None], "key")
    tf.compat.v1.add_to_collection(_EXAMPLES_COLLECTION, examples)
    if schema.threshold is not None:  # Chosen after training, so the model_fn reads it from here.
        tf.compat.v1.add_to_collection(_THRESHOLD_COLLECTION, schema.threshold)
    return tf.estimator.export.ServingInputReceiver(raw, raw)


class _Signature(tf.estimator.export.ExportOutput):
    """A signature with its own inputs. Estimator gives all its signatures the same inputs."""

    def __init__(self, inputs: Tensors, outputs: Tensors, method: str = _PREDICT) -> None:
        infos = tf.nest.map_structure(tf.compat.v1.saved_model.build_tensor_info, (inputs, outputs))
        self._definition = tf.compat.v1.saved_model.build_signature_def(*infos, method)

    def as_signature_def(self, receiver_tensors: Any) -> Any:
        return self._definition


def prediction_spec(schema: Schema, raw: Tensors, scores: tf.Tensor) -> tf.estimator.EstimatorSpec:
    """Builds the `PREDICT` spec, with all of the export's signatures."""
    for threshold in tf.compat.v1.get_collection(_THRESHOLD_COLLECTION):
        schema = schema.model_copy(update={"threshold": threshold})
    predictions = schema.head.predictions(scores)
    features = {column.name: raw[column.name] for column in schema.features}
    signatures = {DEFAULT_SIGNATURE: _Signature(features, predictions)}
    if schema.key:
        key = {schema.key.name: tf.identity(raw[schema.key.name])}
        signatures["with_key"] = _Signature(raw, predictions | key)
    # The metadata signature. TF Serving needs an input and may batch it, so each row gets a copy.
    anything = tf.compat.v1.placeholder_with_default([""], [None])
    texts = {"spellings": json.dumps(schema.formats), OUTPUT_SPEC: schema.output_spec.to_json()}
    if schema.list_names:
        texts[list_cells.LISTS_KEY] = json.dumps(schema.list_names)
    metadata = {name: tf.fill(tf.shape(anything), text) for name, text in texts.items()}
    signatures[parsing.FORMATS_SIGNATURE] = _Signature({"anything": anything}, metadata)
    for examples in tf.compat.v1.get_collection(_EXAMPLES_COLLECTION):
        for name, outputs in schema.head.example_outputs(scores).items():
            method = f"tensorflow/serving/{schema.head.verb}"
            signatures[name] = _Signature({"inputs": examples}, outputs, method)
    return tf.estimator.EstimatorSpec(
        tf.estimator.ModeKeys.PREDICT, predictions, export_outputs=signatures
    )


def _write_warm_up(schema: Schema, path: str) -> None:
    """Writes warm-up requests of missing values, so that no training row ships with the model.

    Each has one row, since TF Serving fails the load if a request is over its `max_batch_size`.
    """
    inputs = {}
    for column in schema.features:
        blank = "" if column.served_as.hasobject else np.nan
        inputs[column.name] = to_proto(np.full((1, *column.shape), blank, column.served_as))
    logs = [prediction_log_pb2.PredictionLog(predict_log={"request": {"inputs": inputs}})]
    if len(schema.labels) == 1:
        verb = schema.head.verb
        examples: Any = {"example_list": {"examples": [{}]}}
        request = {"model_spec": {"signature_name": verb}, "input": examples}
        logs.append(prediction_log_pb2.PredictionLog(**{f"{verb}_log": {"request": request}}))
    with tf.io.TFRecordWriter(path) as writer:
        for log in logs:
            writer.write(log.SerializeToString(deterministic=True))


def export_model(
    estimator: tf.estimator.Estimator,
    checkpoint: str,
    schema: Schema,
    record: dict[str, Any],
    base: str,
    column_profiles: profile.Profile | None = None,
) -> bytes:
    """Exports a checkpoint with its record, warm-up and profile, to a new folder under `base`."""
    with tempfile.TemporaryDirectory() as folder:
        assets = {n: os.path.join(folder, n) for n in map(os.path.basename, (RECORD, WARM_UP))}
        record_path, warm_up_path = assets.values()
        made_by = {"estrata": estrata.__version__, "schema": schema.model_dump(mode="json")}
        storage.write_json(record_path, {"format": FORMAT} | record | made_by)
        _write_warm_up(schema, warm_up_path)
        if column_profiles:
            name = os.path.basename(profile.EXPORTED)
            assets[name] = os.path.join(folder, name)
            storage.write_json(assets[name], profile.for_export(schema.features, column_profiles))
        return estimator.export_saved_model(
            base, lambda: serving_inputs(schema), assets, checkpoint_path=checkpoint
        )


def _record(manifest: Manifest, metrics: dict[str, Any]) -> dict[str, Any]:
    return {
        "global_step": int(metrics["global_step"]),
        "metrics": {
            name: float(value)
            for name, value in metrics.items()
            if name not in ("global_step", "loss", THRESHOLD) and np.isfinite(value)
        },
        "rows": manifest.rows.model_dump() | {"final": manifest.rows.sample},
        "split": split_record(manifest.split) if manifest.split else None,
        "continues": list(manifest.start.ancestors) if manifest.start else [],
        # File names only, so that a shared export does not reveal the machine's folders.
        "data": {
            role: [
                {"file": os.path.basename(s.path), "size": s.size, "digest": s.digest}
                for s in sources
            ]
            for role, sources in manifest.sources.items()
        },
    }


def _with_threshold(schema: Schema, metrics: dict[str, Any]) -> Schema:
    if THRESHOLD not in metrics:
        return schema
    if np.isnan(metrics[THRESHOLD]):
        raise JobError(
            f"No threshold gives {schema.positive!r} what eval.threshold asks for, on the "
            "validation rows. Ask for less, and run the command again: the model is kept."
        )
    return schema.model_copy(update={"threshold": float(metrics[THRESHOLD])})


class RecordingExporter(PostprocessingExporter):
    """A `FinalExporter` that records the final metrics in the export.

    The metrics are the sample's, unless `final_pass` recomputes them on every evaluation row.
    """

    name = "final"

    def __init__(self, manifest: Manifest, profile_path: str, final_pass: FinalPass | None) -> None:
        self._final_pass = final_pass
        self._manifest = manifest
        self._profile_path = profile_path

    def postprocess(self, staged_dir: str, report_progress: Callable[[], None]) -> None:
        if self._final_pass:
            self._final_pass.record_figures(staged_dir, report_progress)

    def export(
        self,
        estimator: tf.estimator.Estimator,
        export_path: str,
        checkpoint_path: str,
        eval_result: dict[str, Any],
        is_the_final_export: bool,
    ) -> bytes | None:
        if not is_the_final_export:
            return None
        schema = _with_threshold(self._manifest.table, eval_result)
        record = _record(self._manifest, eval_result)
        profiles = profile.read_profile(self._profile_path)
        return export_model(estimator, checkpoint_path, schema, record, export_path, profiles)
