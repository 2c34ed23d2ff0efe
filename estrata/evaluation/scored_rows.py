"""Rows together with a model's outputs, and the scratch files that hold them during a pass."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.arrow import unchunk
from estrata.prediction.predictor import Outputs
from estrata.sampling.randomness import priorities
from estrata.types import Rows

SAMPLE_ROWS = 20_000
_SHARDS = 512
_SHARD_SEED = 0x73686172


@dataclasses.dataclass(frozen=True)
class StoredOutputs:
    """A `Predictor` that returns the outputs which `attach` put beside the rows."""

    prefix: str

    def attach(self, rows: Rows, outputs: Outputs) -> Rows:
        for name, values in outputs.items():
            lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values.size // len(values))
            rows = rows.append_column(self.prefix + name, lists)
        return rows

    def __call__(self, rows: Rows) -> Outputs:
        outputs = {}
        for name in rows.schema.names:
            if name.startswith(self.prefix):
                values = unchunk(rows.column(name)).flatten().to_numpy(zero_copy_only=False)
                outputs[name.removeprefix(self.prefix)] = values.reshape(rows.num_rows, -1)
        return outputs


MODEL, AGAINST = StoredOutputs("__model__"), StoredOutputs("__against__")


class Spill(NamedTuple):
    """An Arrow file of scored rows. Its first batch is a sample, and each other one a shard."""

    path: str
    shard_rows: NDArray[np.int32]

    @property
    def rows(self) -> int:
        return int(self.shard_rows.sum())

    @classmethod
    def write(
        cls,
        path: str,
        rows: pa.Table,
        row_ids: NDArray[np.integer],
        groups: NDArray[np.integer] | None,
    ) -> "Spill":
        """With `groups`, the rows of one group go to the same shard in every file."""
        (batch,) = rows.combine_chunks().to_batches()
        sample = batch.take(_first(priorities(row_ids, _SHARD_SEED), SAMPLE_ROWS))
        sizes = np.array([len(batch)])
        if groups is not None:
            shards = (priorities(groups, _SHARD_SEED) % np.uint64(_SHARDS)).astype(np.uint16)
            batch = batch.take(np.argsort(shards, kind="stable"))
            sizes = np.bincount(shards, minlength=_SHARDS)
        options = pa.ipc.IpcWriteOptions(compression="zstd" if storage.is_remote(path) else None)
        with (
            storage.open_write(path) as file,
            pa.ipc.new_file(file, batch.schema, options=options) as writer,
        ):
            writer.write_batch(sample)
            for end, size in zip(np.cumsum(sizes).tolist(), sizes.tolist(), strict=True):
                writer.write_batch(batch[end - size : end])
        return cls(path, sizes.astype(np.int32))


def _first(keys: NDArray[np.uint64], count: int) -> NDArray[np.intp]:
    """Returns the indices of the `count` smallest keys, in order."""
    smallest = np.argpartition(keys, min(count, len(keys) - 1))[:count]
    return smallest[np.argsort(keys[smallest])]


class Shards(NamedTuple):
    """The same range of shards in each of some spill files."""

    paths: Sequence[str]
    numbers: range

    def read(self) -> pa.Table:
        batches = range(self.numbers.start + 1, self.numbers.stop + 1)
        return _concatenate([_read(path, batches) for path in self.paths])


def _read(path: str, batches: range) -> pa.Table:
    with storage.open_read(path) as file:
        reader = pa.ipc.open_file(file)
        return pa.table(pa.concat_batches(map(reader.get_batch, batches)))


def _concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive").combine_chunks()


def _runs(sizes: Sequence[int], wanted: int) -> Iterator[range]:
    """Cuts the indices of `sizes` into consecutive runs that add up to about `wanted`."""
    starts = np.cumsum(sizes, dtype=np.int64) - sizes
    bounds = [*np.unique(starts // wanted, return_index=True)[1].tolist(), len(sizes)]
    return itertools.starmap(range, itertools.pairwise(bounds))


def divide(spills: Sequence[Spill], rows: int) -> list[Shards]:
    """Divides the files into pieces of about `rows` rows, none of which splits a group."""
    paths = [spill.path for spill in spills]
    if len(spills[0].shard_rows) == 1:
        runs = _runs([spill.rows for spill in spills], rows)
        return [Shards(paths[run.start : run.stop], range(1)) for run in runs]
    sizes = np.sum([spill.shard_rows for spill in spills], 0).tolist()
    return [Shards(paths, run) for run in _runs(sizes, rows)]


def read_sample(spills: Sequence[Spill]) -> pa.Table:
    """Returns a uniform sample of `SAMPLE_ROWS` rows, or all the rows if there are fewer."""
    ends = np.cumsum([0, *(spill.rows for spill in spills)])
    counts = np.diff(ends * min(SAMPLE_ROWS, ends[-1]) // ends[-1]).tolist()
    return _concatenate(
        [
            _read(spill.path, range(1)).take(np.arange(count))
            for spill, count in zip(spills, counts, strict=True)
            if count
        ]
    )
