"""The default model of a small or medium table: a network and boosted trees for each fold.

Every row is held out from one network and one forest. These out-of-fold predictions decide each
network's early stopping, the number of trees, and the blend of the two and its calibration.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from estrata.sampling.boosting import Derivatives, Forest, boost
from estrata.types import Reals, Tensor
from trainer.data import stored
from trainer.data.manifest import Manifest
from trainer.model import forest
from trainer.model.built_in import BuiltInModel, Weights
from trainer.model.encoding import Columns
from trainer.model.network_inputs import CachedInputs, Inputs
from trainer.model.plan import TrainingPlan

# Without an upper bound, perfectly predicted rows would drive the scale to infinity.
_SCALE_RANGE = (0.05, 1.25)
_BISECTIONS = 10
_MAX_SCORED_ROWS, _MAX_SCORED_CELLS = 15_000, 1_500_000


def _minimise(gradient: Callable[[float], float], low: float, high: float) -> float:
    """Finds the minimum of a convex function by bisection on its gradient."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if gradient(middle) > 0 else (middle, high)
    return (low + high) / 2


def blend(
    networks: Reals, trees: Reals | None, derivatives: Derivatives, weights: Reals
) -> tuple[float, float]:
    """Returns the trees' weight in the blend, and the blend's scale, that minimise the loss.

    Outputs of zero predict the baseline, so the scale is a temperature (Guo et al., "On
    Calibration of Modern Neural Networks", 2017). It shrinks a model with no signal to a constant.
    """

    def gradient_along(direction: Reals, outputs: Reals) -> float:
        return float(np.einsum("r,ro,ro->", weights, derivatives(outputs)[0], direction))

    def best_scale(outputs: Reals) -> float:
        return _minimise(lambda scale: gradient_along(outputs, scale * outputs), *_SCALE_RANGE)

    if trees is None:
        return 0.0, best_scale(networks)
    difference = trees - networks

    def best_share(scale: float) -> float:
        return _minimise(
            lambda share: gradient_along(difference, scale * (networks + share * difference)), 0, 1
        )

    share = best_share(best_scale(networks + 0.5 * difference))
    return share, best_scale(networks + share * difference)


def _variable(value: Any, name: str) -> tf.Variable:
    return tf.Variable(value, trainable=False, name=name)


