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

# A summary of each label column: its distinct classes, or its minimum and maximum.
LabelSummaries = Sequence[Collection[Any]]

_YES = re.compile("|".join([*cells.TRUE_WORDS, r"\+?0*1([.,]0*)?"]), re.IGNORECASE)
# A class below this share is the minority. Nearer 50%, the choice would flip between runs.
_MINORITY_SHARE = 0.45


class NotClassesError(DataError):
    """The label's first rows looked like classes, but it would suit a regression."""


@dataclasses.dataclass(frozen=True)
class LabelReader(abc.ABC):
    """The rules for one task's label columns. `classes` is empty until every row has been read."""

    labels: tuple[Column, ...]
    classes: tuple[str, ...] = ()
    loss: str | None = None

    task: ClassVar[str]
    max_labels: ClassVar[float]
    default_head: ClassVar[type[Head]]
    has_classes: ClassVar[bool] = False

    @classmethod
    @abc.abstractmethod
    def label_column(cls, inferred: Column, make_column: Callable[[str, str], Column]) -> Column:
        """Returns a label's column. `make_column(name, kind)` builds one of a different kind."""

    @abc.abstractmethod
    def check_rows(self, rows: Rows, locate: Callable[[int], str]) -> LabelSummaries:
        """Summarises a batch's labels, or raises DataError. `locate(i)` names file and line."""

    def find_classes(
        self, summaries: LabelSummaries, where: str, inferred: bool
    ) -> tuple[str, ...]:
        """Returns the classes of all rows. `inferred` means that the job names no task."""
        return ()

    def non_negative_labels(self, summaries: LabelSummaries) -> tuple[str, ...]:
        return ()

    @abc.abstractmethod
    def check_learnable(self, summaries: LabelSummaries, where: str) -> None: ...

    def default_positive(self, class_rows: Sequence[float]) -> str | None:
        """Returns the positive class to use if `data.positive` is unset, given rows per class."""
        return None


class NumericLabels(LabelReader):
    task = Regression.kind
    max_labels = math.inf
    default_head = RegressionHead

    @classmethod
    def label_column(cls, inferred: Column, make_column: Callable[[str, str], Column]) -> Column:
        return make_column(inferred.name, "number")

    def check_rows(self, rows: Rows, locate: Callable[[int], str]) -> LabelSummaries:
        needs_non_negative = self.loss not in (None, RegressionHead.loss)
        for label in self.labels:
            values = rows.column(label.name)
            if needs_non_negative and (row := pc.index(pc.less(values, 0), True).as_py()) >= 0:
                raise DataError(
                    f"{locate(row)}: the label {label.name!r} is {values[row]}, but model.loss: "
                    f"{self.loss} needs non-negative labels."
                )
            if (row := pc.index(pc.greater(pc.abs(values), 1e30), True).as_py()) >= 0:
                raise DataError(
                    f"{locate(row)}: the label {label.name!r} is {values[row]}, which is too "
                    "large to learn."
                )
        return [list(pc.min_max(rows.column(c.name)).as_py().values()) for c in self.labels]

    def non_negative_labels(self, summaries: LabelSummaries) -> tuple[str, ...]:
        return tuple(c.name for c, s in zip(self.labels, summaries, strict=True) if min(s) >= 0)

    def check_learnable(self, summaries: LabelSummaries, where: str) -> None:
        for label, extremes in zip(self.labels, summaries, strict=True):
            if min(extremes) == max(extremes):
                raise DataError(
                    f"{where}: the label {label.name!r} is always {min(extremes):g}, so there is "
                    "nothing to learn."
                )


