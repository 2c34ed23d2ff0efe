"""Finds the output of a model that predicts each label, from both in a batch of rows."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import numpy as np
import scipy  # It loads scipy.special on first use.

from estrata.errors import DataError, ModelError, suggest
from estrata.model_analysis.labels import Label
from estrata.prediction.predictor import Outputs, RowError
from estrata.types import Floats, Rows

TASK_KINDS = ("classification", "regression")
_EXPRESSION = re.compile(r"(?:(?P<link>sigmoid|softmax)\()?(.+?)(?:\[(\d+)\])?(?(link)\))")
_ROUNDING = 1e-3
_STRAY_LABELS = 0.02
_CLASS_LISTS = ("all_classes", "classes")  # As Estimator's heads name them.


@dataclasses.dataclass(frozen=True)
class Scores:
    """An output, perhaps one `index` of it, and the `link` that turns logits to probabilities."""

    output: str
    index: int | None = None
    link: str | None = None

    @classmethod
    def parse(cls, text: str, names: Sequence[str] = ()) -> "Scores":
        """Reads `NAME`, `NAME[2]`, `sigmoid(NAME)` or `softmax(NAME)`. Any of `names` is a NAME."""
        if text in names or not (parts := _EXPRESSION.fullmatch(text)):
            return cls(text)
        link, output, index = parts.groups()
        return cls(output, None if index is None else int(index), link)

    def __str__(self) -> str:
        indexed = self.output if self.index is None else f"{self.output}[{self.index}]"
        return f"{self.link}({indexed})" if self.link else indexed

    def read(self, outputs: Outputs) -> Floats:
        """Returns [rows, columns] scores."""
        if self.output not in outputs:
            hint = suggest(self.output, outputs, "outputs")
            raise ModelError(f"The model has no output {self.output!r}. {hint}")
        values = outputs[self.output]
        if values.dtype.kind in "OSU":
            raise ModelError(f"The output {self.output!r} is text, not probabilities or numbers.")
        scores = values.reshape(len(values), -1)
        if self.index is not None:
            if self.index >= scores.shape[1]:
                raise ModelError(f"{self} is past the output's {scores.shape[1]} columns.")
            scores = scores[:, [self.index]]
        if self.link == "softmax":
            scores = scipy.special.softmax(scores.astype(float), 1)
        elif self.link:
            scores = scipy.special.expit(scores.astype(float))
        for row, column in np.argwhere(~np.isfinite(scores))[:1]:
            raise RowError(row, f"the model's output {str(self)!r} is {scores[row, column]}.")
        return scores


@dataclasses.dataclass(frozen=True)
class Binding:
    """A label, and the scores that predict it. A regression has no `classes`."""

    label: Label
    scores: Scores
    classes: tuple[str, ...] = ()


def _class_names(scores: Scores, outputs: Outputs, width: int) -> tuple[str, ...]:
    """Returns the classes that the model lists beside its scores, or else their numbers."""
    head, slash, _ = scores.output.rpartition("/")
    for name in _CLASS_LISTS if scores.index is None else ():
        listed = outputs.get(head + slash + name)
        if listed is None or listed.shape[1:] != (max(width, 2),):
            continue
        if (listed != listed[0]).any():
            raise ModelError(
                f"The output {head + slash + name!r} orders the classes differently in each row. "
                "Choose a signature with every class's probability, in a fixed order."
            )
        return tuple(each.decode() if isinstance(each, bytes) else str(each) for each in listed[0])
    return tuple(map(str, range(max(width, 2))))


def _are_probabilities(scores: Scores, values: Floats) -> bool:
    is_named_logits = "logit" in scores.output.lower() and not scores.link
    sums_to_one = values.shape[1] == 1 or np.allclose(values.sum(1), 1, atol=10 * _ROUNDING)
    return bool(
        sums_to_one and (abs(values - 0.5) <= 0.5 + _ROUNDING).all() and not is_named_logits
    )


def _logits_error(label: Label, scores: Scores, values: Floats) -> ModelError:
    link = "sigmoid" if values.shape[1] == 1 else "softmax"
    return ModelError(
        f"The label {label.name!r} holds classes, but the output {str(scores)!r} looks like "
        f"logits, not probabilities: it runs from {values.min():.3g} to {values.max():.3g}. For "
        f"logits, give --label '{label.column}={dataclasses.replace(scores, link=link)}'. If the "
        "label is a quantity, add --task regression."
    )


def _bind(label: Label, scores: Scores, rows: Rows, outputs: Outputs, kind: str | None) -> Binding:
    """Decides the task of a label with these scores. Raises if they cannot predict it."""
    values = scores.read(outputs)
    width = values.shape[1]
    if kind != "regression":
        classes = _class_names(scores, outputs, width)
        try:
            label.class_names(rows, classes)
        except DataError:
            if kind or width > 1 or scores.link or not _is_quantity(label, rows, values):
                raise
        else:
            if not _are_probabilities(scores, values):
                raise _logits_error(label, scores, values)
            return Binding(label, scores, classes)
    if width > 1:
        raise ModelError(
            f"The output {str(scores)!r} has {width} columns, but {label.name!r} is one number. "
            f"Choose one, as in --label '{label.column}={scores.output}[0]'."
        )
    label.numbers(rows)
    return Binding(label, scores)


def _is_quantity(label: Label, rows: Rows, scores: Floats) -> bool:
    """Whether the label is numbers, other than two classes with a few stray values among them."""
    try:
        numbers = label.numbers(rows).drop_null().to_numpy()
    except DataError:
        return False
    are_shares = (abs(scores - 0.5) <= 0.5).all()
    return not (are_shares and np.isin(numbers, (0, 1)).mean() > 1 - _STRAY_LABELS)


def _bind_column(
    label: Label, scores: Scores, rows: Rows, outputs: Outputs, kind: str | None
) -> list[Binding]:
    """Binds a column. A vector is one class if it is one-hot, and otherwise a label per entry."""
    vectors, values = label.vectors(rows), scores.read(outputs)
    if vectors is None or vectors.shape[1] == 1:
        return [_bind(label, scores, rows, outputs, kind)]
    if vectors.shape[1] != values.shape[1]:
        raise ModelError(
            f"The label {label.column!r} has {vectors.shape[1]} values in a row, but the output "
            f"{str(scores)!r} has {values.shape[1]}."
        )
    known = vectors[~np.isnan(vectors).any(1)]
    is_one_hot = np.isin(known, (0, 1)).all() and (known.sum(1) == 1).all()
    is_sigmoid = scores.link == "sigmoid" or (
        (abs(values - 0.5) <= 0.5).all() and not _are_probabilities(scores, values)
    )
    if is_one_hot and not is_sigmoid and kind != "regression":
        return [_bind(dataclasses.replace(label, is_one_hot=True), scores, rows, outputs, kind)]
    if not np.isin(known, (0, 1)).all():
        kind = kind or "regression"
    return [
        _bind(
            dataclasses.replace(label, position=index),
            dataclasses.replace(scores, index=index),
            rows,
            outputs,
            kind,
        )
        for index in range(values.shape[1])
    ]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.lower()))


def _distinct(names: Sequence[str], outputs: Outputs) -> Iterator[str]:
    """Drops repeats of a prediction, such as a binary head's `logistic` beside `probabilities`."""
    seen: list[Floats] = []
    for name in sorted(names, key=lambda name: -outputs[name].size):
        last = Scores(name).read(outputs)[:, -1]
        if not any(np.allclose(last, other, atol=1e-5) for other in seen):
            seen.append(last)
            yield name


