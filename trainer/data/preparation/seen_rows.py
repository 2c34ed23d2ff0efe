"""Finds the rows of a warm start that the earlier run trained on, by hashing the shards' rows."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata import storage
from estrata.columns.column import ARRAYS, CODES, LISTS, NUMBERS
from estrata.columns.statistics import FIRST_VALUE, UNSEEN, as_float32
from estrata.data.reserved import WEIGHT
from estrata.sampling.randomness import mix
from trainer.data import stored
from trainer.data.manifest import Manifest, Prepared
from trainer.data.schema import Schema
from trainer.data.splitting.row_hashes import Hashes, combine

Mask = NDArray[np.bool_]
# Hashes of the seen rows that a run removed from its shards, for the next warm start.
_REMOVED = "learnt.bin"
# Hashes of the rows that any earlier run trained on, by the first run's vocabularies.
_ANCESTORS = "ancestors.bin"
_HASH = np.dtype("<u8")
_NEGLIGIBLE = 0.01
_MIN_NEW_ROWS = 100


def _shards(
    prepared: Prepared, manifest: Manifest, with_validation: bool = False
) -> Iterator[stored.EncodedRows]:
    dtype, rows = stored.record_type(manifest.table), manifest.gradient_rows
    if with_validation:
        yield stored.EncodedRows.read(prepared.shard(-1), dtype, 0, manifest.rows.validation)
    for index, first in enumerate(range(0, rows, manifest.shard_rows)):
        count = min(manifest.shard_rows, rows - first)
        yield stored.EncodedRows.read(prepared.shard(index), dtype, 0, count)


def _id_counts(manifest: Manifest) -> tuple[int, ...]:
    """The vocabulary size of each category and id column, and then of each list column."""
    schema, statistics = manifest.table, manifest.statistics
    return (
        *(column.id_count(statistics) for column in schema.in_form(CODES)),
        *(statistics.large[name].id_count for name in schema.id_columns),
        *(column.id_count(statistics) for column in schema.in_form(LISTS)),
    )


def _hashes(
    rows: stored.EncodedRows, schema: Schema, id_counts: Sequence[int], rounded: Collection[str]
) -> Hashes:
    """Hashes rows as a run with these `id_counts` saw them: a newer id counts as unseen."""
    records, first_list = rows.records, rows.records[CODES].shape[1]
    total = np.zeros(len(records), np.uint64)
    for codes, count in zip(records[CODES].T, id_counts[:first_list], strict=True):
        total = combine(total, np.where(codes < count, codes, UNSEEN))
    numbers = (
        as_float32(values) if column.name in rounded else values
        for column, values in zip(schema.in_form(NUMBERS), records[NUMBERS].T, strict=True)
    )
    for values in itertools.chain(numbers, records[ARRAYS].T, records["labels"].T):
        # Zero and NaN each have several bit patterns.
        plain = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0)
        total = combine(total, plain.view(np.uint64))
    for count, (ids, lengths) in zip(id_counts[first_list:], rows.bags(), strict=True):
        is_known = (ids >= FIRST_VALUE) & (ids < count)
        running = np.append(np.uint64(0), np.cumsum(mix(ids.astype(np.uint64)) * is_known))
        ends = np.cumsum(lengths)
        total = combine(total, running[ends] - running[ends - lengths])
    return total


@dataclasses.dataclass(frozen=True)
class SeenRows:
    """The rows that the earlier run trained on."""

    prepared: Prepared
    manifest: Manifest
    has_folds: bool
    rounded: Collection[str]  # The new run's `float32_columns`, which may be more.
    first_id_counts: tuple[int, ...] | None = None  # Set if the ancestors' rows are included.

    @functools.cached_property
    def id_counts(self) -> tuple[int, ...]:
        return self.first_id_counts or _id_counts(self.manifest)

    def _hashes(self, rows: stored.EncodedRows) -> Hashes:
        return _hashes(rows, self.manifest.table, self.id_counts, self.rounded)

    def _inherited_file(self) -> str | None:
        """The file with the hashes of seen rows that are in no shard, if there is one."""
        if self.first_id_counts is not None:
            return _ANCESTORS
        return _REMOVED if self.manifest.start and self.manifest.start.learnt_rows else None

    def with_ancestors(self) -> "SeenRows":
        """These rows, and those of all the runs that the earlier run continued."""
        if not self.manifest.start or self.manifest.start.first_id_counts is None:
            return self
        return dataclasses.replace(self, first_id_counts=self.manifest.start.first_id_counts)

    def save_as_ancestors(self, prepared: Prepared) -> None:
        known = self._rows[0]
        distinct = known[np.append(True, known[1:] != known[:-1])]
        storage.write_bytes(prepared.start(_ANCESTORS), distinct.astype(_HASH).tobytes())

    @functools.cached_property
    def _rows(self) -> tuple[Hashes, NDArray[np.uint8]]:
        """The rows' sorted hashes, and each one's fold if the run had folds."""
        hashes, folds = [], []
        for rows in _shards(self.prepared, self.manifest, with_validation=self.has_folds):
            hashes.append(self._hashes(rows))
            if self.has_folds:
                folds.append(rows.records["fold"].flatten())
        if name := self._inherited_file():
            hashes.append(np.frombuffer(storage.read_bytes(self.prepared.start(name)), _HASH))
            folds.append(np.zeros(len(hashes[-1]), np.uint8))
        joined = np.concatenate(hashes)
        if not self.has_folds:
            joined.sort()
            return joined, np.zeros(0, np.uint8)
        order = np.argsort(joined, kind="stable")
        return joined[order], np.concatenate(folds)[order]

    def _look_up(self, rows: stored.EncodedRows) -> tuple[NDArray[np.intp], Mask]:
        """Each row's first index in the sorted hashes, and whether it was found."""
        known, wanted = self._rows[0], self._hashes(rows)
        places = np.minimum(np.searchsorted(known, wanted), len(known) - 1)
        return places, known[places] == wanted

    def _share_of(self, sample: pa.Table, manifest: Manifest) -> tuple[float, float]:
        """The share of a run's evaluation rows that equal a seen row, and the effective size."""
        weights = sample[WEIGHT].to_numpy()
        _, is_known = self._look_up(stored.encode(manifest.table, manifest.statistics, sample))
        return np.average(is_known, weights=weights), weights.sum() ** 2 / (weights @ weights)

    @functools.cached_property
    def _by_chance(self) -> tuple[float, float]:
        """How often a new row equals a seen one, measured on the earlier run's evaluation rows."""
        return self._share_of(self.prepared.read_sample(), self.manifest)

    def share_trained_on(self, prepared: Prepared, manifest: Manifest) -> float:
        """The share of a new run's evaluation rows that were seen, or 0 if chance explains it."""
        found, count = self._share_of(prepared.read_sample(), manifest)
        usual, usual_count = self._by_chance
        pooled = (found * count + usual * usual_count) / (count + usual_count)
        noise = np.sqrt(max(pooled * (1 - pooled), 0) * (1 / count + 1 / usual_count))
        # How often rows repeat also changes with the data.
        allowed = usual + 3 * noise + _NEGLIGIBLE + min(usual, 1 - usual) / 4
        return float((found - usual) / (1 - usual)) if found > allowed else 0.0

    def restore_folds(self, prepared: Prepared, manifest: Manifest) -> None:
        """Puts each seen row back in its fold, whose member alone has not trained on it."""
        for index, rows in enumerate(_shards(prepared, manifest)):
            (places, is_known), records = self._look_up(rows), rows.records.copy()
            records["fold"][is_known, 0] = self._rows[1][places[is_known]]
            rows._replace(records=records).write(prepared.shard(index))

    def _matched(self, prepared: Prepared, manifest: Manifest) -> list[Mask]:
        """For each shard, a mask of its seen rows. A seen row matches at most one new row."""
        known = self._rows[0]
        is_taken, masks = np.zeros(len(known) + 1, bool), []
        for rows in _shards(prepared, manifest):
            wanted = self._hashes(rows)
            order = np.argsort(wanted)
            wanted = wanted[order]
            first, end = (np.searchsorted(known, wanted, side) for side in ("left", "right"))
            taken = np.append(0, np.cumsum(is_taken))
            copies_before = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
            places = first + taken[end] - taken[first] + copies_before
            is_taken[places[places < end]] = True
            masks.append(np.zeros(len(wanted), bool))
            masks[-1][order] = places < end
        return masks

    def remove_from_shards(self, prepared: Prepared, manifest: Manifest) -> int:
        """Removes the seen rows from a new run's shards, and returns how many it removed."""
        masks = self._matched(prepared, manifest)
        count = sum(int(mask.sum()) for mask in masks)
        # If rows often repeat by chance, matches count only when nearly all seen rows match.
        matches_all = count >= (1 - _NEGLIGIBLE) * len(self._rows[0])
        is_sure = self._by_chance[0] <= _NEGLIGIBLE or matches_all
        is_worthwhile = count > _NEGLIGIBLE * manifest.gradient_rows
        if not (is_sure and is_worthwhile) or manifest.gradient_rows - count < _MIN_NEW_ROWS:
            return 0
        id_counts = _id_counts(manifest)
        pending: list[stored.EncodedRows] = []
        hashes, written, size = [], 0, manifest.shard_rows
        for rows, mask in zip(_shards(prepared, manifest), masks, strict=True):
            hashes.append(_hashes(rows.take(mask), manifest.table, id_counts, self.rounded))
            kept = stored.EncodedRows.concatenate([*pending, rows.take(~mask)])
            if len(kept.records) >= size:
                kept.take(np.arange(size)).write(prepared.shard(written))
                kept, written = kept.take(slice(size, None)), written + 1
            pending = [kept]
        for index in range(written, len(masks)):
            for path in (prepared.shard(index), f"{prepared.shard(index)}.values"):
                storage.remove_file(path)
        if len(pending[0].records):
            pending[0].write(prepared.shard(written))
        removed = np.concatenate(hashes).astype(_HASH)
        storage.write_bytes(prepared.start(_REMOVED), removed.tobytes())
        return count
