"""`estrata sample`: draws a stratified sample of files' records, and writes them unchanged.

After the survey has fitted the strata, a second pass draws the rows and fetches only their records.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from estrata import storage
from estrata.data import runner
from estrata.data.arrow_files import read_arrow
from estrata.data.files.discovery import find_files
from estrata.data.reserved import CLUSTER, ROW_ID, STRATUM, WEIGHT
from estrata.data.scratch import with_scratch
from estrata.errors import JobError
from estrata.sampling import layout, staleness
from estrata.sampling.group_draw import GroupDraw, drawn_group_strata
from estrata.sampling.sample_files import MANIFEST
from estrata.sampling.scalars import source_names
from estrata.sampling.strata import drawn_strata
from estrata.sampling.survey import LENGTH, OFFSET_BITS, ORDER, SampleOptions, Survey
from estrata.sampling.transform import StratifiedSample


def _by_file(sample: pa.RecordBatch) -> runner.Pairs:
    sample = sample.append_column(ORDER, pa.array(np.arange(len(sample)))).sort_by(ROW_ID)
    files = sample.column(ROW_ID).to_numpy() >> OFFSET_BITS
    return [(number, sample.filter(files == number)) for number in np.unique(files).tolist()]


def _fetch(survey: Survey, number: int, batches: Iterable[pa.RecordBatch]) -> runner.Pairs:
    (drawn,), file = batches, survey.open_file(number)
    starts = drawn.column(ROW_ID).to_numpy() % (1 << OFFSET_BITS)
    assert file
    return [(runner.ALL, (drawn, file.fetch(starts, drawn.column(LENGTH).to_numpy())))]


def _draw(
    survey: Survey,
    folder: str,
    about: dict[str, Any],
    beam_arguments: Sequence[str],
    on_stage: Callable[[str], None],
) -> None:
    """Surveys the files to fit the strata, then draws the sample and writes it."""
    on_stage(f"Reading {len(survey.paths):,} file{'s' if survey.paths[1:] else ''}")
    parts, strata = survey.run(beam_arguments)
    if survey.group:
        on_stage("Counting the groups")
        group_files, group_strata = GroupDraw(survey, parts).count(strata, beam_arguments)

    def assign(path: str) -> list[pa.RecordBatch]:
        rows = read_arrow(path)
        numbers = pa.array(strata.assign(rows), pa.int32())
        return [rows.select([ROW_ID, LENGTH]).append_column(STRATUM, numbers)]

    def write(_: Any, fetched: Iterable[tuple[pa.RecordBatch, pa.Table]]) -> None:
        in_file_order = sorted(fetched, key=lambda each: each[0][ROW_ID][0].as_py())
        drawn = pa.Table.from_batches(rows for rows, _ in in_file_order)
        records = pa.concat_tables(records for _, records in in_file_order).combine_chunks()
        # Back to the sampler's order: by stratum, and random within each.
        records = records.take(np.argsort(drawn[ORDER].to_numpy()))
        if survey.group:
            listed = drawn_group_strata(group_strata, drawn)
            groups = drawn.sort_by(ORDER)[CLUSTER].to_numpy()
        else:
            listed = drawn_strata(strata, drawn[STRATUM].to_numpy(), drawn[WEIGHT].to_numpy())
            groups = None
        layout.write_sample(folder, survey.first, records, listed, about, groups)

    def build(pipeline: beam.Pipeline) -> None:
        if survey.group:
            sample = GroupDraw(survey, parts).draw(pipeline, group_files, group_strata)
        else:
            rows = pipeline | "Assign" >> runner.for_each(parts, assign)
            sample = rows | StratifiedSample.from_strata(strata, survey.request.draw_seed)
        _ = (
            sample
            | "ByFile" >> beam.FlatMap(lambda sample: _by_file(sample))
            | "Fetch" >> runner.per_key(functools.partial(_fetch, survey))
            | "Write" >> runner.per_key(write)
        )

    on_stage("Drawing the sample")
    runner.run(build, beam_arguments, survey.scratch, len(parts), survey.paths)


def _is_inside(path: str, folder: str) -> bool:
    if not storage.is_remote(path):
        path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _claim_folder(folder: str) -> None:
    """Checks that the folder is writable, and marks it so that a later draw may clean it up."""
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
    request: SampleOptions,
    beam_arguments: Sequence[str] = (),
    on_stage: Callable[[str], None] = lambda stage: None,
) -> dict[str, Any]:
    """Writes a sample of `data` to `folder`, and returns the contents of its `sample.json`.

    An earlier sample in the folder stays until the new rows have been drawn.
    """
    folder, patterns = storage.absolute(folder), [storage.absolute(each) for each in data]
    paths = find_files(patterns)
    if any(_is_inside(folder, each) or _is_inside(each, folder) for each in [*patterns, *paths]):
        raise JobError(
            f"The sample in {folder} would be mixed with its data. Name a folder apart from it."
        )
    layout.own_files(folder)  # Refuses a folder that holds anything else.
    survey = Survey.plan(paths, request, os.path.join(folder, layout.SCRATCH))
    manifest = os.path.join(folder, MANIFEST)
    settings = {
        "by": list(request.by),
        "labels": request.labels,
        "model": request.model and request.model.path,
        "group": survey.group,
        "seed": request.seed,
        "pilot_features": source_names(survey.features),
    }

    def draw(scratch: str) -> None:
        _draw(dataclasses.replace(survey, scratch=scratch), folder, about, beam_arguments, on_stage)

    _claim_folder(folder)
    try:
        about = staleness.describe_data(patterns, paths) | settings
        with_scratch(draw, survey.scratch, paths, beam_arguments)
    finally:
        storage.discard(survey.scratch)
        if storage.list_folder(folder) and not storage.exists(manifest):
            storage.make_folder(survey.scratch)  # The next draw may then replace what is left.
    return dict(storage.read_json(manifest))
