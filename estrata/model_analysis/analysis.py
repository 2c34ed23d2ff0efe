"""Evaluates a SavedModel on labelled files or on a sample."""

import contextlib
import dataclasses
import functools
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.data import pipelines, runner
from estrata.data.files.discovery import find_files
from estrata.data.files.remote import prefetch_file_heads, size_of
from estrata.data.pipeline_progress import ProgressReporter, show_progress
from estrata.data.reserved import CLUSTER, STRATUM, WEIGHT
from estrata.errors import DataError, JobError
from estrata.evaluation.config import EvalConfig
from estrata.evaluation.evaluate import Evaluation, evaluate
from estrata.evaluation.full import FullPass
from estrata.evaluation.scored_rows import AGAINST, MODEL
from estrata.model_analysis.first_rows import first_rows
from estrata.model_analysis.outputs import TASK_KINDS
from estrata.model_analysis.scoring import Scorer, column_types, complete_config
from estrata.model_analysis.tasks import LabelledModel, infer_tasks, open_model, split_label
from estrata.prediction.input_files import InputBatch, InputFiles, SignatureFiles
from estrata.prediction.pieces import Piece, read_piece
from estrata.prediction.saved_model_predictor import SavedModelPredictor
from estrata.sampling.stored import StoredSample

Warn = Callable[[str], None]
_RESULT_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class AnalysisOptions:
    """What to measure. `estrata.evaluate` describes the fields."""

    labels: Sequence[str] = ()
    slices: Sequence[str | tuple[str, ...]] = ()
    group: str | None = None
    weight: str | None = None
    signature: str | None = None
    task: str | None = None
    label_map: Mapping[str, str] = dataclasses.field(default_factory=dict)
    read_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    beam_arguments: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.task not in (None, *TASK_KINDS):
            raise JobError(f"The task is classification or regression, not {self.task!r}.")
        if any(not each or not all(each) for each in (*self.slices, *self.labels)):
            raise JobError("A label or a slice has no column's name.")

    @property
    def label_columns(self) -> list[str]:
        return [split_label(label)[0] for label in self.labels]

    @property
    def columns(self) -> list[str]:
        crossed = [(each,) if isinstance(each, str) else each for each in self.slices]
        others = [*(name for names in crossed for name in names), self.group, self.weight]
        return list(dict.fromkeys([*self.label_columns, *filter(None, others)]))


def read_tasks(
    predictor: SavedModelPredictor,
    paths: Sequence[str],
    options: AnalysisOptions,
    warn: Warn,
) -> tuple[LabelledModel, InputFiles, InputBatch]:
    """Infers the tasks from the files' first rows. Also returns those, and the files' reader."""
    strict = files = predictor.input_files(options.read_options, options.columns)
    if isinstance(files, SignatureFiles):  # No record of a file may have a rare label.
        files = dataclasses.replace(files, needs_other_features=False)
    files.open_all(paths[:1], warn)
    try:
        first = first_rows(files, paths, options.label_columns, options.columns)
    except DataError:
        next(strict.read_split(strict.open(paths[0])), None)  # Its error lists the features.
        raise
    model = first.predict(
        lambda rows: infer_tasks(predictor, rows, options.labels, options.task, options.label_map)
    )
    return model, files, first


def _options_for_other(options: AnalysisOptions, other: SavedModelPredictor) -> AnalysisOptions:
    """Keeps the labels alone. An output that the other model lacks is left for it to find."""
    names = other.signature.outputs
    labels = [
        f"{column}={output}" if output and any(name in output for name in names) else column
        for column, output in map(split_label, options.labels)
    ]
    return dataclasses.replace(options, labels=labels, slices=(), group=None, weight=None)


def _scorer(
    predictor: SavedModelPredictor,
    other: SavedModelPredictor | None,
    paths: Sequence[str],
    options: AnalysisOptions,
    warn: Warn,
) -> Scorer:
    model, files, first = read_tasks(predictor, paths, options, warn)
    against = None
    if other:
        old, old_files, _ = read_tasks(other, paths, _options_for_other(options, other), warn)
        model, old = model.align(old)
        against = old, old_files
    config = EvalConfig(model.tasks, options.slices, options.weight, options.group)
    return Scorer(config, column_types(config, first.rows), model, files, against)


def _score_piece(
    scorer: Scorer, full_pass: FullPass, reporter: ProgressReporter, piece: Piece
) -> runner.Pairs:
    def read(files: InputFiles) -> Iterator[InputBatch]:
        if files is scorer.files:
            return read_piece(files, piece, reporter)
        own = piece
        if isinstance(own, pipelines.FilePiece):
            own = own._replace(table=files.open(own.paths[0]))
        return read_piece(files, own, ProgressReporter(None))

    unlabelled: list[int] = []
    with runner.saving_errors(full_pass.scratch, piece.name):
        spills = full_pass.spill(piece.name, scorer.score(read, piece.first_id, unlabelled.append))
    if sum(unlabelled):
        name = f"{piece.name}_{sum(unlabelled)}"
        storage.write_bytes(os.path.join(full_pass.scratch, "unlabelled", name), b"")
    return spills


@contextlib.contextmanager
def _scratch(beam_arguments: Sequence[str]) -> Iterator[str]:
    parent = runner.temp_location(beam_arguments)
    if not parent:
        with tempfile.TemporaryDirectory(prefix="estrata-") as folder:
            yield folder
        return
    folder = os.path.join(storage.absolute(parent), f"estrata-{uuid.uuid4().hex}")
    try:
        yield folder
    finally:
        storage.discard(folder)


