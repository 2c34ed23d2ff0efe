"""A job folder's prepared data, and the manifest that records its sources and settings."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import pyarrow as pa
import pydantic

from estrata import storage
from estrata.columns.statistics import Statistics
from estrata.data.arrow_files import read_parquet
from estrata.data.reserved import ROW_ID, STRATUM
from estrata.errors import JobError
from estrata.evaluation.config import EvalConfig
from estrata.sampling.strata import Stratum
from estrata.validation import FrozenModel
from trainer.data.schema import Schema

FORMAT = 1


class SourceFile(FrozenModel):
    """An input file, as it was when the data was prepared."""

    path: str
    size: int
    modified_ns: int
    digest: str | None


class RowCounts(FrozenModel):
    train: int
    eval: int
    sample: int
    unlabelled: int
    validation: int  # Included in `train`. Used to choose a checkpoint, never for gradients.


def _read_stratum(stored: Any) -> Any:
    try:
        return Stratum.from_json(stored) if isinstance(stored, dict) else stored
    except (KeyError, TypeError):
        raise ValueError("it is not a stratum") from None


class SplitRule(FrozenModel):
    """How the rows were split: by `time` if set, else by `group` if set, else at random."""

    time: str | None = None
    group: str | None = None  # With `time`, this only says which rows are correlated.
    # The earliest held-out time, or the highest held-out hash, from 0 to 1. None with `data.eval`.
    cut: float | None = None
    start: str | None = None  # A time split's `cut`, as text.
    seed: int = 0
    repeats_are_natural: bool = False  # Equal rows are separate observations, and not copies.
    common_rows: tuple[int, ...] = ()  # Hashes of very common rows, which never count as copies.
    notes: tuple[str, ...] = ()

    @property
    def column(self) -> str | None:
        return self.time or self.group

    @property
    def rule(self) -> str:
        if self.time:
            return "time"
        return "group" if self.group else "random"

    @property
    def setting(self) -> str | dict[str, str]:
        """The value of `data.split` that gives this rule."""
        return {self.rule: self.column} if self.column else "random"

    @property
    def description(self) -> str:
        if self.time:
            rows = f"the latest by {self.time!r}" + (f", from {self.start}" if self.start else "")
        elif self.group:
            rows = f"whole groups of {self.group!r}"
        elif self.repeats_are_natural:
            rows = "chosen at random"
        else:
            rows = "chosen at random, with any copies of a row on one side"
        if self.cut is None:
            opening = f"Evaluation rows are those of data.eval; validation rows are {rows}."
        else:
            opening = f"Held-out rows are {rows}."
        return " ".join([opening, *self.notes])


class WarmStartRecord(FrozenModel):
    folder: str
    digest: str  # A digest of the earlier run's weights.
    global_step: int
    weight_decay: float
    has_folds: bool
    # The split and the training files of that run, and of any that it continued in turn.
    ancestors: tuple[dict[str, Any], ...]
    learnt_rows: int = 0  # Rows that the earlier run trained on, left out of the new shards.
    positive: str | None = None
    # The first ancestor's vocabulary sizes. None in folders of 0.2.0, which lack them.
    first_id_counts: tuple[int, ...] | None = None


class Manifest(FrozenModel):
    """The contents of `prepared/manifest.json`. Its field names are a stored format."""

    format: int = FORMAT
    settings: dict[str, Any]
    sources: dict[str, tuple[SourceFile, ...]]
    table: Schema
    statistics: Statistics
    rows: RowCounts
    shard_rows: int
    eval_files: int
    design: dict[str, Any]  # The fields of LossStrata, so that the sample can be drawn again.
    strata: tuple[Annotated[Stratum, pydantic.BeforeValidator(_read_stratum)], ...]
    split: SplitRule | None = None  # None in folders of 0.1.0, which were split by a shuffle.
    slice_edges: dict[str, tuple[float, ...]] = {}  # The bin edges of numeric slice columns.
    group: str | None = None  # The column of `eval.group`.
    start: WarmStartRecord | None = None

    @property
    def gradient_rows(self) -> int:
        """The number of rows in the training shards, which excludes the validation rows."""
        learnt = self.start.learnt_rows if self.start else 0
        return self.rows.train - self.rows.validation - learnt

    def with_positive(self, named: str | None) -> "Manifest":
        """Sets the positive class. If none is named, a warm start keeps the earlier run's."""
        if named is None and self.start:
            named = self.start.positive
        class_rows = self.statistics.class_rows or self.statistics.label_mean
        return self.model_copy(update={"table": self.table.with_positive(named, class_rows)})

    def eval_config(self, slices: Sequence[str] = (), threshold: float | None = None) -> EvalConfig:
        """Returns the configuration for evaluating the job's exports at this `threshold`."""
        schema = self.table.model_copy(update={"threshold": threshold})
        baseline = self.statistics.baseline + self.statistics.label_quantiles
        task = dataclasses.replace(schema.eval_task, baseline=baseline)
        weight = schema.weight.name if schema.weight else None
        return EvalConfig([task], slices, weight, self.group, bin_edges=self.slice_edges)

    @property
    def stated_split(self) -> dict[str, Any]:
        """The `split` field of `result.json`."""
        split = self.split or SplitRule(
            cut=None if self.sources["eval"] else 0.0, repeats_are_natural=True
        )
        stated = {"rule": split.rule, "column": split.column, "from": split.start}
        return stated | {"description": split.description}


