"""Predicting one of several classes, by log loss."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns import cells
from estrata.columns.kinds import Category, Column
from estrata.columns.labels import class_ids, fit_classes, numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.columns.statistics import Statistics
from estrata.errors import DataError, JobError
from estrata.process.lazy import tf
from estrata.sampling.derivatives import Derivatives, log_loss
from estrata.types import Floats, Rows, Tensor
from trainer.tasks import leaks
from trainer.tasks.regression import Regression
from trainer.tasks.task import OtherTaskError, Outcomes, Part, Seen, Task

# Probabilities are float32, so scikit-learn clips them here too.
_SMALLEST_PROBABILITY = float(np.finfo(np.float32).eps)
_YES = re.compile("|".join([*cells.TRUE_WORDS, r"\+?0*1([.,]0*)?"]), re.IGNORECASE)
_RARER_UNDER = 0.45  # Of two about even classes, chance would pick another in each retrain.


def true_classes(outcomes: Outcomes) -> NDArray[np.int64]:
    return outcomes.truth[:, 0].astype(np.int64)


def decisions(outcomes: Outcomes) -> NDArray[np.int64]:
    decided = outcomes.decided
    return np.asarray(outcomes.task.decide(outcomes.predicted)) if decided is None else decided


def is_right(outcomes: Outcomes) -> Floats:
    return (decisions(outcomes) == true_classes(outcomes)).astype(np.float64)


def positive_code(task: Task) -> int:
    """The positive class's place among two. Where none was chosen, it is the second."""
    return 1 if task.positive is None else task.classes.index(task.positive)


def positive_chances(outcomes: Outcomes) -> Floats:
    return outcomes.predicted[:, positive_code(outcomes.task)]


def is_positive(outcomes: Outcomes) -> NDArray[np.bool_]:
    return outcomes.truth[:, 0] == positive_code(outcomes.task)


def is_selected(outcomes: Outcomes) -> NDArray[np.bool_]:
    return decisions(outcomes) == positive_code(outcomes.task)


def log_losses(outcomes: Outcomes) -> Floats:
    chance = outcomes.predicted[np.arange(len(outcomes.truth)), true_classes(outcomes)]
    return -np.log(np.clip(chance, _SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY))


def _log_shares(statistics: Statistics) -> Tensor:
    """In the graph, because a search feeds each partition's statistics to the same one."""
    return tf.cast(tf.math.log(tf.convert_to_tensor(statistics.label_mean, tf.float64)), tf.float32)


