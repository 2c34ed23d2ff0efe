"""Formats that hold named arrays: NumPy archives, Zarr and NetCDF."""

import contextlib
import itertools
import math
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from estrata.columns import array
from estrata.data.files.formats import (
    CHUNK_BYTES,
    Format,
    RawBatch,
    Split,
    checked_names,
    row_locator,
)
from estrata.data.files.remote import open_input
from estrata.errors import DataError
from estrata.process.extras import require


class NumpyArchive(Format):
    """An .npz file whose arrays are columns, with rows on the first axis. It is read at once."""

    def _load(self) -> dict[str, np.ndarray]:
        try:
            with open_input(self.path) as stream, np.load(stream) as archive:
                columns = dict(archive)
        except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise DataError(f"{self.path} is not an .npz of plain arrays: {error}") from None
        shapes = {name: array.shape for name, array in columns.items()}
        if len({shape[:1] for shape in shapes.values()} - {()}) != 1 or () in shapes.values():
            raise DataError(
                f"{self.path}: every array needs one entry per row, but the shapes are {shapes}."
            )
        return columns

    def __post_init__(self) -> None:
        self.data_names = checked_names(self.path, list(self._load()))

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        columns = list(self._load().values())
        step = max(1, CHUNK_BYTES // max(sum(column[:1].nbytes for column in columns), 1))
        for start in range(0, len(columns[0]), step):
            cells = [array.from_numpy(column[start : start + step]) for column in columns]
            yield RawBatch(pa.record_batch(cells, self.data_names), row_locator("row", start + 1))


class XarrayFile(Format):
    """An xarray dataset, with a row for every combination of its dimensions."""

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        require("xarray", "search")
        import xarray

        try:
            if self.path.endswith(".zarr"):
                dataset = xarray.open_zarr(self.path, chunks=None, consolidated=False)
            else:
                dataset = xarray.open_dataset(self.path)
        except (OSError, ValueError, KeyError) as error:
            raise DataError(f"{self.path} cannot be opened by xarray: {error}") from None
        with dataset:
            if not dataset.data_vars:
                raise DataError(f"{self.path} has no rows.")
            # The largest variable sets the grid. Others, such as bounds, may lie off it.
            grid = max(dataset.data_vars.values(), key=lambda variable: variable.size).dims
            stacked = [name for name, index in dataset.indexes.items() if index.nlevels > 1]
            on_grid = dataset.drop_dims(set(dataset.dims) - set(grid)).reset_index(stacked)
            numbered = {d: np.arange(dataset.sizes[d]) for d in grid if d not in on_grid.coords}
            yield on_grid.assign_coords(numbered).transpose(*grid), grid

    def __post_init__(self) -> None:
        with self._open() as (dataset, _):
            self.data_names = checked_names(self.path, [str(name) for name in dataset.variables])

    def read_data(self, split: Split) -> Iterator[RawBatch]:
        with self._open() as (dataset, grid):
            max_rows = max(1, CHUNK_BYTES // (2 * len(self.data_names)))
            slices: list[list[slice]] = []
            for dim in reversed(grid):
                step = max(1, min(dataset.sizes[dim], max_rows))
                max_rows //= step
                slices.insert(0, [slice(i, i + step) for i in range(0, dataset.sizes[dim], step)])
            first = 1
            for part in itertools.product(*slices):
                block = dataset.isel(dict(zip(grid, part, strict=True)))
                sizes = {dim: block.sizes[dim] for dim in grid}
                columns = [
                    array.from_numpy(v.to_base_variable().set_dims(sizes).values.ravel())
                    for v in block.variables.values()
                ]
                cells = pa.record_batch(columns, [str(name) for name in block.variables])
                yield RawBatch(cells, row_locator("grid point", first))
                first += math.prod(sizes.values())
