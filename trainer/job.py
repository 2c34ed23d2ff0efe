"""The job file: validated, immutable, and with its paths resolved."""

import codecs
import datetime
import functools
import os
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt

from cloudml.settings import Cloud
from estrata import storage
from trainer.basics import Section, one_of
from trainer.errors import JobError, suggest
from trainer.job_text import as_text, override, settings_in
from trainer.kinds import KINDS
from trainer.tasks import LOSSES, TASKS
from trainer.tasks.quantiles import output_name
from trainer.tasks.regression import Regression
from trainer.tasks.task import TWEEDIE_POWER

TaskName = Annotated[str, AfterValidator(lambda name: one_of(TASKS, name))]
LossName = Annotated[str, AfterValidator(lambda name: one_of(LOSSES, name))]
Kind = Annotated[str, AfterValidator(lambda name: one_of(KINDS, name))]
Activation = Literal["relu", "tanh", "elu", "swish"]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]


class ReadOptions(Section):
    """How to read a file, where the file itself leaves doubt."""

    columns: Names = ()
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    missing: Names = ()

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError(f"{name!r} is not a known encoding") from None


class SplitBy(Section):
    """`data.split`. With no column it is written as `random`."""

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
        return (
            start.astimezone(datetime.timezone.utc).replace(tzinfo=None) if start.tzinfo else start
        )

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


Share = Annotated[float, Field(gt=0, le=1)]


class Target(Section):
    precision: Share | None = None
    recall: Share | None = None

    @pydantic.model_validator(mode="after")
    def _one_target(self) -> "Target":
        if bool(self.precision) == bool(self.recall):
            raise ValueError("set precision or recall")
        return self


def _a_threshold(given: Any, parse: pydantic.ValidatorFunctionWrapHandler) -> Any:
    try:
        return parse(given)
    except pydantic.ValidationError:
        raise ValueError(
            "it must be auto, f1, a probability, {precision: P} or {recall: R}, with each number "
            f"over 0 and at most 1; not {given!r}"
        ) from None


Threshold = Annotated[Literal["auto", "f1"] | Share | Target, pydantic.WrapValidator(_a_threshold)]


class Eval(Section):
    sample_size: int = Field(default=10_000, ge=10)
    slices: Names = ()
    strata: Literal["loss", "label"] = "loss"
    stop_after: PositiveInt | None = None
    threshold: Threshold = "auto"
    final: Literal["auto", "full", "sample"] = "auto"


class Train(Section):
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


Levels = Annotated[
    tuple[Annotated[float, Field(gt=0, lt=1)], ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str | float | int) else v),
    AfterValidator(lambda levels: tuple(sorted(set(levels)))),
]


def _a_count_or_folds(given: Any, parse: pydantic.ValidatorFunctionWrapHandler) -> Any:
    try:
        return parse(given)
    except pydantic.ValidationError:
        raise ValueError(f"it must be folds, or a whole number from 1; not {given!r}") from None


Members = Annotated[PositiveInt | Literal["folds"], pydantic.WrapValidator(_a_count_or_folds)]


class Model(Section):
    loss: LossName | None = None
    tweedie_power: float = Field(default=TWEEDIE_POWER, gt=1, lt=2)
    quantiles: Levels = ()
    hidden_units: Annotated[
        tuple[PositiveInt, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str | int) else v)
    ] = (128, 64)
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
        """How many learn from the same rows."""
        return self.members if isinstance(self.members, int) else 1

    @property
    def file(self) -> str | None:
        """The file of `model_fn`, unless that names a module."""
        source = (self.model_fn or "").rpartition(":")[0]
        return source if source.endswith(".py") else None


class Space(Section):
    """Ranges are [lowest, highest]; lists are choices."""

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


class Search(Section):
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


class Tracking(Section):
    mlflow: str
    experiment: str | None = None


class Job(Section):
    task: TaskName | None = None
    data: Data
    eval: Eval = Eval()
    train: Train = Train()
    model: Model = Model()
    cloud: Cloud = Cloud()
    search: Search = Search()
    tracking: Tracking | None = None
    seed: int = Field(default=0, ge=0, lt=2**31)

    @property
    def stated_task(self) -> str | None:
        """Counts from 0 up would pass for classes, but a loss or a quantile says what they are."""
        return Regression.name if self.model.loss or self.model.quantiles else self.task

    @pydantic.model_validator(mode="after")
    def _outputs_suit(self) -> "Job":
        if self.task not in (None, self.stated_task):
            setting = "model.loss" if self.model.loss else "model.quantiles"
            raise ValueError(f"{setting} is for {self.stated_task}, but the task is {self.task}")
        if self.data.key in [output_name(level) for level in self.model.quantiles]:
            raise ValueError(f"the key {self.data.key!r} is also the name of an output; rename it")
        return self

    @pydantic.model_validator(mode="after")
    def _one_class_column(self) -> "Job":
        if self.task and len(self.data.label) > TASKS[self.task].most_labels:
            raise ValueError(f"{self.task} takes one column in data.label")
        return self


