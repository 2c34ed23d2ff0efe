"""Reads and checks a job's labels, and infers its task from them."""

import abc
import dataclasses
import difflib
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns import cells
from estrata.columns.kinds import Category, Column, Number, Timestamp
from estrata.columns.labels import numbers_are_classes
from estrata.columns.limits import MAX_CLASSES
from estrata.errors import DataError, JobError
from estrata.evaluation.classification import Classification
from estrata.evaluation.regression import Regression
from estrata.types import Rows
from trainer.tasks.classification import ClassificationHead
from trainer.tasks.head import Head
from trainer.tasks.regression import RegressionHead

# For each label, the values that the checks of a whole table need: its classes, or its extremes.
Seen = Sequence[Collection[Any]]

_YES = re.compile("|".join([*cells.TRUE_WORDS, r"\+?0*1([.,]0*)?"]), re.IGNORECASE)
_RARER_UNDER = 0.45  # Between two nearly even classes, "the rarer" would change with each retrain.


class NotClassesError(DataError):
    """The label's first rows looked like classes, but it would suit a regression."""


@dataclasses.dataclass(frozen=True)
class LabelReader(abc.ABC):
    """The rules for one task's label columns. `classes` is empty until every row has been read."""

    labels: tuple[Column, ...]
    classes: tuple[str, ...] = ()
    loss: str | None = None

    task: ClassVar[str]
    most_labels: ClassVar[float]
    default_head: ClassVar[type[Head]]
    has_classes: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        """The column that reads a label. `describe(name, kind)` gives it as another kind."""

    @abc.abstractmethod
    def check_rows(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        """Refuses a bad label in a batch. `place` names a row in the message."""

    def find_classes(self, seen: Seen, where: str, is_a_guess: bool) -> tuple[str, ...]:
        """The classes, once every row has been read. `is_a_guess` says the task was inferred."""
        return ()

    def non_negative_labels(self, seen: Seen) -> tuple[str, ...]:
        return ()

    @abc.abstractmethod
    def check_learnable(self, seen: Seen, where: str) -> None: ...

    def default_positive(self, class_rows: Sequence[float]) -> str | None:
        """The positive class, if there are two classes and the job names neither."""
        return None


class NumericLabels(LabelReader):
    task, most_labels, default_head = Regression.kind, math.inf, RegressionHead

    @classmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        return describe(inferred.name, "number")

    def check_rows(self, rows: Rows, place: Callable[[int], str]) -> Seen:
        needs_non_negative = self.loss not in (None, RegressionHead.loss)
        for label in self.labels:
            values = rows.column(label.name)
            if needs_non_negative and (row := pc.index(pc.less(values, 0), True).as_py()) >= 0:
                raise DataError(
                    f"{place(row)}: the label {label.name!r} is {values[row]}, but model.loss: "
                    f"{self.loss} needs labels from 0 up."
                )
            if (row := pc.index(pc.greater(pc.abs(values), 1e30), True).as_py()) >= 0:
                raise DataError(
                    f"{place(row)}: the label {label.name!r} is {values[row]}, which is too "
                    "large to learn."
                )
        return [list(pc.min_max(rows.column(c.name)).as_py().values()) for c in self.labels]

    def non_negative_labels(self, seen: Seen) -> tuple[str, ...]:
        return tuple(c.name for c, ends in zip(self.labels, seen, strict=True) if min(ends) >= 0)

    def check_learnable(self, seen: Seen, where: str) -> None:
        for label, extremes in zip(self.labels, seen, strict=True):
            if min(extremes) == max(extremes):
                raise DataError(
                    f"{where}: the label {label.name!r} is always {min(extremes):g}, so there is "
                    "nothing to learn."
                )


class ClassLabels(LabelReader):
    task, most_labels, default_head = Classification.kind, 1, ClassificationHead
    has_classes = True

    @classmethod
    def label_column(cls, inferred: Column, describe: Callable[[str, str], Column]) -> Column:
        """The label is read as text, so that each class keeps its spelling."""
        return Category(name=inferred.name, missing=inferred.missing, is_id=inferred.is_id)

    def _check_count(self, classes: int, where: str) -> None:
        if classes > MAX_CLASSES:
            raise NotClassesError(
                f"{where}: the label {self.labels[0].name!r} has more than {MAX_CLASSES:,} "
                "classes, the limit. If it is a quantity, set task: regression."
            )

    def check_rows(self, rows: Rows, place: Callable[[int], str]) -> Seen:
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

    def find_classes(self, seen: Seen, where: str, is_a_guess: bool) -> tuple[str, ...]:
        self._check_count(len(seen[0]), where)
        # A sorted quantity can start with a few small numbers, which look like classes.
        if is_a_guess and not numbers_are_classes(seen[0]):
            raise NotClassesError(f"{where}: the label is a quantity.")
        return cells.in_natural_order(list(seen[0]))

    def check_learnable(self, seen: Seen, where: str) -> None:
        if len(self.classes) == 1:
            raise DataError(
                f"{where}: the label {self.labels[0].name!r} has only one class, "
                f"{self.classes[0]!r}, so there is nothing to learn."
            )
        # 01 and 1 may be two codes, but 1 and 1.0 are one number, and Yes and yes one answer.
        meanings = pa.array(self.classes, pa.string())
        booleans = cells.parse_booleans(meanings)
        if not booleans.null_count and len(pc.unique(booleans)) == 2:
            meanings = booleans
        elif any("." in spelling for spelling in self.classes):
            meanings = cells.parse_numbers(meanings, None)
        first: dict[object, str] = {}
        for spelling, meaning in zip(self.classes, meanings.to_pylist(), strict=True):
            if meaning is not None and first.setdefault(meaning, spelling) != spelling:
                raise DataError(
                    f"{where}: the labels {first[meaning]!r} and {spelling!r} look like one class. "
                    "Map one to the other in data.label_map."
                )

    def default_positive(self, class_rows: Sequence[float]) -> str | None:
        """1, true or yes; else the class with fewer rows, since weights often even them out."""
        if len(self.classes) != 2:
            return None
        if len(affirming := list(filter(_YES.fullmatch, self.classes))) == 1:
            return affirming[0]
        return self.classes[0 if class_rows[0] < _RARER_UNDER * sum(class_rows) else 1]


def infer_task(
    labels: Sequence[Column], sample: pa.Array, kind_is_given: bool
) -> type[LabelReader]:
    """The task that suits the labels. `sample` holds the first values of the first label."""
    label, *others = labels
    if others or (isinstance(label, Number) and kind_is_given):
        return NumericLabels
    if isinstance(label, Timestamp):
        raise JobError(
            f"The label {label.name!r} is a time. Use a number, or set task: classification."
        )
    if not isinstance(label, Number):
        return ClassLabels
    spellings = pc.unique(label.text(sample)).drop_null().to_pylist()
    return ClassLabels if numbers_are_classes(spellings) else NumericLabels