def _evaluate_files(
    scorer: Scorer, paths: Sequence[str], beam_arguments: Sequence[str]
) -> Evaluation:
    with (
        _scratch(beam_arguments) as scratch,
        show_progress("Evaluating", sum(map(size_of, paths)), scratch) as reporter,
    ):
        full_pass = FullPass(scorer.config, scratch, complete_config)
        score = functools.partial(_score_piece, scorer, full_pass, reporter)
        reader = pipelines.PieceReader(scorer.files.open, score, scratch, groups_small_files=True)
        source = pipelines.ReadTable(paths, piece_reader=reader)
        exact = full_pass.run(source, beam_arguments, pipelines.count_pieces(paths), paths)
        counts = storage.list_folder(os.path.join(scratch, "unlabelled"))
    if not exact and not counts:
        raise JobError(
            f"Beam's workers wrote nothing to {scratch}. Name a folder that they can reach, after "
            "--, as --temp_location."
        )
    if not exact:
        raise DataError(f"{paths[0]}: no row has a label in {', '.join(scorer.config.labels)}.")
    rows = exact.sample
    weights = np.full(len(rows), exact.figures["rows"]["eval"] / len(rows))
    rows = rows.append_column(WEIGHT, pa.array(weights))
    evaluation = evaluate(MODEL, rows, exact.config, exact_figures=exact.figures)
    evaluation.result["rows"]["unlabelled"] = sum(int(name.split("_")[-1]) for name in counts)
    return evaluation


def _read_whole(path: str, files: InputFiles) -> Iterator[InputBatch]:
    return files.read_split(files.open(path))


def _evaluate_sample(scorer: Scorer, sample: StoredSample) -> Evaluation:
    tables, config, first_id, unlabelled = [], scorer.config, 0, 0.0
    prefetch_file_heads(sample.filenames)
    for file in sample.files:
        left_out: list[int] = []
        read = functools.partial(_read_whole, file.path)
        for rows in scorer.score(read, first_id, left_out.append):
            rows = rows.append_column(STRATUM, pa.array(np.full(len(rows), file.stratum)))
            tables.append(rows.append_column(WEIGHT, pa.array(np.full(len(rows), file.weight))))
        first_id, unlabelled = first_id + file.rows, unlabelled + file.weight * sum(left_out)
    if not tables:
        raise DataError(f"{sample.folder}: no row has a label in {', '.join(config.labels)}.")
    rows = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
    if sample.group:
        rows = rows.append_column(CLUSTER, pa.array(config.units(rows)))
    against = AGAINST if scorer.against else None
    evaluation = evaluate(MODEL, rows, complete_config(config, rows), against=against)
    evaluation.result["rows"]["unlabelled"] = round(unlabelled)
    return evaluation


def _options_for_sample(
    options: AnalysisOptions, sample: StoredSample, warn: Warn
) -> AnalysisOptions:
    sample.check_data(warn)
    if options.beam_arguments:
        raise JobError(f"A sample is evaluated here, so {options.beam_arguments[0]} has no use.")
    if options.group not in (None, sample.group):
        raise JobError(
            f"The sample in {sample.folder} holds only parts of the groups of {options.group!r}, "
            f"so it cannot rank within them. Draw it with --group {options.group}."
        )
    return dataclasses.replace(options, group=sample.group)


def analyse(
    model: str,
    data: Sequence[str],
    options: AnalysisOptions,
    against: str | None = None,
    warn: Warn = warnings.warn,
) -> Evaluation:
    """Evaluates a SavedModel on every row of some files, or on a sample.

    Args:
        model: A SavedModel, a folder of versions, or a `model_dir`.
        data: Files, globs or folders, or a folder that `estrata sample` wrote.
        options: The labels, slices and the like.
        against: Another model, to compare with on the same rows.
        warn: Is given each warning, such as one about an absent feature.

    Example:
        analyse("models/fraud", ["eval-*"], AnalysisOptions(["fraud"])).result["metrics"]["auc"]
    """
    sample = StoredSample.find(data) if len(data) == 1 else None
    paths = sample.filenames if sample else [storage.absolute(p) for p in find_files(data)]
    if sample := sample or StoredSample.find(paths):
        options, paths = _options_for_sample(options, sample, warn), sample.filenames
    with contextlib.ExitStack() as stack:

        def opened(path: str) -> SavedModelPredictor:
            predictor = open_model(path, options.signature, options.labels)
            return stack.enter_context(contextlib.closing(predictor))

        predictor = opened(model)
        if not options.labels:
            if not predictor.schema:
                raise JobError("Name the label's column or feature, as in --label clicked.")
            options = dataclasses.replace(options, labels=[c.name for c in predictor.schema.labels])
        other = opened(against) if against else None
        scorer = _scorer(predictor, other, paths, options, warn)
        if sample:
            evaluation = _evaluate_sample(scorer, sample)
        else:
            evaluation = _evaluate_files(scorer, paths, options.beam_arguments)
    evaluation.result.update(
        format=_RESULT_FORMAT,
        export_dir=predictor.path,
        data=[sample.folder] if sample else list(map(str, paths)),
        predicted_by=scorer.model.predicted_by,
        **({"against": other.path} if other else {}),
    )
    return evaluation