class Classification(Task):
    name = "classification"
    most_labels = 1
    baseline = "majority"
    loss_metric, loss_title = "log_loss", "log loss"
    plots: ClassVar[tuple[str, ...]] = ("confidence", "confusion")
    scores_output, scores_dtype = "probabilities", "float32"
    label_dtypes = ("int32", "int64")
    verb = "classify"

    @classmethod
    def of(cls, labels: tuple[Column, ...], classes: tuple[str, ...] = ()) -> Task:
        return Binary(labels, classes) if len(classes) == 2 else Classification(labels, classes)

    @classmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        """As text, so that each class keeps its spelling."""
        return Category(name=inferred.name, missing=inferred.missing, is_id=inferred.is_id)

    def _check_count(self, classes: int, where: str) -> None:
        if classes > MAX_CLASSES:
            raise OtherTaskError(
                f"{where}: the label {self.labels[0].name!r} has more than {MAX_CLASSES:,} "
                "classes, the limit. If it is a quantity, set task: regression.",
                Regression.name,
            )

    def seen_in(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        """Once the classes are known, any other label is an error."""
        labels = rows.column(self.labels[0].name)
        distinct = pc.unique(labels).drop_null()
        self._check_count(len(distinct), place(0))
        others = distinct.filter(pc.invert(pc.is_in(distinct, pa.array(self.classes, pa.string()))))
        if self.classes and (unknown := others[:10].to_pylist()):
            nearest = {v: difflib.get_close_matches(v, self.classes, 1, 0)[0] for v in unknown}
            known = ", ".join(map(repr, self.classes[:10]))
            more = ", ..." if len(self.classes) > 10 else ""
            raise DataError(
                f"{place(pc.index(labels, unknown[0]).as_py())}: the label {unknown[0]!r} never "
                f"occurs in the training data, which has {known}{more}. If it is another "
                f"spelling, set data.label_map: {json.dumps(nearest, ensure_ascii=False)}"
            )
        return [distinct.to_pylist()]

    def settled(self, seen: Seen, where: str, is_a_guess: bool) -> Task:
        """A sorted quantity can open with a few small numbers, and so pass for classes."""
        self._check_count(len(seen[0]), where)
        if is_a_guess and not numbers_are_classes(seen[0]):
            raise OtherTaskError(f"{where}: the label is a quantity.", Regression.name)
        return self.of(self.labels, cells.in_natural_order(list(seen[0])))

    def check_learnable(self, seen: Seen, where: str) -> None:
        if len(self.classes) == 1:
            raise DataError(
                f"{where}: the label {self.labels[0].name!r} has only one class, "
                f"{self.classes[0]!r}, so there is nothing to learn."
            )
        # 01 and 1 may be two codes, but 1 and 1.0 are one number, and Yes and yes one answer.
        meanings = pa.array(self.classes, pa.string())
        truths = cells.parse_booleans(meanings)
        if not truths.null_count and len(pc.unique(truths)) == 2:
            meanings = truths
        elif any("." in spelling for spelling in self.classes):
            meanings = cells.parse_numbers(meanings, None)
        first: dict[object, str] = {}
        for spelling, meaning in zip(self.classes, meanings.to_pylist(), strict=True):
            if meaning is not None and first.setdefault(meaning, spelling) != spelling:
                raise DataError(
                    f"{where}: the labels {first[meaning]!r} and {spelling!r} look like one class. "
                    "Map one to the other in data.label_map."
                )

    def leaks(self, rows: pa.Table, label: Column, features: Sequence[Column]) -> dict[str, str]:
        return leaks.of_classes(rows, label, features)

    def truth(self, rows: Rows) -> Floats:
        return class_ids(rows, self.labels[0].name, self.classes)

    def fit(self, truth: Floats, weights: Floats) -> Statistics:
        return fit_classes(truth, weights, len(self.classes))

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def targets(self, truth: Tensor, statistics: Statistics) -> Tensor:
        return tf.cast(truth, tf.float32)

    def _logits(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return outputs + _log_shares(statistics)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        classes, logits = tf.cast(targets[..., 0], tf.int32), self._logits(outputs, statistics)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(classes, logits)[..., None]

    @property
    def has_derivatives(self) -> bool:
        return True

    def derivatives(self, truth: Floats, statistics: Statistics) -> Derivatives:
        return log_loss(truth, statistics.label_mean)

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        return tf.nn.softmax(self._logits(outputs, statistics))

    def score_losses(self, outcomes: Outcomes, statistics: Statistics) -> Floats:
        return log_losses(outcomes)

    def decide(self, scores: Floats) -> NDArray[np.int64]:
        return scores.argmax(1)

    def _decide_in_graph(self, scores: Tensor) -> Tensor:
        return tf.argmax(scores, 1)

    def predictions(self, scores: Tensor) -> dict[str, Tensor]:
        given = tf.gather(self.classes, self._decide_in_graph(scores))
        return {"prediction": given, "probabilities": scores}

    def example_outputs(self, scores: Tensor) -> dict[str, dict[str, Tensor]]:
        classes = tf.tile([self.classes], [tf.shape(scores)[0], 1])
        return {self.verb: {"classes": classes, "scores": scores}}

    @property
    def score_names(self) -> tuple[str, ...]:
        return self.classes

    def parts(self, outcomes: Outcomes) -> Iterator[Part]:
        """Recall is the accuracy on a class's rows, and precision on the rows given that class."""
        classes, guessed = true_classes(outcomes), decisions(outcomes)
        for code, name in enumerate(self.classes):
            path = ("classes", name, "metrics")
            own, given = np.flatnonzero(classes == code), np.flatnonzero(guessed == code)
            yield Part(path, outcomes, own, {"recall": "accuracy"}, is_group=True)
            yield Part(path, outcomes, given, {"precision": "accuracy"})

    def __str__(self) -> str:
        return f"{super().__str__()} with {len(self.classes):,} classes"


class Binary(Classification):
    """Two classes need one logit."""

    plots = ("precision_recall", "roc", "calibration", "confusion")

    @property
    def outputs(self) -> int:
        return 1

    def _logits(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        first, second = tf.unstack(_log_shares(statistics), 2)
        return outputs + (second - first)

    def losses(self, outputs: Tensor, targets: Tensor, statistics: Statistics) -> Tensor:
        return tf.nn.softplus(self._logits(outputs, statistics) * (1 - 2 * targets))

    def scores(self, outputs: Tensor, statistics: Statistics) -> Tensor:
        logits = self._logits(outputs, statistics)
        return tf.sigmoid(tf.concat([-logits, logits], -1))

    def check_positive(self, named: str | None) -> None:
        if named is not None and named not in self.classes:
            first, second = self.classes
            raise JobError(f"data.positive must be {first!r} or {second!r}, not {named!r}.")

    def default_positive(self, class_rows: Sequence[float]) -> str:
        """1, true or yes; else the rarer. Rows count, since weights often even the classes out."""
        if len(affirming := list(filter(_YES.fullmatch, self.classes))) == 1:
            return affirming[0]
        return self.classes[0 if class_rows[0] < _RARER_UNDER * sum(class_rows) else 1]

    def decide(self, scores: Floats) -> NDArray[np.int64]:
        if self.threshold is None:
            return (scores[:, 1] > scores[:, 0]).astype(np.int64)
        code = positive_code(self)
        return np.where(scores[:, code] >= np.float32(self.threshold), code, 1 - code)

    def _decide_in_graph(self, scores: Tensor) -> Tensor:
        if self.threshold is None:
            return super()._decide_in_graph(scores)
        code = positive_code(self)
        return tf.where(scores[:, code] >= self.threshold, code, 1 - code)

    def _decided(self, outputs: Mapping[str, np.ndarray], scores: Floats) -> NDArray[np.int64]:
        """As it was served, since each export has a threshold of its own."""
        given = pa.array(outputs["prediction"], pa.binary())
        return np.asarray(pc.equal(given, self.classes[1].encode())).astype(np.int64)

    def count_sides(self, truth: Floats) -> NDArray[np.int64]:
        return np.bincount(truth[:, 0].astype(int), minlength=2)
