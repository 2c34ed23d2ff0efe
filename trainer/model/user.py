"""Loads a user's model_fn, and wraps it as a job's model."""

import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.columns.column import CODES, LISTS
from estrata.errors import JobError
from estrata.lifecycle.training import graphs
from estrata.lifecycle.training.inputs import call_with_accepted
from trainer.data.manifest import Manifest
from trainer.data.stored import numeric_values, record_type
from trainer.model.encoding import Columns, Encoder
from trainer.model.hooks import TrainOps
from trainer.model.plan import TrainingPlan
from trainer.settings import Job


def _load_model_fn(reference: str) -> Callable[..., Any]:
    """Loads `file.py:function` or `package.module:function`."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        if not storage.is_remote(source):
            sys.path.insert(0, os.path.dirname(source))  # So that it can import files beside it.
        module = sys.modules["estrata_user_model"] = types.ModuleType("estrata_user_model")
        module.__file__, names = source, vars(module)
        exec(compile(storage.read_bytes(source), source, "exec"), names)
    else:
        names = vars(importlib.import_module(source))
    if not callable(names.get(name)):
        raise JobError(f"model.model_fn: {source} has no function {name!r}.")
    return names[name]


class UserModel:
    """Feeds a user's model_fn imputed, standardised and integer-encoded features."""

    def __init__(self, job: Job, manifest: Manifest, plan: TrainingPlan) -> None:
        assert job.model.model_fn is not None
        self._model_fn = _load_model_fn(job.model.model_fn)
        self._schema = manifest.table
        self._encoder = Encoder(manifest.table, manifest.statistics)
        self._categories = [column.name for column in self._schema.in_form(CODES)]
        self._lists = [column.name for column in self._schema.in_form(LISTS)]
        no_records = np.zeros(0, record_type(self._schema))  # Only the names are needed.
        self._numbers = list(numeric_values(self._schema, no_records))
        counts = zip(self._categories, self._encoder.vocab_sizes, strict=True)
        self._params = {
            "numbers": self._numbers,
            "categories": {name: self._encoder.id_counts.get(name, n) for name, n in counts},
            "lists": dict(zip(self._lists, self._encoder.list_vocab_sizes, strict=True)),
            "arrays": {column.name: column.shape for column in self._encoder.arrays},
            "classes": list(self._schema.classes),
            "label_mean": list(manifest.statistics.label_mean),
            "label_scale": list(manifest.statistics.label_scale),
            "weight": self._schema.weight and self._schema.weight.name,
            "steps": plan.steps,
            "learning_rate": plan.learning_rate,
            **job.model.params,
        }

    def _features(self, columns: Columns) -> dict[str, tf.Tensor]:
        ids = self._encoder.large_ids(columns)
        categories = enumerate(self._categories)
        features = {name: ids.get(name, columns.codes[i]) for i, name in categories}
        if self._numbers:
            values = self._encoder.standardised(self._encoder.imputed(columns.numbers)[0])
            features |= zip(self._numbers, tf.unstack(values, len(self._numbers)), strict=True)
        for name, bag in zip(self._lists, columns.bags, strict=True):
            features[name] = bag.ragged().with_row_splits_dtype(tf.int64)
        arrays = self._encoder.standardised_arrays(columns.arrays)
        return features | {c.name: x for c, x in zip(self._encoder.arrays, arrays, strict=True)}

    def encode(self, columns: Columns, labels: tf.Tensor) -> tuple[Columns, tf.Tensor]:
        labels = tf.cast(labels, self._schema.head.label_dtypes[0])
        return columns, (labels[:, 0] if len(self._schema.labels) == 1 else labels)

    def training_batches(
        self, columns: Columns, labels: tf.Tensor, weights: tf.Tensor, row_seeds: tf.Tensor
    ) -> tf.data.Dataset:
        """Splits a block, the rows of several steps, into a batch per step without padding."""
        is_real = row_seeds > 0  # Padding rows have the seed 0.
        real_rows = tf.where(tf.reshape(is_real, [-1]))[:, 0]
        features = self._features(columns.take(real_rows))
        if self._schema.weight:
            features[self._schema.weight.name] = tf.gather(weights, real_rows)
        block = features, tf.gather(labels, real_rows)
        counts = tf.math.count_nonzero(is_real, 1)
        ends = tf.cumsum(counts)

        @tf.autograph.experimental.do_not_convert
        def batch(start: tf.Tensor, end: tf.Tensor) -> Any:
            return tf.nest.map_structure(lambda values: values[start:end], block)

        return tf.data.Dataset.from_tensor_slices((ends - counts, ends)).map(batch)

    def _call(
        self, features: Any, labels: Any, mode: str, config: tf.estimator.RunConfig
    ) -> tf.estimator.EstimatorSpec:
        spec = call_with_accepted(
            self._model_fn,
            features=features,
            labels=labels,
            mode=mode,
            params=self._params,
            config=config,
        )
        if not isinstance(spec, tf.estimator.EstimatorSpec):
            raise JobError(
                f"model.model_fn must return a tf.estimator.EstimatorSpec, not {spec!r}."
            )
        return spec

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> TrainOps:
        if weight := self._schema.weight:
            # Give the weights their own op, to check below that train_op depends on them.
            weights = features[weight.name] = tf.identity(features[weight.name])
        spec = self._call(features, labels, tf.estimator.ModeKeys.TRAIN, config)
        if weight and weights.op not in graphs.upstream([graphs.as_op(spec.train_op)]):
            raise JobError(
                "data.weight is set, but model.model_fn does not train with it. Multiply each "
                'row\'s loss by features[params["weight"]].'
            )
        # With all-reduce, a trainer's share of the last batch may be empty, which gives a NaN loss.
        loss = tf.where(tf.size(labels) > 0, spec.loss, 0.0)
        with tf.control_dependencies([spec.train_op]):
            step = tf.compat.v1.train.get_global_step().read_value()
        return TrainOps(spec._replace(loss=loss), tf.reshape(loss, [1]), step)

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> tf.Tensor:
        spec = self._call(self._features(columns), None, tf.estimator.ModeKeys.PREDICT, config)
        key, width = self._schema.head.scores_output, len(self._schema.eval_task.score_names)
        output = spec.predictions
        if isinstance(output, dict):
            output = output.get(key, output.get("predictions"))
        is_flat = output is not None and output.shape.rank == 1 and width == 1
        if output is None or not (is_flat or output.shape.is_compatible_with([None, width])):
            raise JobError(
                f"model.model_fn must predict {key!r} with shape [rows, {width}], not "
                f"{spec.predictions}."
            )
        return tf.cast(tf.reshape(output, [-1, width]), self._schema.head.scores_dtype)