def _choose(
    label: Label, rows: Rows, outputs: Outputs, kind: str | None, others: Sequence[str]
) -> list[Binding]:
    """Binds a label to the one output that makes sense. `others` are the other labels' columns."""
    numeric = [name for name, values in outputs.items() if values.dtype.kind == "f"]
    # An output of whole numbers beside others is a predicted class, or a key.
    numeric = [
        name for name in numeric if (np.round(outputs[name]) != outputs[name]).any()
    ] or numeric
    named = [name for name in numeric if _words(label.column) <= _words(name)]
    unclaimed = [name for name in numeric if not any(_words(o) <= _words(name) for o in others)]
    fitting, errors = {}, []
    for name in named or unclaimed:
        try:
            fitting[name] = _bind_column(label, Scores(name), rows, outputs, kind)
        except (DataError, ModelError) as error:
            errors.append(error)
    if len(distinct := list(_distinct(list(fitting), outputs))) == 1:
        return fitting[distinct[0]]
    if errors and not fitting and len({str(error) for error in errors}) == 1:
        raise errors[0]
    listed = ", ".join(f"{name!r} {list(outputs[name].shape[1:])}" for name in sorted(outputs))
    raise ModelError(
        f"{'Several outputs could' if fitting else 'No output seems to'} predict "
        f"{label.column!r}. Name one, as in --label '{label.column}=OUTPUT'. The outputs, each "
        f"with its shape in a row, are {listed}."
    )


def bind_labels(
    labels: Sequence[tuple[Label, str | None]], rows: Rows, outputs: Outputs, kind: str | None
) -> list[Binding]:
    """Pairs labels with scores. A label comes with its output's name, or None to have it found."""
    bindings, found = [], dict[Scores, str]()
    for label, output in labels:
        if output:
            scores = Scores.parse(output, list(outputs))
            bindings += _bind_column(label, scores, rows, outputs, kind)
            continue
        others = [other.column for other, _ in labels if other is not label]
        for binding in _choose(label, rows, outputs, kind, others):
            if (earlier := found.setdefault(binding.scores, label.column)) != label.column:
                raise ModelError(
                    f"Only the output {str(binding.scores)!r} fits both {earlier!r} and "
                    f"{label.column!r}. Name the output of each, as in --label '{earlier}=OUTPUT'."
                )
            bindings.append(binding)
    return bindings
