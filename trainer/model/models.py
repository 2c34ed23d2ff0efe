"""The two kinds of model that a job can train: the built-in network, or a user's model_fn."""

import importlib
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from estrata import storage
from estrata.training.inputs import call_with_accepted
from trainer.data import stored as stats
from trainer.data.manifest import Manifest, Prepared
from trainer.errors import JobError
from trainer.job import Job
from trainer.kinds.column import NUMBERS
from trainer.model import hooks, inputs, optimizer
from trainer.model.encoding import Columns, Encoder
from trainer.model.network import Bags, Network
from trainer.model.plan import Plan

# The newest weights are served unless validation finds them this many standard errors worse.
_OVERFIT_STANDARD_ERRORS = 1.5


class Training(NamedTuple):
    spec: tf.estimator.EstimatorSpec
    losses: tf.Tensor  # Of each step in this run.
    step: tf.Tensor  # The global step after it.


class Model(Protocol):
    def training_batch(self, columns: Columns, labels: tf.Tensor, tickets: tf.Tensor) -> Any:
        """Runs in the input pipeline, ahead of the step."""

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> Training: ...

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> tf.Tensor:
        """[rows, labels] float64 in the labels' units, or [rows, classes] float32 probabilities."""


class BuiltInModel:
    def __init__(self, prepared: Prepared, manifest: Manifest, plan: Plan) -> None:
        self._prepared, self._manifest, self._plan = prepared, manifest, plan
        self._encoder = Encoder(manifest.table, manifest.statistics)
        self._head, self._statistics = manifest.table.head, manifest.statistics
        self.network = Network(self._encoder, plan, self._head.outputs)

    def training_batch(self, columns: Columns, labels: tf.Tensor, tickets: tf.Tensor) -> Any:
        encoded, kept = self._encoder.encode(columns), None
        if self._plan.dropout:
            kept = self._dropout_mask(tickets)
        steps, lanes = tf.shape(tickets)[0], tickets.shape[1]
        rows, shares = (
            tf.reshape(x, [x.shape[0], steps, lanes]) for x in self.network.bags(encoded, kept)
        )
        targets = tf.reshape(
            self._head.targets(labels, self._statistics), [steps, lanes, labels.shape[1]]
        )
        real = tf.cast(tickets[..., None] > 0, tf.float32)
        arrays = tuple(
            tf.reshape(x, [steps, lanes, *x.shape[1:]])
            for x in self._encoder.standardised_arrays(columns.arrays)
        )
        return {"rows": rows, "shares": shares, "arrays": arrays, "targets": targets, "real": real}

    def _dropout_mask(self, tickets: tf.Tensor) -> tf.Tensor:
        """Hashes each row's ticket, so a resumed or distributed run drops the very same inputs."""
        random = np.random.default_rng(self._plan.seed)
        multipliers = random.integers(2**31, 2**32, self._encoder.input_count, np.uint32)
        odd_multipliers = multipliers | np.uint32(1)
        noise = tf.reshape(tickets, [1, -1]) * odd_multipliers[:, None]  # Wraps around.
        kept = noise >= np.uint32(self._plan.dropout * 2**32)
        return tf.cast(kept, tf.float32) / (1 - self._plan.dropout)

    def _served(self) -> tf.Variable:
        return tf.Variable(
            lambda: tf.zeros([self.network.size]), trainable=False, name="served_weights"
        )

    def _outputs(self, weights: tf.Tensor, columns: Columns) -> tf.Tensor:
        bags = self.network.bags(self._encoder.encode(columns))
        return self.network(weights, bags, self._encoder.standardised_arrays(columns.arrays))

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> tf.Tensor:
        return self._head.scores(self._outputs(self._served(), columns), self._statistics)

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> Training:
        plan = self._plan
        weights = tf.Variable(self.network.initial_weights(), name="weights")
        is_asynchronous = bool(config.num_ps_replicas)
        # All-reduce averages over trainers, each of which holds a part of the batch.
        scale = (1 if is_asynchronous else config.num_worker_replicas) / plan.batch_size
        row_weights = features["real"] * scale

        def loss_of_step(current: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
            bags = Bags(*(tf.gather(features[name], index, axis=1) for name in Bags._fields))
            outputs = self.network(current, bags, [tf.gather(x, index) for x in features["arrays"]])
            losses = self._head.losses(
                outputs, tf.gather(features["targets"], index), self._statistics
            )
            return tf.reduce_sum(losses * tf.gather(row_weights, index))

        trainers = config.num_worker_replicas if is_asynchronous else 1
        losses, step = optimizer.train_steps(
            weights, loss_of_step, tf.shape(row_weights)[0], plan, trainers
        )
        tf.compat.v1.add_to_collection(hooks.CHOOSE_WEIGHTS, self._choose_weights(weights))
        # The guard, not Estimator's own check, reports a loss that is not finite.
        loss = tf.reduce_sum(tf.where(tf.math.is_finite(losses), losses, 0.0)) / tf.maximum(
            tf.cast(tf.size(losses), tf.float32), 1.0
        )
        guard = hooks.DivergenceGuard(losses, step, plan)
        spec = tf.estimator.EstimatorSpec(
            "train", loss=loss, train_op=step.op, training_hooks=[guard]
        )
        return Training(spec, losses, step)

    def _choose_weights(self, weights: tf.Variable) -> tf.Operation:
        """Serves the newest weights, unless validation rows show that they have overfitted."""
        served = self._served()
        newest = tf.identity(weights.read_value())
        if not self._manifest.rows.validation:
            return served.assign(newest, read_value=False)
        *columns, labels = map(
            tf.constant, inputs.validation_arrays(self._prepared, self._manifest)
        )
        losses = self._head.losses(
            self._outputs(newest, Columns(*columns)),
            self._head.targets(labels, self._statistics),
            self._statistics,
        )
        best = tf.Variable(lambda: tf.zeros(weights.shape), trainable=False, name="best_weights")
        best_losses = tf.Variable(
            lambda: tf.fill([self._manifest.rows.validation, 1], 1e15),
            trainable=False,
            name="best_losses",
        )
        excess = losses - best_losses
        mean_excess = tf.reduce_mean(excess)
        noise = tf.math.reduce_std(excess) / self._manifest.rows.validation**0.5
        chosen = tf.where(mean_excess <= _OVERFIT_STANDARD_ERRORS * noise, newest, best)
        new_best = (
            tf.where(mean_excess < 0, newest, best),
            tf.where(mean_excess < 0, losses, best_losses),
        )
        with tf.control_dependencies(new_best):
            remember = tf.group(best.assign(new_best[0]), best_losses.assign(new_best[1]))
        tf.compat.v1.add_to_collection(hooks.REMEMBER_BEST, remember)
        return served.assign(chosen, read_value=False)


def load_model_fn(reference: str) -> Callable[..., Any]:
    """Finds `file.py:function` or `package.module:function`."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        if not storage.is_remote(source):
            sys.path.insert(0, os.path.dirname(source))  # As for a script, to find its neighbours.
        module = sys.modules["estrata_user_model"] = types.ModuleType("estrata_user_model")
        module.__file__, names = source, vars(module)
        exec(compile(storage.read_bytes(source), source, "exec"), names)
    else:
        names = vars(importlib.import_module(source))
    if not callable(names.get(name)):
        raise JobError(f"model.model_fn: {source} has no function {name!r}.")
    return names[name]


class UserModel:
    """Feeds a user's model_fn clean features, and reads its predictions."""

    def __init__(self, job: Job, manifest: Manifest, plan: Plan) -> None:
        assert job.model.model_fn is not None
        self._model_fn = load_model_fn(job.model.model_fn)
        self._schema = manifest.table
        self._encoder = Encoder(manifest.table, manifest.statistics)
        self._coded = list(manifest.statistics.vocabularies)
        self._quantities = list(
            stats.derive_quantities(self._schema, np.zeros((len(self._schema.in_form(NUMBERS)), 0)))
        )
        self._params = {
            "numbers": self._quantities,
            "categories": dict(zip(self._coded, self._encoder.code_counts, strict=True)),
            "arrays": {column.name: column.shape for column in self._encoder.arrays},
            "classes": list(self._schema.classes),
            "label_mean": list(manifest.statistics.label_mean),
            "label_scale": list(manifest.statistics.label_scale),
            "steps": plan.steps,
            "learning_rate": plan.learning_rate,
            **job.model.params,
        }

    def _features(self, columns: Columns) -> dict[str, tf.Tensor]:
        features = dict(zip(self._coded, tf.unstack(columns.codes, len(self._coded)), strict=True))
        if self._quantities:
            values = self._encoder.standardised(self._encoder.quantities(columns.numbers)[0])
            features |= dict(
                zip(self._quantities, tf.unstack(values, len(self._quantities)), strict=True)
            )
        arrays = zip(
            self._encoder.arrays, self._encoder.standardised_arrays(columns.arrays), strict=True
        )
        return features | {column.name: values for column, values in arrays}

    def training_batch(self, columns: Columns, labels: tf.Tensor, tickets: tf.Tensor) -> Any:
        real = tf.where(tickets[0] > 0)[:, 0]
        numbers, codes = (tf.gather(part, real, axis=1) for part in columns[:2])
        arrays = tf.gather(columns.arrays, real)
        labels = tf.gather(labels, real)
        labels = tf.cast(labels, self._schema.head.label_dtypes[0])
        features = self._features(Columns(numbers, codes, arrays))
        return features, (labels[:, 0] if len(self._schema.labels) == 1 else labels)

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

    def train(self, features: Any, labels: Any, config: tf.estimator.RunConfig) -> Training:
        spec = self._call(features, labels, tf.estimator.ModeKeys.TRAIN, config)
        # An all-reduce trainer's part of a last batch may be empty, and the mean of nothing is NaN.
        loss = tf.where(tf.size(labels) > 0, spec.loss, 0.0)
        with tf.control_dependencies([spec.train_op]):
            step = tf.compat.v1.train.get_global_step().read_value()
        return Training(spec._replace(loss=loss), tf.reshape(loss, [1]), step)

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> tf.Tensor:
        predictions = self._call(
            self._features(columns), None, tf.estimator.ModeKeys.PREDICT, config
        ).predictions
        key, width = self._schema.head.scores_output, len(self._schema.head.score_names)
        found = (
            predictions.get(key, predictions.get("predictions"))
            if isinstance(predictions, dict)
            else predictions
        )
        if found is None or not (
            found.shape.is_compatible_with([None, width]) or (width == 1 and found.shape.rank == 1)
        ):
            raise JobError(
                f"model.model_fn must predict {key!r} with shape [rows, {width}], not "
                f"{predictions}."
            )
        return tf.cast(tf.reshape(found, [-1, width]), self._schema.head.scores_dtype)