Record = TypeVar("Record", bound=FrozenModel)


def reject_newer(stored: Any, where: str) -> None:
    number = stored.get("format") if isinstance(stored, dict) else None
    if isinstance(number, int) and number > FORMAT:
        raise JobError(f"{where} was written by a newer estrata; upgrade to read it.")


def read_stored(kind: type[Record], path: str, remedy: str) -> Record | None:
    """Reads a JSON file as `kind`. Returns None if it is absent or half written."""
    if (stored := storage.read_json(path)) is None:
        return None
    reject_newer(stored, os.path.dirname(path))
    try:
        return kind.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "top level"
        raise JobError(
            f"{path} is damaged, or is not estrata's ({field}: {problem['msg'].lower()}). {remedy}"
        ) from None


class Prepared:
    """The files under `DIR/prepared`: their paths, and how to read them."""

    def __init__(self, job_dir: str) -> None:
        self.folder = os.path.join(job_dir, "prepared")
        self.manifest_path = os.path.join(self.folder, "manifest.json")
        self.profile_path = os.path.join(self.folder, "profile.json")
        self.vocabularies = os.path.join(self.folder, "vocabularies")
        self.scratch = os.path.join(self.folder, "scratch")

    def shard(self, index: int) -> str:
        """Returns a training shard's path. Index -1 gives the file of validation rows."""
        return os.path.join(
            self.folder, "train", "validation.bin" if index < 0 else f"shard-{index:05d}.bin"
        )

    def start(self, name: str) -> str:
        """Returns the path of a file that a warm start took from the earlier run."""
        return os.path.join(self.folder, "start", name)

    def eval_file(self, index: int) -> str:
        return os.path.join(self.folder, "eval", f"part-{index:05d}.parquet")

    def sample_path(self, final: bool = False) -> str:
        """Returns the sample's path. With `eval.stop_after`, final metrics use a second sample."""
        second = os.path.join(self.folder, "sample-final.parquet")
        if final and self.require_manifest().settings.get("eval.stop_after is set"):
            return second
        return os.path.join(self.folder, "sample.parquet")

    def read_sample(self, final: bool = False) -> pa.Table:
        """Reads the sample's rows, with each one's stratum and weight."""
        return read_parquet(self.sample_path(final))

    def read_eval_file(self, manifest: Manifest, index: int) -> pa.Table:
        """Reads one file of evaluation rows, with only the columns that scoring needs."""
        # Intervals group rows by the split's units, or by row number in a folder with no split.
        unused = [STRATUM, ROW_ID] if manifest.split else [STRATUM]
        return read_parquet(self.eval_file(index), unused, list(manifest.table.categorical_text))

    def manifest(self) -> Manifest | None:
        remedy = "Move it away, and run the job again with --restart."
        manifest = read_stored(Manifest, self.manifest_path, remedy)
        if manifest:
            manifest.statistics.find_files_in(self.vocabularies)
        # Backward compatibility: 0.1.0 stored no positive class, so fill in the default.
        return manifest and manifest.with_positive(manifest.table.positive)

    def require_manifest(self) -> Manifest:
        if (manifest := self.manifest()) is None:
            if storage.exists(self.manifest_path):
                raise JobError(
                    f"{self.manifest_path} is damaged. Move it away, and run the job again with "
                    "--restart."
                )
            raise JobError(
                f"{os.path.dirname(self.folder)} holds no prepared job. Run `estrata run` with "
                "this --job-dir first."
            )
        return manifest
