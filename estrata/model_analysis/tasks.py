"""Works out what a SavedModel predicts, and makes it a `Predictor` for those evaluation tasks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.errors import JobError, ModelError
from estrata.evaluation.classification import Binary, Classification, predicted_classes
from estrata.evaluation.regression import Poisson, Regression, Tweedie
from estrata.evaluation.task import Task
from estrata.model_analysis.labels import Label
from estrata.model_analysis.outputs import Binding, Scores, bind_labels
from estrata.prediction.outputs import quantile_name
from estrata.prediction.saved_model import DEFAULT_SIGNATURE, find_saved_model, read_record
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.types import Rows

_ALL_OUTPUTS = "predict"  # The signature in which an Estimator's heads give all their outputs.
_REGRESS = "tensorflow/serving/regress"
_JOB_CLASS_OUTPUT = "prediction"
_TRIAL_ROWS = 256


def split_label(label: str) -> tuple[str, str | None]:
    """Splits `COLUMN[=OUTPUT]`."""
    column, _, output = label.partition("=")
    return column, output or None


def open_model(
    path: str, signature: str | None = None, labels: Sequence[str] = ()
) -> SavedModelPredictor:
    """Opens the SavedModel at `path`, or in it, with the signature that has the labels' outputs.

    That is the default signature, unless it has only one of an Estimator's heads, or lacks an
    output that `labels` name.
    """
    predictor = SavedModelPredictor(storage.absolute(find_saved_model(path)), signature)
    if signature or predictor.schema or _ALL_OUTPUTS not in predictor.model.signatures:
        return predictor
    signatures = predictor.model.signatures
    every = signatures[_ALL_OUTPUTS].outputs
    usual = signatures[DEFAULT_SIGNATURE].outputs if DEFAULT_SIGNATURE in signatures else ()
    named = [Scores.parse(output).output for _, output in map(split_label, labels) if output]
    has_heads = any("/" in name for name in every)
    if has_heads or not usual or any(name in every and name not in usual for name in named):
        return predictor.with_signature(_ALL_OUTPUTS)
    return predictor


@dataclasses.dataclass(frozen=True)
class LabelledModel:
    """A model with a task for each label. As a `Predictor`, it gives the outputs that they read."""

    predictor: SavedModelPredictor
    bindings: Sequence[Binding]
    tasks: Sequence[Task]
    own_tasks: Sequence[Task]  # These differ from `tasks` once it is aligned with another model.

    @property
    def predicted_by(self) -> dict[str, str]:
        return {each.label.name: str(each.scores) for each in self.bindings}

    def with_labels(self, rows: Rows) -> Rows:
        """Returns `rows` with each task's label as class names or numbers, null if missing."""
        labels = {
            each.label.name: (
                each.label.class_names(rows, each.classes)
                if each.classes
                else each.label.numbers(rows)
            )
            for each in self.bindings
        }
        columns = dict(zip(rows.schema.names, rows.columns, strict=True)) | labels
        return pa.table(columns) if isinstance(rows, pa.Table) else pa.record_batch(columns)

    def __call__(self, rows: Rows) -> dict[str, np.ndarray]:
        outputs, scores = self.predictor(rows), {}
        for binding, task, own in zip(self.bindings, self.tasks, self.own_tasks, strict=True):
            values = binding.scores.read(outputs)
            if isinstance(task, Classification):
                values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
                if isinstance(task, Binary) and task.class_output:
                    decided = predicted_classes(own.scored(values[:, :1], values))
                    scores[task.class_output] = np.array(binding.classes, object)[decided]
                if binding.classes != task.classes:
                    values = values[:, list(map(binding.classes.index, task.classes))]
            elif isinstance(task, Regression):
                levels = set(map(quantile_name, task.quantiles)) & set(outputs)
                scores |= {name: outputs[name] for name in sorted(levels)}
            scores[str(task.output)] = values
        return scores

    def align(self, other: "LabelledModel") -> tuple["LabelledModel", "LabelledModel"]:
        """Gives both models this one's tasks, so that they can be compared.

        Each still decides between two classes by its own threshold.
        """
        ours, theirs = ([_describe(each) for each in model.bindings] for model in (self, other))
        if ours != theirs:
            raise ModelError(
                f"{other.predictor.path} predicts {'; '.join(theirs)}, but {self.predictor.path} "
                f"predicts {'; '.join(ours)}."
            )
        tasks = [
            dataclasses.replace(task, class_output=_JOB_CLASS_OUTPUT)
            if isinstance(task, Binary) and isinstance(old, Binary) and old.class_output
            else task
            for task, old in zip(self.tasks, other.tasks, strict=True)
        ]
        return dataclasses.replace(self, tasks=tasks), dataclasses.replace(other, tasks=tasks)


