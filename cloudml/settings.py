"""The `cloud` section of a job file."""

import re
import shlex
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from estrata.errors import CloudError
from estrata.validation import FrozenModel, Names

_ShellWords = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)
]
_SET_BY_THE_PLATFORM = re.compile(
    r"TF_CONFIG|CLUSTER_SPEC|CLOUD_ML_TRIAL_ID|AIP_(MODEL|CHECKPOINT|TENSORBOARD_LOG)_DIR"
)


class _Settings(FrozenModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class Machine(_Settings):
    type: str = "n1-standard-4"
    accelerator: str | None = None
    accelerator_count: PositiveInt = 1


class Parameter(_Settings):
    """A hyperparameter to tune: a range, or a list of values."""

    min: float | None = None
    max: float | None = None
    scale: Literal["linear", "log", "reverse_log"] = "linear"
    integer: bool = False
    values: tuple[str, ...] = ()

    @pydantic.model_validator(mode="after")
    def _range_or_values(self) -> "Parameter":
        has_range = self.min is not None and self.max is not None and self.min < self.max
        if has_range == bool(self.values):
            raise ValueError("give either values, or a min below a max")
        if has_range and self.scale != "linear" and (self.min or 0) <= 0:
            raise ValueError("a log scale needs a min above 0")
        return self


class Tuning(_Settings):
    metric: str
    goal: Literal["minimize", "maximize"] | None = None
    max_trials: PositiveInt = 20
    parallel_trials: PositiveInt = 2
    algorithm: Literal["bayesian", "grid", "random"] = "bayesian"
    parameters: dict[str, Parameter] = Field(min_length=1)


class Cloud(_Settings):
    project: str | None = None
    region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")
    output: str | None = None
    image: str | None = None
    workers: NonNegativeInt = 0
    ps: NonNegativeInt = 0
    evaluator: bool = True
    machine: Machine = Machine()
    machines: dict[Literal["chief", "worker", "ps", "evaluator"], Machine] = {}
    service_account: str | None = None
    spot: bool = False
    timeout_hours: float | None = Field(default=None, gt=0)
    beam_options: tuple[str, ...] = ()
    tuning: Tuning | None = None
    package: Names = ()
    module: str | None = None
    args: _ShellWords = ()
    job_dir_flag: str = "--job-dir"  # "none" passes no job folder to the module.
    tf1: bool = False
    # Never written with the other settings, since it may hold a password.
    env: dict[str, str] = Field(default={}, exclude=True, repr=False)

    @pydantic.field_validator("module")
    @classmethod
    def _importable(cls, name: str | None) -> str | None:
        if name and (name.endswith(".py") or not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", name)):
            raise ValueError(f"give a module's name, such as trainer.task, not {name!r}")
        return name

    @pydantic.field_validator("job_dir_flag")
    @classmethod
    def _flag_or_none(cls, flag: str) -> str:
        if flag != "none" and not re.fullmatch(r"--?\w[\w.-]*", flag):
            raise ValueError(f"give a flag, such as --model-dir, or none, not {flag!r}")
        return flag

    @pydantic.field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not the name of an environment variable")
            if _SET_BY_THE_PLATFORM.fullmatch(name):
                raise ValueError(f"the platform sets {name} for each replica, so remove it")
        return env

    def split_args(self) -> tuple[str | None, tuple[str, ...]]:
        """Returns the value that `args` gives to `job_dir_flag`, and the other arguments."""
        wanted = self.job_dir_flag.replace("_", "-")
        for index, word in enumerate(self.args):
            flag, equals, value = word.partition("=")
            if flag.startswith("-") and flag.replace("_", "-") == wanted:
                before, after = self.args[:index], self.args[index + 1 :]
                if equals or not after:
                    return value, before + after
                return after[0], before + after[1:]
        return None, self.args

    @property
    def given_job_dir(self) -> str | None:
        return self.split_args()[0]

    def required(self, name: str) -> Any:
        if getattr(self, name) is None:
            raise CloudError(f"The job file needs cloud.{name}, or pass --set cloud.{name}=...")
        return getattr(self, name)

    def machine_for(self, role: str) -> Machine:
        """Returns `machines[role]`, else `machine`, whose GPUs only the chief and workers get."""
        common = self.machine
        if role not in ("chief", "worker"):
            common = common.model_copy(update={"accelerator": None})
        return next((machine for name, machine in self.machines.items() if name == role), common)

    @property
    def replicas(self) -> dict[str, int]:
        """The replicas per role. Order matters: Vertex AI assigns roles by pool position."""
        return {"chief": 1, "worker": self.workers, "ps": self.ps, "evaluator": int(self.evaluator)}
