"""Draws a stratified sample of files' records, and writes them unchanged.

The files are parsed once. The few columns that the strata need, and each record's place, wait in
Arrow files while the strata are fitted. Then only the drawn records are fetched.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.columns.arrow import match_names
from estrata.columns.column import NUMBERS
from estrata.data import pipelines, runner
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.data.files import formats
from estrata.data.files.copyable import Copyable
from estrata.data.files.discovery import find_files, open_copyable
from estrata.data.files.formats import Split
from estrata.data.files.remote import for_each_file
from estrata.data.files.small_files import bundles
from estrata.data.options import ReadOptions
from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.data.scratch import with_scratch
from estrata.errors import DataError, JobError, suggest
from estrata.sampling import columns, layout, staleness
from estrata.sampling.column_strata import ColumnStrata
from estrata.sampling.columns import Reading
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import SampleFile, drawn_strata
from estrata.sampling.survey_strata import SurveyStrata
from estrata.sampling.transform import StratifiedSample

_LENGTH, _ORDER = "__length__", "__order__"
_PLACE_BITS = 42  # A row's id is its file's number, and then its place in the file.
_FIRST_ROWS = 5000
_SURVEY_ROWS = 200_000
_SURVEY_CELLS = 4_000_000
_MOST_FEATURES = 200
_Piece = tuple[int, Copyable, Split]  # With its file's number.
Scheme = ColumnStrata | SurveyStrata


@dataclasses.dataclass(frozen=True)
class Request:
    size: int = 10_000
    by: Sequence[str] = ()
    label: str | None = None
    seed: int = 0
    options: ReadOptions = ReadOptions()

    @property
    def draw_seed(self) -> int:
        """The survey and the pilots take the next two, so that they have no say in the draw."""
        return 3 * self.seed


def _named(file: Copyable, name: str) -> str:
    if not file.stored_names:
        raise DataError(f"{file.path} holds no tf.Example features, so it has no {name!r}.")
    if not (found := match_names([name], file.stored_names)):
        raise DataError(
            f"{file.path} has no column {name!r}. {suggest(name, file.stored_names, 'columns')}"
        )
    return found[name]


def _readings(file: Copyable, request: Request) -> tuple[list[Reading], list[Reading]]:
    """For the label, if any, and each `by` column; and for the pilot's features."""
    label = [_named(file, request.label)] if request.label else []
    named = [*label, *dict.fromkeys(_named(file, name) for name in request.by)]
    found = next(file.locate(Split(), file.stored_names if label else named)).columns
    first = {name: values[:_FIRST_ROWS] for name, values in found.items()}
    readings = {
        name: columns.readings_of(name, values, request.options.missing)
        for name, values in first.items()
    }
    for name in named:
        if len(readings.get(name, [])) != 1:
            raise DataError(
                f"{file.path}: {name!r} does not hold one number or word a row, so it cannot "
                "make strata. Name another column."
            )
    column = readings[label[0]][0].column if label else None
    if column and column.form == NUMBERS and not column.is_amount:
        raise DataError(f"The label {label[0]!r} is a time. To stratify by it, use --by.")
    features = []
    for name in readings.keys() - label if label else []:
        features += [each for each in readings[name] if columns.is_worth_learning(each, first)]
    features.sort(key=lambda each: (each.place, each.source))
    return [readings[name][0] for name in named], features[:_MOST_FEATURES]


