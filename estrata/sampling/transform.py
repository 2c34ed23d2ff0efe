"""Stratified sampling of Arrow record batches in Beam.

Each row gets a random priority from its id and the seed, and each stratum gives the rows with the
smallest priorities. That choice does not depend on how rows are batched, ordered or retried.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from estrata.columns.statistics import as_floats
from estrata.data.arrow_files import from_bytes, to_bytes
from estrata.data.files.reader import nan_as_null
from estrata.data.reserved import ROW_ID, STRATUM, WEIGHT
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import Strata, allocate, ideal_sizes
from estrata.sums import Moments, sum_by_key
from estrata.types import Floats

_PRIORITY = "__priority__"

Allocation = Literal["proportional", "equal", "neyman"]
_StrataSource = str | Callable[[pa.RecordBatch], Any]
PerStratum = Mapping[Any, float] | Callable[[Any], float]

# For each stratum, a partial result keeps this many rows plus twice the stratum's share of the
# sample so far. A share only shrinks as rows are added, so too few are kept with a chance of 1e-9.
_SPARE_ROWS = 64
_FANOUT = 8
_NO_BOUND = np.iinfo(np.uint64).max


def _row_strata(batch: pa.RecordBatch, strata: _StrataSource) -> pa.Array:
    values = batch.column(strata) if isinstance(strata, str) else strata(batch)
    # NaN equals nothing, so it cannot name a stratum.
    return nan_as_null(values if isinstance(values, pa.Array) else pa.array(values))


def _encode(values: pa.Array) -> tuple[NDArray[np.int32], list[Hashable]]:
    encoded = values.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary.to_pylist()


def _integer_ids(ids: pa.Array) -> NDArray[np.integer]:
    if ids.null_count:
        raise ValueError("The row id column has missing values.")
    if pa.types.is_integer(ids.type):
        return ids.to_numpy()
    import pandas as pd

    text = ids.cast(pa.string()).to_numpy(zero_copy_only=False)
    return pd.util.hash_array(text, categorize=False)


def _lookup(table: PerStratum | float, stratum: Hashable) -> float:
    if isinstance(table, Mapping):
        return table[stratum]
    return table(stratum) if callable(table) else table


@dataclasses.dataclass
class _Candidates:
    """For each stratum: its row count, and every row whose priority is below its bound."""

    counts: dict[Hashable, int]
    bounds: dict[Hashable, int]
    spreads: dict[Hashable, float]
    rows: pa.Table

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"rows": to_bytes(self.rows)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, rows=from_bytes(state["rows"]))


class _Ranking(NamedTuple):
    """The candidates, sorted by stratum and then by priority."""

    indices: NDArray[np.int64]
    strata: NDArray[np.int64]
    priorities: NDArray[np.uint64]
    ranks: NDArray[np.int64]


def _rank(rows: pa.Table, names: list[Hashable]) -> _Ranking:
    local_ids, local_names = _encode(rows[STRATUM].combine_chunks())
    index = {name: i for i, name in enumerate(names)}
    id_of = np.array([index[name] for name in local_names], np.min_scalar_type(len(names)))
    stratum_ids = id_of[local_ids]
    priority = rows[_PRIORITY].to_numpy()
    order = np.argsort(priority)
    order = order[np.argsort(stratum_ids[order], kind="stable")]
    sizes = np.bincount(stratum_ids, minlength=len(names))
    ranks = np.arange(len(stratum_ids)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return _Ranking(order, stratum_ids[order], priority[order], ranks)


def _moments(batch: pa.RecordBatch, strata: _StrataSource, column: str) -> dict[Hashable, Moments]:
    ids, names = _encode(_row_strata(batch, strata))
    values = as_floats(batch.column(column))
    ids, values = ids[np.isfinite(values)], values[np.isfinite(values)]
    counts = np.bincount(ids, minlength=len(names))
    means = np.bincount(ids, values, len(names)) / np.maximum(counts, 1)
    variances = np.bincount(ids, (values - means[ids]) ** 2, len(names)) / np.maximum(counts, 1)
    return dict(zip(names, map(Moments, counts, means, variances), strict=True))


def _spreads(moments: dict[Hashable, Moments]) -> dict[Hashable, float]:
    # Rounded, so that the order in which a runner added the rows cannot move the allocation.
    return {name: float(f"{np.sqrt(each.variance):.5g}") for name, each in moments.items()}


@dataclasses.dataclass(eq=False)
class StratifiedSample(beam.PTransform):
    """Draws exactly `size` rows, or all if there are fewer, from a collection of record batches.

    The result is one batch, or none for no rows. It has two more columns: `STRATUM`, and `WEIGHT`,
    the number of rows that each stands for.

    Args:
        size: Rows to draw. Memory is proportional to this, plus 100 rows per stratum.
        strata: A column name, or a function from a batch to each row's stratum.
        allocation: Stratum sizes follow their row counts, are equal, or follow count times spread.
        spread: For Neyman allocation. Each stratum's standard deviation, as a mapping or function;
            or a column to measure it on, which makes the runner store and reread the input.
        floor: The fewest rows from a stratum, as a number, mapping or function. Two rows are the
            fewest that show a variance.
        row_id: A column that is unique to each row. Equal rows with different ids are drawn
            independently. `ReadTable` supplies the default.
        seed: The same seed and ids give the same sample.

    Example:
        with beam.Pipeline("FnApiRunner") as pipeline:
            rows = pipeline | ReadTable("trips-*.csv")
            sample = rows | StratifiedSample(10_000, "vendor", seed=1)
    """

    size: int
    strata: _StrataSource
    allocation: Allocation = "proportional"
    spread: str | PerStratum | None = None
    floor: PerStratum | float = 2
    row_id: str = ROW_ID
    seed: int = 0

    def __post_init__(self) -> None:
        super().__init__()
        if self.size < 1:
            raise ValueError(f"size must be at least 1, not {self.size!r}.")
        if self.allocation not in ("proportional", "equal", "neyman"):
            raise ValueError(
                f"allocation must be proportional, equal or neyman, not {self.allocation!r}."
            )
        if (self.allocation == "neyman") != (self.spread is not None):
            raise ValueError("Give spread with Neyman allocation, and only with it.")

    @classmethod
    def from_strata(cls, strata: Strata, seed: int) -> "StratifiedSample":
        """Draws as `strata` says, from batches that have each row's stratum in `STRATUM`."""
        return cls(
            strata.size,
            STRATUM,
            "neyman",
            spread=lambda stratum: strata.describe(stratum).spread,
            floor=lambda stratum: strata.describe(stratum).floor,
            seed=seed,
        )

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        spread: Any = self.spread
        if isinstance(spread, str):
            spreads = (
                batches
                | "Moments" >> beam.Map(_moments, self.strata, spread).with_output_types(Any)
                | "AddUp" >> beam.CombineGlobally(lambda parts: sum_by_key(parts))
                | "Spreads" >> beam.Map(lambda moments: _spreads(moments))
            )
            spread = beam.pvalue.AsSingleton(spreads)
        return (
            batches
            | "Candidates"
            >> beam.FlatMap(self._candidates, spread).with_output_types(tuple[int, Any])
            | "MergeSome" >> beam.CombinePerKey(lambda parts: self._merge(parts))
            | "Unkey" >> beam.Values()
            | "MergeAll"
            >> beam.CombineGlobally(lambda parts: self._merge(parts)).without_defaults()
            | "Draw" >> beam.Map(self._finish)
        )

    def _candidates(
        self, batch: pa.RecordBatch, spread: PerStratum | None
    ) -> Iterator[tuple[int, _Candidates]]:
        """Yields a batch's candidate rows, under one of several keys to avoid a hot key in Beam."""
        if not batch.num_rows:
            return
        if self.row_id not in batch.schema.names:
            raise ValueError(
                f"Rows need a unique id in the column {self.row_id!r}; ReadTable adds one."
            )
        strata = _row_strata(batch, self.strata)
        stratum_ids, names = _encode(strata)
        priority = priorities(_integer_ids(batch.column(self.row_id)), self.seed)
        counts = dict(zip(names, np.bincount(stratum_ids).tolist(), strict=True))
        spreads = {name: _lookup(1.0 if spread is None else spread, name) for name in names}
        candidates = _Candidates(counts, {}, spreads, pa.table({}))
        # Priorities are uniform, so a bound that keeps about enough rows needs no sorting.
        for name, needed in zip(*self._needed(candidates), strict=True):
            candidates.bounds[name] = min(int(1.5 * needed / counts[name] * 2**64), _NO_BOUND)
        bounds = np.array([candidates.bounds[name] for name in names], np.uint64)
        stale = [name for name in (STRATUM, WEIGHT) if name in batch.schema.names]
        rows = pa.table(batch).drop_columns(stale).append_column(STRATUM, strata)
        rows = rows.append_column(_PRIORITY, pa.array(priority))
        candidates.rows = rows.take(np.flatnonzero(priority < bounds[stratum_ids]))
        yield int(priority[0]) % _FANOUT, candidates

    def _merge(self, parts: Iterable[_Candidates | None]) -> _Candidates | None:
        merged = None
        for part in filter(None, parts):
            if merged is not None:
                counts = sum_by_key([merged.counts, part.counts])
                lower = {n: min(b, merged.bounds.get(n, b)) for n, b in part.bounds.items()}
                bounds = merged.bounds | lower
                rows = pa.concat_tables([merged.rows, part.rows], promote_options="default")
                part = self._prune(_Candidates(counts, bounds, merged.spreads | part.spreads, rows))
            merged = part
        return merged

    def _plan(self, candidates: _Candidates) -> tuple[list[Hashable], Floats, Floats, Floats]:
        if len(candidates.counts) > self.size:
            raise ValueError(
                f"A sample of {self.size:,} rows cannot cover {len(candidates.counts):,} strata."
            )
        names = sorted(candidates.counts, key=lambda name: (name is None, name))
        counts = np.array([candidates.counts[name] for name in names], np.float64)
        demand = counts * [candidates.spreads[name] for name in names]
        floors = np.array([_lookup(self.floor, name) for name in names], np.float64)
        return names, counts, np.ones_like(counts) if self.allocation == "equal" else demand, floors

    def _needed(self, candidates: _Candidates) -> tuple[list[Hashable], Floats]:
        names, counts, demand, floors = self._plan(candidates)
        share = ideal_sizes(counts, demand, np.zeros_like(counts), self.size)
        return names, np.ceil(np.maximum(2 * share, floors)) + _SPARE_ROWS

    def _prune(self, candidates: _Candidates) -> _Candidates:
        names, needed = self._needed(candidates)
        ranking = _rank(candidates.rows, names)
        bounds = np.array([candidates.bounds[name] for name in names], np.uint64)
        first_dropped = ranking.ranks == needed[ranking.strata]
        np.minimum.at(bounds, ranking.strata[first_dropped], ranking.priorities[first_dropped])
        rows = candidates.rows.take(ranking.indices[ranking.priorities < bounds[ranking.strata]])
        by_name = dict(zip(names, bounds.tolist(), strict=True))
        return _Candidates(candidates.counts, by_name, candidates.spreads, rows)

    def _finish(self, candidates: _Candidates) -> pa.RecordBatch:
        names, counts, demand, floors = self._plan(candidates)
        drawn = allocate(counts, demand, floors, self.size)
        ranking = _rank(candidates.rows, names)
        chosen = ranking.ranks < drawn[ranking.strata]
        has_repeats = len(np.unique(ranking.priorities)) < candidates.rows.num_rows
        if has_repeats or chosen.sum() < drawn.sum():
            raise ValueError(f"The column {self.row_id!r} repeats, so it cannot identify rows.")
        sample = candidates.rows.take(ranking.indices[chosen]).drop_columns([_PRIORITY])
        sample = sample.append_column(WEIGHT, pa.array((counts / drawn)[ranking.strata[chosen]]))
        return sample.combine_chunks().to_batches()[0]
