"""Predicting one or more quantities, by squared error, and any quantiles of them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.kinds import Column
from estrata.columns.labels import fit_numeric_labels, numeric_labels
from estrata.columns.statistics import Statistics
from estrata.errors import DataError
from estrata.process.lazy import tf
from estrata.sampling.derivatives import Derivatives, squared_error
from estrata.types import Floats, Rows, Tensor
from trainer.tasks import leaks, quantiles
from trainer.tasks.task import Outcomes, Part, Seen, Task

# Twice the pinball loss is the absolute error at the median, so it is on the squared error's scale.
_PINBALL_WEIGHT = 2.0


def quantiles_of(outcomes: Outcomes) -> Floats:
    assert outcomes.quantiles is not None
    return outcomes.quantiles


def pinball_losses(outcomes: Outcomes) -> Floats:
    """[rows, labels]: the mean over the levels."""
    errors = outcomes.truth[..., None] - quantiles_of(outcomes)
    return quantiles.pinball(errors, np.array(outcomes.task.quantiles)).mean(-1)


class Regression(Task):
    name, loss = "regression", "squared"
    most_labels = math.inf
    baseline = "mean"
    loss_metric, loss_title = "rmse", "squared error over label variance"
    plots = ("residuals",)
    scores_output, scores_dtype = "prediction", "float64"
    label_dtypes = ("float32", "float64")
    verb = "regress"

    @classmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        return describe(inferred.name, "number")

    def seen_in(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        for label in self.labels:
            values = rows.column(label.name)
            if (huge := pc.index(pc.greater(pc.abs(values), 1e30), True).as_py()) >= 0:
                raise DataError(
                    f"{place(huge)}: the label {label.name!r} is {values[huge]}, which is too "
                    "large to learn."
                )
        return [list(pc.min_max(rows.column(c.name)).as_py().values()) for c in self.labels]

    def labels_from_zero(self, seen: Seen) -> tuple[str, ...]:
        return tuple(c.name for c, ends in zip(self.labels, seen, strict=True) if min(ends) >= 0)

    def check_learnable(self, seen: Seen, where: str) -> None:
        for label, extremes in zip(self.labels, seen, strict=True):
            if min(extremes) == max(extremes):
                raise DataError(
                    f"{where}: the label {label.name!r} is always {min(extremes):g}, so there is "
                    "nothing to learn."
                )

    def leaks(self, rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
        return leaks.of_quantity(rows, label, features)

    def truth(self, rows: Rows) -> Floats:
        return numeric_labels(rows, [label.name for label in self.labels])

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        statistics = fit_numeric_labels(truth, weights)
        if self.quantiles:
            levels = quantiles.of_rows(truth, weights, self.quantiles)
            statistics.label_quantiles = tuple(levels.ravel().tolist())
        return statistics

    @property
    def outputs(self) -> int:
        return len(self.labels) * (1 + len(self.quantiles))

    def _parted(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs or scores, as [..., labels] for the means and [..., labels, levels]."""
        count = len(self.labels)
        means, *of_labels = tf.split(values, [count, *[len(self.quantiles)] * count], -1)
        return means, tf.stack(of_labels, -2)

    def _joined(self, means: Tensor, of_labels: Tensor) -> Tensor:
        return tf.concat([means, *tf.unstack(of_labels, len(self.labels), -2)], -1)

    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast((truth - statistics.label_mean) / statistics.label_scale, tf.float32)

    def _mean_losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        return tf.math.squared_difference(outputs, targets)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        if self.quantiles:
            means, levels = self._parted(outputs)
            missed = quantiles.pinball(targets[..., None] - levels, tf.constant(self.quantiles))
            losses = self._mean_losses(means, targets, statistics)
            losses += _PINBALL_WEIGHT * tf.reduce_mean(missed, -1)
        else:
            losses = self._mean_losses(outputs, targets, statistics)
        return losses if len(self.labels) == 1 else tf.reduce_mean(losses, -1, keepdims=True)

    @property
    def has_derivatives(self) -> bool:
        return self.loss == Regression.loss and not self.quantiles

    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        return squared_error(truth, statistics.label_mean, statistics.label_scale)

    def _means(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast(outputs, tf.float64) * statistics.label_scale + statistics.label_mean

    def _floored(self, scores: Tensor) -> Tensor:
        if not self.never_negative:
            return scores
        floors = [0.0 if label.name in self.never_negative else -np.inf for label in self.labels]
        return tf.maximum(scores, np.append(floors, np.repeat(floors, len(self.quantiles))))

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        if not self.quantiles:
            return self._floored(self._means(outputs, statistics))
        means, levels = self._parted(outputs)
        centre, scale = np.array([statistics.label_mean, statistics.label_scale])[..., None]
        levels = tf.cast(quantiles.uncrossed(levels), tf.float64) * scale + centre
        return self._floored(self._joined(self._means(means, statistics), levels))

    def quantile_shifts(
        self, scores: Tensor, truth: Tensor, weights: Tensor, statistics: Statistics
    ) -> Tensor:
        scale = np.array(statistics.label_scale)
        return quantiles.shifts(self._parted(scores)[1], truth, weights, self.quantiles, scale)

    def shifted(self, scores: Tensor, shifts: Tensor, statistics: Statistics) -> Tensor:
        means, levels = self._parted(scores)
        levels = quantiles.shifted(levels, shifts, np.array(statistics.label_scale))
        return self._floored(self._joined(means, levels))

    def scored(self, truth: Floats, scores: Floats) -> Outcomes:
        if not self.quantiles:
            return Outcomes(truth, scores, self)
        means, levels = np.hsplit(scores, [truth.shape[1]])
        return Outcomes(truth, means, self, None, levels.reshape(*truth.shape, len(self.quantiles)))

    def outcomes(self, rows: Rows, outputs: Mapping[str, np.ndarray]) -> Outcomes:
        """Another export may lack the quantiles, and is then measured without."""
        found, names = super().outcomes(rows, outputs), self._output_names[1:]
        if not names or not set(names) <= set(outputs):
            return found._replace(task=dataclasses.replace(self, quantiles=()))
        levels = [outputs[name].reshape(found.truth.shape) for name in names]
        return found._replace(quantiles=np.stack(levels, -1))

    def _mean_score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        return np.square((outcomes.truth - outcomes.predicted) / np.array(statistics.label_scale))

    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        losses = self._mean_score_losses(outcomes, statistics)
        if outcomes.quantiles is not None:
            losses = losses + _PINBALL_WEIGHT * pinball_losses(outcomes) / statistics.label_scale
        return np.asarray(losses.mean(1), np.float64)

    @property
    def _output_names(self) -> list[str]:
        return [self.scores_output, *map(quantiles.output_name, self.quantiles)]

    def _by_output(self, scores: Tensor) -> list[Tensor]:
        """[rows, labels] for each of `_output_names`."""
        if not self.quantiles:
            return [scores]
        means, levels = self._parted(scores)
        return [means, *tf.unstack(levels, len(self.quantiles), -1)]

    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        named = zip(self._output_names, self._by_output(scores), strict=True)
        return {name: values if self.labels[1:] else values[:, 0] for name, values in named}

    def _each_label(self, name: str) -> list[str]:
        return [f"{name}_{label.name}" for label in self.labels] if self.labels[1:] else [name]

    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        stems = [self.verb, *(f"{self.verb}_{name}" for name in self._output_names[1:])]
        found: dict[str, dict[str, Tensor]] = {}
        for stem, values in zip(stems, self._by_output(tf.cast(scores, tf.float32)), strict=True):
            found |= {n: {"outputs": values[:, i]} for i, n in enumerate(self._each_label(stem))}
        return found

    @property
    def score_names(self) -> tuple[str, ...]:
        return tuple(label.name for label in self.labels)

    def parts(self, outcomes: Outcomes) -> Iterator[Part]:
        if self.labels[1:]:
            for place, label in enumerate(self.labels):
                yield Part(("outputs", label.name), outcomes.output(place))
        for place, level in enumerate(self.quantiles):
            alone = outcomes._replace(
                task=dataclasses.replace(self, quantiles=(level,)),
                quantiles=quantiles_of(outcomes)[..., [place]],
            )
            wanted = {name: name for name in ("share_below", "pinball_loss")}
            yield Part(("quantiles", quantiles.level_name(level)), alone, metrics=wanted)