def _keys(section: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for inner in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                keys += _keys(inner, f"{prefix}{name}.")
    return keys


def _explain(problem: Any) -> str:
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        section, _, key = where.rpartition(".")
        known = _keys(Job)
        if elsewhere := [name for name in known if name.rpartition(".")[2] == key]:
            return f"unknown key {where!r}. Did you mean {elsewhere[0]!r}?"
        siblings = [name.rpartition(".")[2] for name in known if name.rpartition(".")[0] == section]
        return f"unknown key {where!r}. {suggest(key, siblings, 'keys there')}"
    if problem["type"] == "missing":
        return f"{where} is required."
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}.".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{where} must hold keys and values, not {problem['input']!r}."
    return f"{where}: {problem['msg'].lower()}, not {problem['input']!r}."


def validate(settings: dict[str, Any], source: str = "job") -> Job:
    try:
        return Job.model_validate(settings)
    except pydantic.ValidationError as error:
        # A misspelt key also makes the right one missing; the suggestion says more.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JobError(f"{source}: {_explain(problems[0])}") from None


def read_settings(path: str) -> dict[str, Any]:
    """A job file's settings as they are written."""
    if not storage.exists(path) or storage.is_folder(path):
        raise JobError(f"No such job file: {path}. `estrata init DATA --label COLUMN` writes one.")
    settings = settings_in(storage.read_bytes(path), path)
    if not isinstance(settings, dict):
        raise JobError(f"{path} is not a job file: it needs at least data.train and data.label.")
    return settings


def _resolve(job_file: str, relative: str) -> str:
    folder = os.path.dirname(storage.absolute(job_file))
    if storage.is_remote(relative):
        storage.require_reachable(relative)
        return relative
    if storage.is_remote(folder) and not os.path.isabs(relative):
        scheme, _, inside = os.path.join(folder, relative).partition("://")
        return f"{scheme}://{os.path.normpath(inside)}"
    return storage.absolute(os.path.join(folder, os.path.expanduser(relative)))


def load_job(path: str, overrides: Sequence[str] = ()) -> Job:
    """Reads a job file, applies `section.key=value` overrides, and makes its paths absolute."""
    settings = read_settings(path)
    for assignment in overrides:
        override(settings, assignment)
    if "data" not in settings and "module" in (settings.get("cloud") or ()):
        raise JobError(
            f"{path} has no data section: it is for `estrata cloud`. To run cloud.module here, "
            "use `estrata launch -- python -m MODULE`."
        )
    job = validate(settings, path)
    resolve = functools.partial(_resolve, path)
    paths = {name: tuple(map(resolve, getattr(job.data, name))) for name in ("train", "eval")}
    model = job.model
    if model.model_fn and model.file:
        model = model.model_copy(update={"model_fn": resolve(model.model_fn)})
    if model.warm_start:
        model = model.model_copy(update={"warm_start": resolve(model.warm_start)})
    return job.model_copy(update={"data": job.data.model_copy(update=paths), "model": model})


def dump_job(job: Job) -> str:
    return as_text(job.model_dump(mode="json", exclude_defaults=True))


def setting_named(name: str) -> str:
    """The full name of a setting, given that or its last part, as tuning parameters spell it."""
    name = name.replace("-", "_")
    keys = [key for key in _keys(Job) if not key.startswith(("cloud", "search"))]
    if name in keys or name.startswith("model.params."):
        return name
    if len(matches := [key for key in keys if key.endswith(f".{name}")]) == 1:
        return matches[0]
    raise JobError(f"{name!r} is not a setting. {suggest(name, keys, 'settings')}")


def load_cloud(path: str, overrides: Sequence[str] = ()) -> Cloud:
    """The `cloud` section alone, which is all that a job needs to run the user's own module."""
    written = read_settings(path)
    for assignment in overrides:
        override(written, assignment)
    settings = {}
    if "trainingInput" not in written:  # Any other unknown section is a misspelt one.
        settings = {name: value for name, value in written.items() if name not in Job.model_fields}
    settings |= {"data": {"train": "-", "label": "-"}, "cloud": written.get("cloud", {})}
    cloud = validate(settings, path).cloud
    if not cloud.package:
        return cloud
    return cloud.model_copy(update={"package": tuple(_resolve(path, p) for p in cloud.package)})
