"""The order in which training rows are read, and each trainer's share of them. Pure NumPy.

An epoch is the shards in a seeded order, cut into windows that fit in memory. A window is split
into lanes: lane i supplies row i of every batch, and is shuffled on its own. All-reduce trainers
take some lanes each, so together they form the same batches as a single trainer. Asynchronous ones
take entire steps. Either way a trainer reads only its own rows, and can seek to any step.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.manifest import Manifest, Prepared
from trainer.data.stored import EncodedRows, record_type, row_bytes
from trainer.model.plan import TrainingPlan

_WINDOW_BYTES = 32 << 20


class TrainerSlot(NamedTuple):
    """This trainer's index, the number of trainers, and whether they use all-reduce."""

    trainer: int = 0
    trainers: int = 1
    synchronous: bool = True


class Block(NamedTuple):
    """The rows of several consecutive steps, and their [steps, lanes] seeds.

    A seed is a random number, for dropout. It is 0 for the padding that ends an epoch.
    """

    rows: EncodedRows
    row_seeds: NDArray[np.uint32]

    def steps(self, start: int, stop: int) -> "Block":
        lanes = self.row_seeds.shape[1]
        return Block(self.rows.take(slice(start * lanes, stop * lanes)), self.row_seeds[start:stop])


class _Window(NamedTuple):
    epoch: int
    first_row: int
    steps: int  # The length of each lane.
    used_steps: int  # Less than `steps` if training ends inside the window.


@dataclasses.dataclass(frozen=True)
class Batches:
    """One trainer's training rows, as blocks of steps."""

    prepared: Prepared
    manifest: Manifest
    plan: TrainingPlan
    slot: TrainerSlot = TrainerSlot()
    # Whether to give each row's index in `stored.training_rows`, instead of the row.
    yields_indices: bool = False

    @property
    def _lane_range(self) -> tuple[int, int]:
        size, (index, count, synchronous) = self.plan.batch_size, self.slot
        return (size * index // count, size * (index + 1) // count) if synchronous else (0, size)

    @property
    def lanes(self) -> int:
        """The rows in each of this trainer's batches."""
        return self._lane_range[1] - self._lane_range[0]

    def _random(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.plan.seed, *keys])

    def _windows(self) -> Iterator[_Window]:
        plan, (index, count, synchronous) = self.plan, self.slot
        window_steps = max(1, _WINDOW_BYTES // (row_bytes(self.manifest.table) * plan.batch_size))
        per_epoch = math.ceil(plan.steps_per_epoch / window_steps)
        cuts = np.linspace(0, plan.steps_per_epoch, per_epoch + 1).astype(int).tolist()
        windows = ((epoch, *cut) for epoch in itertools.count() for cut in itertools.pairwise(cuts))
        for number, (epoch, start, end) in enumerate(windows):
            left = plan.steps - epoch * plan.steps_per_epoch - start
            if left <= 0:
                return
            if synchronous:
                yield _Window(epoch, start * plan.batch_size, end - start, min(end - start, left))
                continue
            steps, portion = min(end - start, left), (index + number) % count
            first, last = steps * portion // count, steps * (portion + 1) // count
            yield _Window(epoch, (start + first) * plan.batch_size, last - first, last - first)

    def _read(self, epoch: int, start: int, stop: int) -> list[EncodedRows]:
        """Reads part of an epoch. Each epoch starts at a random row, so that its lanes differ."""
        rows, shard_rows = self.manifest.gradient_rows, self.manifest.shard_rows
        random = self._random(epoch)
        shards = random.permutation(-(-rows // shard_rows))
        sizes = np.minimum(shard_rows, rows - shards * shard_rows)
        if self.plan.has_folds:  # The validation rows, shard -1, are trained on too.
            rows = self.manifest.rows.train
            shards, sizes = np.append(shards, -1), np.append(sizes, self.manifest.rows.validation)
        ends, offset = np.cumsum(sizes), int(random.integers(rows))
        pieces = []
        while start < min(stop, rows):
            row = (start + offset) % rows
            position = int(np.searchsorted(ends, row, side="right"))
            count = int(min(stop - start, rows - start, ends[position] - row))
            first = int(row - ends[position] + sizes[position])
            pieces.append(self._piece(int(shards[position]), first, count))
            start += count
        return pieces

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32) if self.yields_indices else record_type(self.manifest.table)

    def _piece(self, shard: int, first: int, count: int) -> EncodedRows:
        if not self.yields_indices:
            return EncodedRows.read(self.prepared.shard(shard), self._dtype, first, count)
        if shard >= 0:
            first += self.manifest.rows.validation + shard * self.manifest.shard_rows
        return EncodedRows(np.arange(first, first + count, dtype=self._dtype))

    def _shuffle_window(self, window: _Window) -> Block:
        size, (low, high) = self.plan.batch_size, self._lane_range
        start, stop = (window.first_row + lane * window.steps for lane in (low, high))
        pieces = self._read(window.epoch, start, stop)
        # Drawn for every lane, so that a lane's numbers do not depend on who reads it.
        random = self._random(window.epoch, window.first_row, 1)
        shape = (size, window.steps)
        order = random.permuted(np.broadcast_to(np.arange(window.steps), shape), axis=1)
        row_seeds = random.integers(1, 2**32, shape, np.uint32)[low:high].T[: window.used_steps]
        lane_starts = np.arange(high - low)[:, None] * window.steps
        indices = (order[low:high] + lane_starts).T[: window.used_steps]
        padded = EncodedRows.concatenate([*pieces, EncodedRows(np.zeros(1, self._dtype))])
        real = len(padded.records) - 1
        rows = padded.take(np.minimum(indices, real).ravel())
        return Block(rows, np.where(indices < real, row_seeds, 0))

    def blocks(self, first_step: int = 0) -> Iterator[Block]:
        """Yields this trainer's steps from `first_step` on, `steps_per_block` at a time."""
        # A run that stopped with a different steps_per_run is realigned by a short first block.
        length = self.plan.steps_per_block - first_step % self.plan.steps_per_block
        step = 0
        pending: Block | None = None
        for window in self._windows():
            skipped = max(first_step - step, 0)
            step += window.used_steps
            if skipped >= window.used_steps:
                continue
            block = self._shuffle_window(window).steps(skipped, window.used_steps)
            if pending:
                row_seeds = np.concatenate([pending.row_seeds, block.row_seeds])
                block = Block(EncodedRows.concatenate([pending.rows, block.rows]), row_seeds)
            start = 0
            while start + length <= len(block.row_seeds):
                yield block.steps(start, start + length)
                start, length = start + length, self.plan.steps_per_block
            pending = block.steps(start, len(block.row_seeds))
        if pending and len(pending.row_seeds):
            yield pending