def _describe(binding: Binding) -> str:
    what = f"one of {sorted(binding.classes)}" if binding.classes else "a number"
    return f"{binding.label.name!r} as {what}"


def _task(binding: Binding) -> Task:
    label, output = binding.label.name, str(binding.scores)
    if len(binding.classes) == 2:
        return Binary(label, output, classes=binding.classes)
    if binding.classes:
        return Classification(label, output, classes=binding.classes)
    return Regression(label, output)


def _job_task(binding: Binding, schema: Mapping[str, Any]) -> Task:
    """Adds what a job recorded in its export: the positive class, threshold, loss and quantiles."""
    task = _task(binding)
    if isinstance(task, Binary):
        rule: dict[str, Any] = {name: schema.get(name) for name in ("positive", "threshold")}
        return dataclasses.replace(task, class_output=_JOB_CLASS_OUTPUT, **rule)
    if binding.classes:
        return task
    quantiles = tuple(schema.get("quantiles", ())) if len(schema["labels"]) == 1 else ()
    if schema.get("loss") == "tweedie":
        return Tweedie(task.label, task.output, quantiles=quantiles, power=schema["tweedie_power"])
    kind = Poisson if schema.get("loss") == "poisson" else Regression
    return kind(task.label, task.output, quantiles=quantiles)


def _job_bindings(labels: Sequence[Label], schema: Mapping[str, Any]) -> list[Binding]:
    names, classes = [each["name"] for each in schema["labels"]], tuple(schema.get("classes", ()))
    if len(names) == len(labels) == 1:  # The column may have been renamed.
        return [Binding(labels[0], Scores("probabilities" if classes else "prediction"), classes)]
    for label in labels:
        if label.column not in names:
            raise JobError(f"The model predicts {names}, not {label.column!r}.")
    return [Binding(label, Scores("prediction", names.index(label.column))) for label in labels]


def infer_tasks(
    predictor: SavedModelPredictor,
    rows: Rows,
    labels: Sequence[str],
    kind: str | None = None,
    label_map: Mapping[str, str] | None = None,
) -> LabelledModel:
    """Finds each label's task, and the output that predicts it.

    Args:
        predictor: What `open_model` returned.
        rows: A batch of the model's inputs, with the labels' columns.
        labels: Each is `COLUMN`, or `COLUMN=OUTPUT` to name its output. OUTPUT may also be
            `NAME[2]`, `sigmoid(NAME)` or `softmax(NAME)`.
        kind: The kind of every task. By default, a label holds classes if all its values are
            classes of the output.
        label_map: Replaces values of the labels.

    Example:
        model = infer_tasks(open_model("models/fraud"), rows, ["fraud"])
        evaluate(model, model.with_labels(rows), EvalConfig(model.tasks))
    """
    wanted = [(Label(column, label_map or {}), out) for column, out in map(split_label, labels)]
    if len({label.column for label, _ in wanted}) < len(wanted):
        raise JobError(f"Name each label once, not as in {list(labels)}.")
    if predictor.schema:
        schema = (read_record(predictor.path) or {})["schema"]
        bindings = _job_bindings([label for label, _ in wanted], schema)
        tasks = [_job_task(binding, schema) for binding in bindings]
    else:
        if predictor.signature.method_name == _REGRESS and _is_regressor(predictor):
            kind = kind or "regression"
        bindings = bind_labels(wanted, rows, predictor(rows[:_TRIAL_ROWS]), kind)
        tasks = list(map(_task, bindings))
        predictor = predictor.with_outputs(sorted({each.scores.output for each in bindings}))
    return LabelledModel(predictor, bindings, tasks, tasks)


def _is_regressor(predictor: SavedModelPredictor) -> bool:
    """A binary classifier also has a signature that regresses, beside one that classifies."""
    methods = {signature.method_name for signature in predictor.model.signatures.values()}
    return "tensorflow/serving/classify" not in methods