class ClassLabels(LabelReader):
    task = Classification.kind
    max_labels = 1
    default_head = ClassificationHead
    has_classes = True

    @classmethod
    def label_column(cls, inferred: Column, make_column: Callable[[str, str], Column]) -> Column:
        """Reads the label as text, so that each class keeps its name as written."""
        return Category(name=inferred.name, missing=inferred.missing, is_id=inferred.is_id)

    def _check_count(self, classes: int, where: str) -> None:
        if classes > MAX_CLASSES:
            raise NotClassesError(
                f"{where}: the label {self.labels[0].name!r} has more than {MAX_CLASSES:,} "
                "classes, the limit. If it is continuous, set task: regression."
            )

    def check_rows(self, rows: Rows, locate: Callable[[int], str]) -> LabelSummaries:
        """Also rejects a label outside `classes`, once those are known."""
        labels = rows.column(self.labels[0].name)
        distinct = pc.unique(labels).drop_null()
        self._check_count(len(distinct), locate(0))
        others = distinct.filter(pc.invert(pc.is_in(distinct, pa.array(self.classes, pa.string()))))
        if self.classes and (unknown := others[:10].to_pylist()):
            nearest = {v: difflib.get_close_matches(v, self.classes, 1, 0)[0] for v in unknown}
            known = ", ".join(map(repr, self.classes[:10]))
            more = ", ..." if len(self.classes) > 10 else ""
            raise DataError(
                f"{locate(pc.index(labels, unknown[0]).as_py())}: the label {unknown[0]!r} never "
                f"occurs in the training data, which has {known}{more}. If it is another "
                f"spelling, set data.label_map: {json.dumps(nearest, ensure_ascii=False)}"
            )
        return [distinct.to_pylist()]

    def find_classes(
        self, summaries: LabelSummaries, where: str, inferred: bool
    ) -> tuple[str, ...]:
        self._check_count(len(summaries[0]), where)
        # A sorted continuous label can start with a few small numbers, which look like classes.
        if inferred and not numbers_are_classes(summaries[0]):
            raise NotClassesError(f"{where}: the label is continuous.")
        return cells.in_natural_order(list(summaries[0]))

    def check_learnable(self, summaries: LabelSummaries, where: str) -> None:
        if len(self.classes) == 1:
            raise DataError(
                f"{where}: the label {self.labels[0].name!r} has only one class, "
                f"{self.classes[0]!r}, so there is nothing to learn."
            )
        # Reject duplicates such as 1 and 1.0, or Yes and yes. 01 and 1 may be different ids.
        parsed = pa.array(self.classes, pa.string())
        booleans = cells.parse_booleans(parsed)
        if not booleans.null_count and len(pc.unique(booleans)) == 2:
            parsed = booleans
        elif any("." in text for text in self.classes):
            parsed = cells.parse_numbers(parsed, None)
        first_text: dict[object, str] = {}
        for text, value in zip(self.classes, parsed.to_pylist(), strict=True):
            if value is not None and first_text.setdefault(value, text) != text:
                raise DataError(
                    f"{where}: the labels {first_text[value]!r} and {text!r} look like one class. "
                    "Map one to the other in data.label_map."
                )

    def default_positive(self, class_rows: Sequence[float]) -> str | None:
        """Prefers 1, true or yes; then a class under 45% of the unweighted rows; then the last."""
        if len(self.classes) != 2:
            return None
        if len(true_like := list(filter(_YES.fullmatch, self.classes))) == 1:
            return true_like[0]
        return self.classes[0 if class_rows[0] < _MINORITY_SHARE * sum(class_rows) else 1]


def infer_task(
    labels: Sequence[Column], sample: pa.Array, kind_is_given: bool
) -> type[LabelReader]:
    """Returns the reader for the labels' task. `sample` has the first label's first values."""
    label, *others = labels
    if others or (isinstance(label, Number) and kind_is_given):
        return NumericLabels
    if isinstance(label, Timestamp):
        raise JobError(
            f"The label {label.name!r} is a time. Use a number, or set task: classification."
        )
    if not isinstance(label, Number):
        return ClassLabels
    texts = pc.unique(label.text(sample)).drop_null().to_pylist()
    return ClassLabels if numbers_are_classes(texts) else NumericLabels
