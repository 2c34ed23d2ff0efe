"""Chooses the one number for each row that an explanation adds up to."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from estrata.errors import JobError
from estrata.prediction.outputs import OutputSpec, quantile_name
from estrata.prediction.predictor import Outputs
from estrata.types import Floats

_USUAL_OUTPUTS = ("probabilities", "scores", "logistic", "predictions", "prediction")
_CLASS_OUTPUTS = ("all_classes", "classes")
_MAX_LISTED = 20


@dataclasses.dataclass(frozen=True)
class Target:
    """One value of an output. An `index` of None is each row's largest, among `classes`."""

    output: str
    index: int | None = 0
    classes: Sequence[str] = ()

    def scores(self, outputs: Outputs) -> Floats:
        """Returns the values from which a row's target is the largest, as [rows, values]."""
        values = np.asarray(outputs[self.output])
        if values.dtype == object:
            raise JobError(f"The output {self.output!r} differs in shape from row to row.")
        values = values.reshape(len(values), -1)
        return (values if self.index is None else values[:, [self.index]]).astype(np.float64)

    def __str__(self) -> str:
        if self.index is None:
            return f"{self.output} of each row's likeliest class"
        return f"{self.output}:{self.classes[self.index]}" if self.classes else self.output


def _class_names(outputs: Outputs, name: str, count: int) -> list[str]:
    """Reads the names from an output that lists them in every row. Otherwise, numbers them."""
    head = name[: name.rfind("/") + 1]  # A model of several heads has `HEAD/classes`.
    for listing in _CLASS_OUTPUTS:
        listed = np.asarray(outputs.get(head + listing, ()))
        if listed.shape[1:] == (count,) and (listed == listed[0]).all():
            names = listed[0].tolist()
            return [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names]
    return list(map(str, range(count)))


def _of_classes(output: str, classes: Sequence[str], positive: int = 1) -> Target:
    return Target(output, positive if len(classes) == 2 else None, classes)


def _each_value(output: str, classes: Sequence[str]) -> dict[str, Target]:
    return {f"{output}:{name}": Target(output, i, classes) for i, name in enumerate(classes)}


def _choose(choices: Mapping[str, Target], default: str | None, wanted: str | None) -> Target:
    """`wanted` is one of the `choices`, or a class of the default output."""
    for name in (wanted, f"{default}:{wanted}") if wanted else (default,):
        if name and name in choices:
            return choices[name]
    names = sorted(choices, key=lambda name: ":" in name)
    listed = ", ".join(names[:_MAX_LISTED]) + (", ..." if names[_MAX_LISTED:] else "")
    if not names:
        raise JobError("The signature has no output of numbers. Choose another with --signature.")
    problem = f"There is no output {wanted!r} of one value." if wanted else "Which output?"
    raise JobError(f"{problem} Choose with --output: {listed}. The file to write goes after -o.")


def choose_target(outputs: Outputs, wanted: str | None = None) -> Target:
    """Returns the target that `wanted` names, or else the only sensible one.

    That is an output with a usual name, or the only one of floats. If it holds the probabilities of
    two classes, it is the second's. Of more classes, it is that of each row's likeliest.

    Args:
        outputs: The model's outputs for a few rows.
        wanted: `OUTPUT`, `OUTPUT:CLASS` or `CLASS`. A class with no name is its index.

    Example:
        choose_target(predictor(rows), "logits:2")
    """
    choices, floats = {}, []
    for name, values in sorted(outputs.items()):
        if values.dtype.kind not in "fiub" or not values.size:
            continue
        floats += [name] if values.dtype.kind == "f" else []
        values = values.reshape(len(values), -1)
        if values.shape[1] == 1:
            choices[name] = Target(name)
            continue
        classes = _class_names(outputs, name, values.shape[1])
        known = values[np.isfinite(values).all(1)]
        if known.size and known.min() >= 0 and np.allclose(known.sum(1), 1, atol=0.01):
            choices[name] = _of_classes(name, classes)
        choices |= _each_value(name, classes)
    usual = [name for name in _USUAL_OUTPUTS if name in floats]
    # Beside another task's output, a usual name does not say which of them is meant.
    is_one_task = set(floats) <= {*_USUAL_OUTPUTS, "logits"}
    default = usual[0] if usual and is_one_task else floats[0] if len(floats) == 1 else None
    return _choose(choices, default, wanted)


def choose_job_target(spec: OutputSpec, positive: str | None, wanted: str | None) -> Target:
    """Like `choose_target`, for a job's export. A column of `estrata predict` is a name too."""
    if spec.classes:
        name, index = "probabilities", spec.classes.index(positive) if positive else 1
        values = _each_value(name, spec.classes)
        choices = {name: _of_classes(name, spec.classes, index)} | values
        columns = dict(zip(spec.schema.names[1:], values.values(), strict=True))
    else:
        name, choices = "prediction", {}
        for output in (name, *map(quantile_name, spec.quantiles)):
            choices |= (
                _each_value(output, spec.labels) if spec.labels[1:] else {output: Target(output)}
            )
        columns = dict(zip(spec.schema.names, choices.values(), strict=True))
    return columns[wanted] if wanted in columns else _choose(choices, name, wanted)