class Ensemble(BuiltInModel):
    """`read_rows` returns all training rows: the validation rows, and then the rest, shuffled."""

    def __init__(
        self, manifest: Manifest, plan: TrainingPlan, read_rows: Callable[[], stored.EncodedRows]
    ) -> None:
        super().__init__(manifest.table, manifest.statistics, plan)
        self._schema, self._read_rows = manifest.table, functools.cache(read_rows)
        self._validation_rows = manifest.rows.validation
        cells = self._schema.cells_per_row + self._head.outputs
        max_rows = min(manifest.rows.train, _MAX_SCORED_ROWS, _MAX_SCORED_CELLS // cells)
        self._scored_rows = slice(max(max_rows, self._validation_rows))

    def training_batches(
        self, inputs: Inputs | CachedInputs, targets: Tensor, row_weights: Tensor, row_seeds: Tensor
    ) -> tf.data.Dataset:
        """As in `BuiltInModel`, but `row_weights` is [rows, members]."""
        by_step = tf.reshape(row_weights, [-1, row_seeds.shape[1], self._plan.members])
        ones, members = tf.ones_like(row_weights[:, 0]), tf.transpose(by_step, [0, 2, 1])
        return tf.data.Dataset.from_tensors(self.batch(inputs, targets, ones, row_seeds, members))

    @property
    def is_blended(self) -> bool:
        return self._head.has_derivatives

    def _blend_variable(self) -> tf.Variable:
        return _variable([0.0, 1.0], "blend")

    def _validation_variable(self) -> tf.Variable:
        shape = [self._validation_rows, self._head.outputs]
        return _variable(lambda: tf.zeros(shape), "validation_outputs")

    def validation_scores(self) -> Tensor:
        """Returns the validation rows' out-of-fold scores."""
        return self._head.scores(self._validation_variable().read_value(), self._statistics)

    def scores(self, columns: Columns, config: tf.estimator.RunConfig) -> Tensor:
        if not self.is_blended:
            return super().scores(columns, config)
        networks = self._served_outputs(columns)
        trees = None
        if self._plan.tree_rounds:
            values = tf.cast(columns.codes, tf.float64)
            if self._statistics.quantities:
                known, missing = self.encoder.imputed(columns.numbers)
                values = tf.concat([tf.where(missing, np.float64(-np.inf), known), values], 0)
            trees = forest.outputs(forest.variables(self._head.outputs), values)
        outputs = _blended(self.network.mean(networks), trees, self._blend_variable().read_value())
        return self._head.scores(outputs, self._statistics)

    def _derivatives(self, records: np.ndarray) -> Derivatives:
        return self._head.derivatives(records["labels"], self._statistics)

    @functools.cached_property
    def _boosted(self) -> tuple[Forest, Reals]:
        """The forest and its out-of-fold outputs. A resumed run grows the same trees."""
        records = self._read_rows().records
        numerics = stored.numeric_values(self._schema, records).values()
        values = [np.where(np.isnan(column), -np.inf, column) for column in numerics]
        return boost(
            np.array([*values, *records["codes"].T], np.float64),
            len(numerics),
            self._derivatives(records),
            self._head.outputs,
            stored.record_weights(records),
            stored.fold_mask(records, self._plan.members).T,
            self._plan.tree_rounds,
            self._plan.seed,
        )

    def _fit_blend(self, networks: Reals) -> np.ndarray:
        records = self._read_rows().records[self._scored_rows]
        trees = self._boosted[1][self._scored_rows] if self._plan.tree_rounds else None
        row_weights = stored.record_weights(records)
        with np.errstate(all="ignore"):  # The guard reports a network that has diverged.
            fitted = blend(networks, trees, self._derivatives(records), row_weights)
        return np.array(fitted, np.float32)

    def _choose_weights(self, newest: Weights, served: Weights) -> Any:
        """Returns the op that picks the networks' weights and fits the blend, at a checkpoint."""
        scored = self._read_rows().take(self._scored_rows)
        inputs, targets = self.encode_rows(scored)
        row_weights = stored.record_weights(scored.records)
        held_out = stored.fold_mask(scored.records, self._plan.members)
        outputs = self._held_out_outputs(newest, inputs, held_out)
        losses = self._head.losses(outputs, targets, self._statistics)
        best = _variable(lambda: tf.zeros([len(held_out), self._head.outputs]), "best_outputs")
        curve, (_, networks) = self._stop_early(
            newest, served, held_out, row_weights, losses, [(outputs, best)]
        )
        if self.is_blended:
            return tf.raw_ops.MergeSummary(inputs=[curve, self._blend_with_trees(networks)])
        if not self._head.quantiles:
            return curve
        scores = self._head.scores(networks, self._statistics)
        with tf.control_dependencies([self._calibrate(scores, scored.records)]):
            return tf.identity(curve)

    def _blend_with_trees(self, networks: Tensor) -> Tensor:
        """Stores the trees and the blend in their variables, and returns the blend's summary."""
        mixture = tf.ensure_shape(tf.numpy_function(self._fit_blend, [networks], tf.float32), [2])
        trees, assignments = None, [self._blend_variable().assign(mixture, read_value=False)]
        if self._plan.tree_rounds:
            variables: Any = forest.variables(self._head.outputs)
            with tf.control_dependencies([mixture]):  # Otherwise two threads might boost at once.
                *grown, trees = tf.numpy_function(
                    lambda: [*self._boosted[0], self._boosted[1][self._scored_rows]],
                    [],
                    [*(variable.dtype for variable in variables), tf.float32],
                )
            for variable, value in zip(variables, grown, strict=True):
                assignments.append(variable.assign(value, read_value=False))
        validation = _blended(networks, trees, mixture)[: self._validation_rows]
        assignments.append(self._validation_variable().assign(validation, read_value=False))
        with tf.control_dependencies(assignments):
            return tf.raw_ops.ScalarSummary(tags=["blend/trees", "blend/scale"], values=mixture)

    def _held_out_outputs(self, weights: Weights, inputs: Inputs, held_out: np.ndarray) -> Tensor:
        """Runs each row through only the network that held it out."""
        single_network, indices, outputs = self.network._replace(members=()), [], []
        for member, vector in enumerate(tf.split(weights.vector, self._plan.members)):
            if len(rows := np.flatnonzero(held_out[:, member])):
                indices.append(tf.constant(rows, tf.int32))
                fold_inputs = inputs.take(indices[-1])
                pooled = weights.table.pooled(fold_inputs.bags)[member] if weights.table else None
                outputs.append(single_network(vector, fold_inputs, pooled))
        return tf.dynamic_stitch(indices, outputs)


def _blended(networks: Tensor, trees: Tensor | None, mixture: Tensor) -> Tensor:
    share, scale = tf.unstack(mixture)
    return scale * (networks if trees is None else networks + share * (trees - networks))
