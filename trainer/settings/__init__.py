"""The sections of a job file and their settings: validated and immutable."""

import datetime
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from cloudml.settings import Cloud
from estrata.columns.kinds import KINDS
from estrata.data.options import ReadOptions
from estrata.evaluation.regression import TWEEDIE_POWER, Regression
from estrata.prediction.outputs import quantile_name
from estrata.validation import FrozenModel, Names, one_of
from trainer.tasks import LOSSES, TASKS

TaskName = Annotated[str, AfterValidator(lambda name: one_of(TASKS, name))]
LossName = Annotated[str, AfterValidator(lambda name: one_of(LOSSES, name))]
Kind = Annotated[str, AfterValidator(lambda name: one_of(KINDS, name))]
Activation = Literal["relu", "tanh", "elu", "swish"]
_ONE_OR_MANY = BeforeValidator(lambda v: (v,) if isinstance(v, str | float | int) else v)


def _expect(description: str) -> pydantic.WrapValidator:
    """Gives a union one error message, in place of pydantic's one for each alternative."""

    def validate(given: Any, parse: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return parse(given)
        except pydantic.ValidationError:
            raise ValueError(f"it must be {description}; not {given!r}") from None

    return pydantic.WrapValidator(validate)


class SplitBy(FrozenModel):
    """The setting `data.split`. A job file writes a split with no column as `random`."""

    time: str | None = None
    group: str | None = None
    start: datetime.datetime | None = Field(default=None, alias="from")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _random_or_keys(cls, given: Any) -> Any:
        if given == "random":
            return {}
        if not isinstance(given, dict):
            raise ValueError(
                f"it must be random, {{time: COLUMN}} or {{group: COLUMN}}, not {given!r}"
            )
        return given

    @pydantic.field_validator("start", mode="before")
    @classmethod
    def _in_utc(cls, given: Any) -> datetime.datetime | None:
        if given is None:
            return None
        try:
            start = datetime.datetime.fromisoformat(str(given).replace("Z", "+00:00"))
        except ValueError:
            raise ValueError(f"it must be a date such as 2024-03-01, not {given!r}") from None
        if start.tzinfo:
            return start.astimezone(datetime.timezone.utc).replace(tzinfo=None)
        return start

    @pydantic.model_validator(mode="after")
    def _one_rule(self) -> "SplitBy":
        if self.time and self.group:
            raise ValueError("set time or group, not both")
        if self.start and not self.time:
            raise ValueError("from needs time, the column that it applies to")
        return self

    @pydantic.model_serializer
    def as_written(self) -> str | dict[str, str]:
        start = self.start.isoformat() if self.start else None
        keys = {"time": self.time, "group": self.group, "from": start}
        return {key: value for key, value in keys.items() if value} or "random"

    @property
    def column(self) -> str | None:
        return self.time or self.group


class Data(ReadOptions):
    train: Names = Field(min_length=1)
    label: Names = Field(min_length=1)
    eval: Names = ()
    eval_fraction: float = Field(default=0.2, gt=0, lt=1)
    split: SplitBy | None = None
    key: str | None = None
    weight: str | None = None
    positive: (
        Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int) else v)] | None
    ) = None
    features: Names = ()
    ignore: Names = ()
    kinds: dict[str, Kind] = {}
    shapes: dict[str, tuple[PositiveInt, ...]] = {}
    label_map: dict[str, str] = {}

    @pydantic.model_validator(mode="after")
    def _one_role_per_column(self) -> "Data":
        if self.key in ("prediction", "probabilities"):
            raise ValueError(f"the key {self.key!r} is also the name of an output; rename it")
        roles: dict[str, str] = {}
        named = {
            "label": self.label,
            "key": [self.key] if self.key else [],
            "weight": [self.weight] if self.weight else [],
            "features": self.features,
        }
        for role, names in {**named, "ignore": [n for n in self.ignore if n != self.key]}.items():
            for name in names:
                if name in roles:
                    raise ValueError(f"{name!r} is named in data.{roles[name]} and in data.{role}")
                roles[name] = role
        return self


Fraction = Annotated[float, Field(gt=0, le=1)]


class ThresholdTarget(FrozenModel):
    """The precision or recall that `eval.threshold` should reach."""

    precision: Fraction | None = None
    recall: Fraction | None = None

    @pydantic.model_validator(mode="after")
    def _one_target(self) -> "ThresholdTarget":
        if bool(self.precision) == bool(self.recall):
            raise ValueError("set precision or recall")
        return self


Threshold = Annotated[
    Literal["auto", "f1"] | Fraction | ThresholdTarget,
    _expect(
        "auto, f1, a probability, {precision: P} or {recall: R}, with each number over 0 and at "
        "most 1"
    ),
]


class Eval(FrozenModel):
    sample_size: int = Field(default=10_000, ge=10)
    slices: Names = ()
    group: str | None = None
    strata: Literal["loss", "label"] = "loss"
    stop_after: PositiveInt | None = None
    threshold: Threshold = "auto"
    final: Literal["auto", "full", "sample"] = "auto"

    @pydantic.model_validator(mode="after")
    def _scores_whole_groups(self) -> "Eval":
        if self.group and self.final == "sample":
            raise ValueError("group needs every row of each group, so final cannot be sample")
        return self


