"""A sample's folder: which drawn rows go in which file, and which files may be replaced."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.data.files.formats import CopyableFormat
from estrata.data.files.remote import for_each_file
from estrata.errors import JobError
from estrata.sampling.sample_files import FORMAT, MANIFEST, RECORDS, ROWS_FORMAT
from estrata.sampling.strata import SampleFile, Stratum, allocate

SCRATCH = ".drawing"  # If left behind, it marks the folder as an interrupted draw.
_TARGET_FILE_COUNT = 80
_PROBE_ROWS = 7
_FILE_NAME = re.compile(rf"{RECORDS.pattern}|probe/(whole|part-\d)(\.\w+){{0,2}}")

Indices = NDArray[np.int64]


def divide(strata: Sequence[Stratum]) -> list[list[Indices]]:
    """Splits each stratum's draws into files. Returns their indices by stratum and then by file.

    A draw is a row, or a whole group. They come stratum by stratum, in random order within each.
    The differences between a stratum's files give its variance, so it gets at least two, unless all
    of it was drawn.
    """
    sizes = np.array([stratum.draws for stratum in strata])
    weights = np.array([stratum.weight for stratum in strata])
    max_files = np.where(weights > 1, sizes, 1).astype(np.float64)
    min_files = np.minimum(max_files, 2)
    total = max(_TARGET_FILE_COUNT, int(min_files.sum()))
    counts = allocate(max_files, sizes * (1 - 1 / weights), min_files, total)
    by_stratum = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    return [np.array_split(rows, count) for rows, count in zip(by_stratum, counts, strict=True)]


def _probe(files: Sequence[list[Indices]]) -> dict[str, Indices]:
    """Returns the probe files by name: a few varied draws in one file, and again over several.

    A metric that differs between the two copies depends on how rows are batched.
    """
    by_stratum = [np.concatenate(each) for each in files]
    spaced = np.linspace(0, len(files) - 1, _PROBE_ROWS).round().astype(int)
    wanted = [by_stratum[stratum][0] for stratum in spaced]
    rows = np.array(list(dict.fromkeys([*wanted, *np.concatenate(by_stratum)]))[:_PROBE_ROWS])
    parts = [part for part in np.split(rows, [1, 2]) if len(part)]
    return {"probe/whole": rows} | {f"probe/part-{n}": part for n, part in enumerate(parts, 1)}


def own_files(folder: str) -> list[str]:
    """Returns an earlier sample's files, its manifest first. Raises if there is any other file."""
    if storage.exists(folder) and not storage.is_folder(folder):
        raise JobError(f"{folder} is a file. Name a folder for the sample.")
    stored = storage.read_json(os.path.join(folder, MANIFEST))
    has_manifest = isinstance(stored, dict) and {"format", "strata", "probe"} <= stored.keys()
    has_records = has_manifest or storage.exists(os.path.join(folder, SCRATCH))
    names = list(storage.files_under(folder))
    for name in names:
        is_ours = has_manifest if name == MANIFEST else has_records and _FILE_NAME.fullmatch(name)
        if not is_ours:
            raise JobError(
                f"{folder} holds {name}, which is no part of a sample. Name a new or empty folder."
            )
    return sorted(names, key=lambda name: name != MANIFEST)


def write_sample(
    folder: str,
    file: CopyableFormat,
    table: pa.Table,
    strata: list[Stratum],
    about: dict[str, Any],
    groups: np.ndarray | None = None,
) -> None:
    """Replaces any sample in `folder` with the records in `table`, in the format of `file`.

    The records come stratum by stratum. `about` is what the manifest says besides the strata.
    If whole groups were drawn, `groups` has each record's, and a group's records are consecutive.
    """
    # The manifest is removed first and written last, so a folder that has one is complete.
    earlier = [os.path.join(folder, name) for name in own_files(folder)]
    for path in earlier[:1]:
        storage.remove(path)
    for_each_file(storage.remove, earlier[1:])
    rows_by_path: dict[str, Indices] = {}

    draws = np.arange(table.num_rows) if groups is None else groups
    rows_by_draw = np.split(np.arange(table.num_rows), np.flatnonzero(np.diff(draws)) + 1)

    def add_file(stem: str, indices: Indices) -> SampleFile:
        rows = np.concatenate([rows_by_draw[index] for index in indices])
        rows_by_path[os.path.join(folder, stem + file.suffix)] = rows
        return SampleFile(stem + file.suffix, len(rows), 0 if groups is None else len(indices))

    divided, listed = divide(strata), []
    for index, stratum in enumerate(strata):
        files = [add_file(f"stratum-{index:02d}-{n:02d}", x) for n, x in enumerate(divided[index])]
        listed.append(dataclasses.replace(stratum, files=files).to_json())
    probe = [add_file(stem, rows).to_json() for stem, rows in _probe(divided).items()]
    for_each_file(lambda path: file.write(path, table.take(rows_by_path[path])), [*rows_by_path])
    number = ROWS_FORMAT if groups is None else FORMAT
    manifest = {"format": number, **about, "strata": listed, "probe": probe}
    storage.write_json(os.path.join(folder, MANIFEST), manifest)
