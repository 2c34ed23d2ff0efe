"""Builds the vocabularies of columns with many ids, by counting over every training row.

To bound memory, each part is counted separately, and its counts are grouped by a hash of the value.
Each group is then added up separately, and keeps only its share of the largest allowed vocabulary.
"""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata import storage
from estrata.columns import ids
from estrata.columns.column import LISTS, LabelRanks
from estrata.columns.kinds import Column, hashed
from estrata.columns.limits import MAX_IDS
from estrata.columns.statistics import Statistics, Vocabulary, as_floats
from estrata.data.arrow_files import read_arrow, write_arrow
from estrata.types import Rows
from trainer.data.schema import Schema

_ROWS_PER_GROUP = 4_000_000
_ITEMS_PER_NEW_VALUE = 4  # Roughly how many of a text's words there are for each distinct one.
_IDS_PER_BUCKET = 10
_COMMON_ROWS, _MAX_COMMON = 100, 1000
_COMMONEST_FIRST = [("rows", "descending"), ("value", "ascending")]
_COUNTS = pa.schema([("value", pa.large_string()), ("rows", pa.int64())])


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def id_candidates(schema: Schema, rows: pa.Table, time: str | None = None) -> tuple[str, ...]:
    """The features that may hold ids, judged from a sample of the training rows."""
    _, inverse, counts = np.unique(
        schema.eval_task.truth(rows)[:, 0], return_inverse=True, return_counts=True
    )
    ranks = (np.cumsum(counts) - counts / 2)[inverse]  # Ranks, so that outliers do not decide.
    labels = LabelRanks(ranks, None)
    if time:
        order = np.argsort(as_floats(rows[time]), kind="stable")
        labels = LabelRanks(ranks, np.argsort(order) >= len(order) / 2)
    return tuple(c.name for c in schema.features if c.may_hold_ids(rows.column(c.name), labels))


@dataclasses.dataclass(frozen=True)
class IdCounter:
    schema: Schema
    scratch: str
    folder: str  # Where the vocabularies are written.
    parts: int
    rows: int
    known: Mapping[str, Vocabulary] | None = None  # A warm start's vocabularies, to extend.

    @property
    def groups(self) -> int:
        longest = max((column.size for column in self.schema.in_form(LISTS)), default=1)
        return -(-self.rows * max(longest // _ITEMS_PER_NEW_VALUE, 1) // _ROWS_PER_GROUP)

    def _path(self, stage: str, name: str, number: int) -> str:
        return os.path.join(self.scratch, stage, f"{self._index(name)}-{number:06d}.arrow")

    def _index(self, name: str) -> int:
        return [column.name for column in self.schema.features].index(name)

    def count(self, part: int, rows: Rows, names: Sequence[str]) -> None:
        """Counts one part's values, and writes a file with one batch for each group."""
        for column in self.schema.named(names):
            counted = pc.value_counts(column.id_text(rows.column(column.name)).drop_null())
            values = ids.keys(counted.field("values")).cast(pa.large_string())
            counts = pa.record_batch([values, counted.field("counts")], _COUNTS)
            counts = counts.filter(pc.not_equal(values, ""))
            groups = np.zeros(counts.num_rows, np.int64)
            if self.groups > 1:
                groups = ids.hashes(counts.column("value")) % self.groups
            order = np.argsort(groups, kind="stable")
            with (
                storage.open_write(self._path("counted", column.name, part)) as file,
                pa.ipc.new_file(file, _COUNTS) as writer,
            ):
                for own in np.split(order, np.searchsorted(groups[order], range(1, self.groups))):
                    writer.write_batch(counts.take(own))

    def merge(self, name: str, group: int) -> None:
        """Adds up one group's counts over all the parts."""
        batches = []
        for part in range(self.parts):
            with storage.open_read(self._path("counted", name, part)) as file:
                batches.append(pa.ipc.open_file(file).get_batch(group))
        totals = pa.Table.from_batches(batches).group_by("value", use_threads=False)
        totals = totals.aggregate([("rows", "sum")]).select(["value", "rows_sum"])
        counted = pc.sum(totals["rows_sum"], min_count=0).as_py()
        storage.write_json(self._path("added", name, group) + ".json", counted)
        # Values seen once share the id of unseen values, so that its embedding is trained.
        totals = totals.rename_columns(_COUNTS.names).filter(pc.field("rows") > 1)
        # Keep twice an even share, as groups vary in size, and one more to detect an overflow.
        if totals.num_rows > (share := 2 * MAX_IDS // self.groups + 1):
            totals = totals.sort_by(_COMMONEST_FIRST)[:share]
        columns = [column.combine_chunks() for column in totals.columns]
        write_arrow(self._path("added", name, group), pa.record_batch(columns, _COUNTS))

    def _extend(
        self, column: Column, known: Vocabulary, totals: pa.Table, counted: int
    ) -> Vocabulary:
        """Appends new values. One with hash buckets is full, so the buckets keep their ids too."""
        values = hashed(column, ids.read_vocabulary(known))  # Release 0.2.0 hashed none.
        totals = totals.set_column(0, "value", hashed(column, totals["value"].combine_chunks()))
        is_known, counts = np.asarray(pc.is_in(totals["value"], values)), totals["rows"].to_numpy()
        room = 0 if known.buckets else MAX_IDS - known.size
        more = totals.filter(~is_known).sort_by(_COMMONEST_FIRST)[:room]
        values = ids.without_repeats(pa.concat_arrays([values, *more["value"].chunks]))
        text = ids.as_lines(values)
        added = more["rows"].to_numpy()
        coverage = (counts[is_known].sum() + added[added > 2].sum()) / max(counted, 1)
        changed = {"digest": _digest(text), "size": known.size + len(added), "coverage": coverage}
        changed["has_hashes"] = ids.has_hashes(values)
        extended = known.model_copy(update=changed | {"folder": self.folder})
        storage.write_bytes(extended.path, text)
        return extended

    def write_vocabularies(self, names: Iterable[str], statistics: Statistics) -> None:
        """Writes the vocabularies that are large enough, and adds them to `statistics.large`."""
        for column in self.schema.named(sorted(names, key=self._index)):
            paths = [self._path("added", column.name, group) for group in range(self.groups)]
            counted = sum(storage.read_json(f"{path}.json") for path in paths)
            totals = pa.Table.from_batches(list(map(read_arrow, paths)), _COUNTS)
            if self.known:
                statistics.large[column.name] = self._extend(
                    column, self.known[column.name], totals, counted
                )
                continue
            kept = totals.sort_by(_COMMONEST_FIRST)[:MAX_IDS]
            counts, is_cut = kept["rows"].to_numpy(), totals.num_rows > MAX_IDS
            # The share of rows whose value would be in the vocabulary even without that row.
            coverage = counts[counts > (counts[-1] if is_cut else 2)].sum() / max(counted, 1)
            if not column.keeps_ids(kept.num_rows, coverage):
                continue
            values = ids.without_repeats(hashed(column, kept["value"].combine_chunks()))
            text = ids.as_lines(values)
            vocabulary = statistics.large[column.name] = Vocabulary(
                file=f"ids-{self._index(column.name)}.txt",
                digest=_digest(text),
                size=kept.num_rows,
                buckets=MAX_IDS // _IDS_PER_BUCKET if is_cut else 0,
                common=int((counts[:_MAX_COMMON] >= _COMMON_ROWS).sum()),
                coverage=coverage,
                has_hashes=ids.has_hashes(values),
                folder=self.folder,
            )
            storage.write_bytes(vocabulary.path, text)
