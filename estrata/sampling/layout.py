"""A sample's folder: which drawn rows go in which file, and which files may be replaced."""

import os
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata import storage
from estrata.errors import JobError
from estrata.sampling import sample_files
from estrata.sampling.allocation import allocate

MANIFEST = sample_files.MANIFEST
FORMAT = 1
SCRATCH = ".drawing"  # Also marks the files of a draw that was cut short as ours.
_FILES = 80
_PROBE_ROWS = 7
_OWN_NAME = re.compile(rf"{sample_files.RECORDS.pattern}|probe/(whole|part-\d)(\.\w+){{0,2}}")

Places = NDArray[np.int64]


class Divided(NamedTuple):
    number: int
    rows: int  # In the whole set.
    files: list[Places]


def divide(strata: NDArray[np.integer], weights: NDArray[np.float64]) -> list[Divided]:
    """Deals out rows that are in random order within each stratum.

    The spread between a stratum's files gives its variance, so one that is taken whole needs one.
    """
    numbers, firsts, drawn = np.unique(strata, return_index=True, return_counts=True)
    weights = weights[firsts]
    most = np.where(weights > 1, drawn, 1).astype(np.float64)
    fewest = np.minimum(most, 2)
    files = allocate(most, drawn * (1 - 1 / weights), fewest, max(_FILES, int(fewest.sum())))
    return [
        Divided(int(n), round(weight * size), np.array_split(np.flatnonzero(strata == n), count))
        for n, weight, size, count in zip(numbers, weights, drawn, files, strict=True)
    ]


def probe(strata: list[Divided]) -> dict[str, Places]:
    """A few unlike rows, together and then apart, which shows what depends on batching."""
    of_stratum = [np.concatenate(stratum.files) for stratum in strata]
    spaced = np.linspace(0, len(strata) - 1, _PROBE_ROWS).round().astype(int)
    wanted = [of_stratum[stratum][0] for stratum in spaced]
    rows = np.array(list(dict.fromkeys([*wanted, *np.concatenate(of_stratum)]))[:_PROBE_ROWS])
    parts = [part for part in np.split(rows, [1, 2]) if len(part)]
    return {"probe/whole": rows} | {f"probe/part-{n}": part for n, part in enumerate(parts, 1)}


def _is_manifest(stored: Any) -> bool:
    return isinstance(stored, dict) and {"format", "strata", "probe"} <= stored.keys()


def own_files(folder: str) -> list[str]:
    """What an earlier draw left in the folder, its manifest first. Anything else is an error."""
    if storage.exists(folder) and not storage.is_folder(folder):
        raise JobError(f"{folder} is a file. Name a folder for the sample.")
    stored = storage.read_json(os.path.join(folder, MANIFEST))
    was_drawing = storage.exists(os.path.join(folder, SCRATCH))
    names = []
    for name in storage.files_under(folder):
        if name == MANIFEST:
            is_own = _is_manifest(stored)
        else:
            is_own = bool(_OWN_NAME.fullmatch(name)) and (_is_manifest(stored) or was_drawing)
        if not is_own:
            raise JobError(
                f"{folder} holds {name}, which is no part of a sample. Name a new or empty folder."
            )
        names.append(name)
    return sorted(names, key=lambda name: name != MANIFEST)