@dataclasses.dataclass(frozen=True)
class Drawing:
    """`first` is the first of the files that has a record."""

    paths: Sequence[str]
    folder: str
    request: Request
    first: Copyable
    named: Sequence[Reading]
    features: Sequence[Reading]
    scratch: str

    @classmethod
    def plan(cls, paths: Sequence[str], folder: str, request: Request) -> "Drawing":
        for path in paths:
            file = open_copyable(path, request.options)
            if file and any(len(found.starts) for found in file.locate(Split(), [])):
                scratch = os.path.join(folder, layout.SCRATCH)
                return cls(paths, folder, request, file, *_readings(file, request), scratch)
        raise DataError(f"{paths[0]} has no rows.")

    def _open(self, number: int) -> Copyable | None:
        return open_copyable(self.paths[number], self.request.options, self.first)

    def _split(self, run: range) -> runner.Pairs:
        """A run of small files stays together, since each part has its cost."""
        pieces: list[_Piece] = []
        for number in run:
            with runner.reporting(self.scratch, f"{number:06d}"):
                if file := self._open(number):
                    pieces += [(number, file, split) for split in file.splits(formats.CHUNK_BYTES)]
        tasks = [pieces] if len(run) > 1 else [[piece] for piece in pieces]
        return [((run.start, index), task) for index, task in enumerate(tasks)]

    def _read(self, piece: _Piece) -> Iterator[pa.RecordBatch]:
        number, file, split = piece
        readings = [*self.named, *self.features]
        with runner.reporting(self.scratch, f"{number:06d}-{split.start:015d}"):
            for found, starts, lengths in file.locate(split, columns.sources(readings)):
                if len(starts):
                    places = {ROW_ID: (number << _PLACE_BITS) + starts, _LENGTH: lengths}
                    yield pa.record_batch(columns.read(readings, found, len(starts)) | places)

    def _set_aside(self, _: Any, tasks: Iterable[list[_Piece]]) -> Iterator[tuple[int, Any]]:
        (pieces,) = tasks
        batches: Iterable[pa.RecordBatch] = itertools.chain.from_iterable(map(self._read, pieces))
        if pieces[1:] and (batches := list(batches)):
            batches = [pa.concat_batches(batches)]
        for rows in batches:
            path = os.path.join(self.scratch, f"{rows[ROW_ID][0].as_py():020d}.arrow")
            write_arrow(path, rows)
            yield runner.ALL, (path, rows.num_rows)

    def _count(self, _: Any, parts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
        rows = dict(parts)
        total = sum(rows.values())
        return [(path, total) for path in rows]

    def _survey(self, path: str, totals: Iterable[int]) -> runner.Pairs:
        rows, (total,) = read_arrow(path), totals
        share = min(_SURVEY_ROWS, _SURVEY_CELLS // rows.num_columns) / total
        order = priorities(rows.column(ROW_ID).to_numpy(), self.request.draw_seed + 1)
        rows = rows.append_column(_ORDER, pa.array(order)).filter(order / 2**64 <= share)
        return [(runner.ALL, (path, total, rows))]

    def _fit(self, _: Any, surveyed: Iterable[tuple[str, int, pa.RecordBatch]]) -> None:
        paths, totals, batches = zip(*surveyed, strict=True)
        survey, size = pa.Table.from_batches(batches).sort_by(_ORDER), self.request.size
        named = [reading.column for reading in self.named]
        with runner.reporting(self.scratch, "survey"):
            for column in named:
                if survey[column.name].null_count == survey.num_rows:
                    raise DataError(f"{self.first.path}: the column {column.name!r} is empty.")
        scheme: Scheme
        if totals[0] <= size:
            scheme = ColumnStrata([], survey, size)
        elif self.request.label:
            label, *by = named
            scheme = SurveyStrata(
                label,
                [reading.column for reading in self.features],
                ColumnStrata(by, survey, size) if by else None,
                survey,
                totals[0],
                size,
                self.request.draw_seed + 2,
            )
        else:
            scheme = ColumnStrata(named, survey, size)
        runner.save(os.path.join(self.scratch, "fitted.pickle"), (sorted(paths), scheme))

    def fit(self, beam_arguments: Sequence[str]) -> tuple[list[str], Scheme]:
        """The Arrow files that hold every row, and the strata."""

        def build(pipeline: beam.Pipeline) -> None:
            _ = (
                pipeline
                | "Split" >> runner.for_each(bundles(self.paths), self._split)
                | "Parse" >> runner.per_key(self._set_aside)
                | "Count" >> runner.per_key(self._count)
                | "Survey" >> runner.per_key(self._survey)
                | "Fit" >> runner.per_key(self._fit)
            )

        pieces = pipelines.count_pieces(self.paths)
        runner.run(build, beam_arguments, self.scratch, pieces, self.paths)
        return runner.load(os.path.join(self.scratch, "fitted.pickle"))

    def _by_file(self, sample: pa.RecordBatch) -> runner.Pairs:
        sample = sample.append_column(_ORDER, pa.array(np.arange(len(sample)))).sort_by(ROW_ID)
        files = sample.column(ROW_ID).to_numpy() >> _PLACE_BITS
        return [(number, sample.filter(files == number)) for number in np.unique(files).tolist()]

    def _fetch(self, number: int, batches: Iterable[pa.RecordBatch]) -> runner.Pairs:
        (drawn,), file = batches, self._open(number)
        starts = drawn.column(ROW_ID).to_numpy() % (1 << _PLACE_BITS)
        assert file
        return [(runner.ALL, (drawn, file.fetch(starts, drawn.column(_LENGTH).to_numpy())))]

    def _write(
        self,
        fetched: Iterable[tuple[pa.RecordBatch, pa.Table]],
        scheme: Scheme,
        data: dict[str, Any],
    ) -> None:
        batches, tables = zip(
            *sorted(fetched, key=lambda each: each[0][ROW_ID][0].as_py()), strict=True
        )
        drawn = pa.Table.from_batches(batches)
        order = np.argsort(drawn[_ORDER].to_numpy())
        records = pa.concat_tables(tables).combine_chunks()
        numbers = drawn[STRATUM].to_numpy()[order]
        strata = drawn_strata(scheme, numbers, drawn[WEIGHT].to_numpy()[order])
        files = layout.divide(strata, numbers)
        earlier = [os.path.join(self.folder, name) for name in layout.own_files(self.folder)]
        for path in earlier[:1]:  # The manifest, so that a sample which has one is whole.
            storage.remove(path)
        for_each_file(storage.remove, earlier[1:])
        rows_of: dict[str, layout.Indices] = {}

        def add_file(stem: str, rows: layout.Indices) -> SampleFile:
            name = stem + self.first.suffix
            rows_of[os.path.join(self.folder, name)] = order[rows]
            return SampleFile(name, len(rows))

        listed = []
        for index, stratum in enumerate(strata):
            own = [add_file(f"stratum-{index:02d}-{n:02d}", x) for n, x in enumerate(files[index])]
            listed.append(dataclasses.replace(stratum, files=own).to_json())
        manifest = {
            "format": layout.FORMAT,
            **data,
            "by": list(self.request.by),
            "label": self.request.label,
            "pilot_features": columns.sources(self.features),
            "seed": self.request.seed,
            "strata": listed,
            "probe": [add_file(*each).to_json() for each in layout.probe(files).items()],
        }
        for_each_file(lambda path: self.first.write(path, records.take(rows_of[path])), [*rows_of])
        storage.write_json(os.path.join(self.folder, layout.MANIFEST), manifest)

    def draw(
        self,
        parts: Sequence[str],
        scheme: Scheme,
        data: dict[str, Any],
        beam_arguments: Sequence[str],
    ) -> None:
        """`data` describes the files as they were before they were read."""

        def assign(path: str) -> list[pa.RecordBatch]:
            rows = read_arrow(path)
            strata = pa.array(scheme.assign(rows), pa.int32())
            return [rows.select([ROW_ID, _LENGTH]).append_column(STRATUM, strata)]

        def build(pipeline: beam.Pipeline) -> None:
            _ = (
                pipeline
                | "Assign" >> runner.for_each(parts, assign)
                | StratifiedSample.from_strata(scheme, self.request.draw_seed)
                | "ByFile" >> beam.FlatMap(lambda sample: self._by_file(sample))
                | "Fetch" >> runner.per_key(self._fetch)
                | "Write" >> runner.per_key(lambda _, fetched: self._write(fetched, scheme, data))
            )

        runner.run(build, beam_arguments, self.scratch, len(parts), self.paths)


def _is_inside(path: str, folder: str) -> bool:
    if not storage.is_remote(path):
        path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _begin(folder: str) -> None:
    """Marks what a killed draw leaves as ours, and so shows that the folder can be written."""
    try:
        storage.write_bytes(os.path.join(folder, layout.SCRATCH, "begun"), b"")
    except OSError as error:
        raise JobError(
            f"The sample cannot be written to {folder}: {error.strerror}. Name a folder that you "
            "can write to, with -o."
        ) from None


def draw_sample(
    data: Sequence[str],
    folder: str,
    request: Request,
    beam_arguments: Sequence[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> dict[str, Any]:
    """Returns what `sample.json` holds. An earlier sample stays until the new rows are drawn."""
    folder, patterns = storage.absolute(folder), [storage.absolute(each) for each in data]
    paths = find_files(patterns)
    if any(_is_inside(folder, each) or _is_inside(each, folder) for each in [*patterns, *paths]):
        raise JobError(
            f"The sample in {folder} would be mixed with its data. Name a folder apart from it."
        )
    layout.own_files(folder)
    drawing = Drawing.plan(paths, folder, request)
    manifest = os.path.join(folder, layout.MANIFEST)

    def draw(scratch: str) -> None:
        placed = dataclasses.replace(drawing, scratch=scratch)
        on_stage(f"Reading {len(paths):,} file{'s' if len(paths) > 1 else ''}")
        parts, scheme = placed.fit(beam_arguments)
        on_stage("Drawing the sample")
        placed.draw(parts, scheme, described, beam_arguments)

    _begin(folder)
    try:
        described = staleness.describe_data(patterns, paths)
        with_scratch(draw, drawing.scratch, paths, beam_arguments)
    finally:
        storage.discard(drawing.scratch)
        if storage.list_folder(folder) and not storage.exists(manifest):
            storage.make_folder(drawing.scratch)
    return dict(storage.read_json(manifest))