class Train(FrozenModel):
    batch_size: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    max_steps: PositiveInt | None = None
    learning_rate: PositiveFloat | None = None
    checkpoint_steps: PositiveInt | None = None
    steps_per_run: PositiveInt = 100

    @pydantic.model_validator(mode="after")
    def _one_length(self) -> "Train":
        if self.epochs and self.max_steps:
            raise ValueError("set epochs or max_steps, not both")
        return self


QuantileLevels = Annotated[
    tuple[Annotated[float, Field(gt=0, lt=1)], ...],
    _ONE_OR_MANY,
    AfterValidator(lambda levels: tuple(sorted(set(levels)))),
]
Members = Annotated[PositiveInt | Literal["folds"], _expect("folds, or a whole number from 1")]


class Model(FrozenModel):
    loss: LossName | None = None
    tweedie_power: float = Field(default=TWEEDIE_POWER, gt=1, lt=2)
    quantiles: QuantileLevels = ()
    hidden_units: Annotated[tuple[PositiveInt, ...], _ONE_OR_MANY] = (128, 64)
    activation: Activation = "relu"
    numbers: Literal["embedded", "standard", "minmax"] | None = None
    shortcut: bool | None = None
    members: Members | None = None
    embedding_size: PositiveInt | None = None
    lstm_units: PositiveInt = 32
    dropout: float | None = Field(default=None, ge=0, lt=1)
    weight_decay: float | None = Field(default=None, ge=0)
    warm_start: str | None = Field(default=None, min_length=1)
    model_fn: str | None = Field(default=None, pattern=r"^.+:\w+$")
    params: dict[str, Any] = {}

    @property
    def networks(self) -> int:
        """The number of networks that train on the same rows."""
        return self.members if isinstance(self.members, int) else 1

    @property
    def file(self) -> str | None:
        """The file that holds `model_fn`, or None if `model_fn` names a module."""
        source = (self.model_fn or "").rpartition(":")[0]
        return source if source.endswith(".py") else None


class Space(FrozenModel):
    """The search space. A pair is a range, [lowest, highest]; the other settings list choices."""

    layers: tuple[PositiveInt, PositiveInt] = (1, 3)
    width: tuple[PositiveInt, PositiveInt] = (8, 96)
    learning_rate: tuple[PositiveFloat, PositiveFloat] = (5e-4, 2e-2)
    activation: tuple[Activation, ...] = Field(default=("relu", "tanh", "swish"), min_length=1)
    batch_size: tuple[PositiveInt, ...] = Field(default=(64, 128, 256), min_length=1)

    @pydantic.field_validator("layers", "width", "learning_rate")
    @classmethod
    def _ascending(cls, bounds: tuple[float, float]) -> tuple[float, float]:
        if bounds[0] > bounds[1]:
            raise ValueError("the lower bound comes first")
        return bounds


class Search(FrozenModel):
    partition: Names = ()
    coordinates: tuple[str, str] | None = None
    time: str | None = None
    split_date: datetime.date | None = None
    validation: Literal["years", "random"] | None = None
    scaling: Literal["standard", "minmax"] = "standard"
    trials: PositiveInt = 20
    space: Space = Space()

    @pydantic.model_validator(mode="after")
    def _time_is_named(self) -> "Search":
        if (self.split_date or self.validation == "years") and not self.time:
            raise ValueError("split_date and validation by years need search.time")
        return self


class Tracking(FrozenModel):
    mlflow: str
    experiment: str | None = None


class Job(FrozenModel):
    task: TaskName | None = None
    data: Data
    eval: Eval = Eval()
    train: Train = Train()
    model: Model = Model()
    cloud: Cloud = Cloud()
    search: Search = Search()
    tracking: Tracking | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)

    def updated(self, **sections: Mapping[str, Any]) -> "Job":
        """Returns a copy with some settings replaced, unchecked, as in `model={"members": 1}`."""
        copies = {
            name: getattr(self, name).model_copy(update=new) for name, new in sections.items()
        }
        return self.model_copy(update=copies)

    @property
    def stated_task(self) -> str | None:
        """The task, if the job states it. Setting a loss or quantiles implies regression."""
        return Regression.kind if self.model.loss or self.model.quantiles else self.task

    @pydantic.model_validator(mode="after")
    def _outputs_match_task(self) -> "Job":
        if self.task not in (None, self.stated_task):
            setting = "model.loss" if self.model.loss else "model.quantiles"
            raise ValueError(f"{setting} is for {self.stated_task}, but the task is {self.task}")
        if self.data.key in [quantile_name(level) for level in self.model.quantiles]:
            raise ValueError(f"the key {self.data.key!r} is also the name of an output; rename it")
        if self.task and len(self.data.label) > TASKS[self.task].max_labels:
            raise ValueError(f"{self.task} takes one column in data.label")
        return self
