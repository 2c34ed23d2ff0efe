"""What each column looked like in the training rows, so that other rows can be compared with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ConfigDict

from estrata import storage
from estrata.columns import ids, personal_data
from estrata.columns.kinds import Column
from estrata.columns.statistics import Statistics, Vocabulary, as_float32, as_floats
from estrata.types import Floats
from estrata.validation import FrozenModel

EXPORTED = "assets.extra/profile.json"
_IN_STEP = 0.95  # A rank correlation.
_ROWS_TO_CORRELATE = 50_000


class ColumnProfile(FrozenModel):
    model_config = ConfigDict(extra="ignore")  # Release 0.1.0 also noted `is_text`.

    cuts: list[Any]
    counts: list[int]  # Of missing values, and then of each bin.
    known: Any = None  # What `Column.known` gave.
    strange_share: float = 0.0  # What to expect of new rows that are like the training rows.
    leak: str | None = None
    large: Vocabulary | None = None  # With the values that are too many for `known`.

    def is_strange(self, column: Column, values: pa.ChunkedArray) -> Any:
        found = column.is_out_of_domain(values, self.known)
        if self.large:
            found &= ids.is_unknown(self.large, column.row_id_text(values))
        return found

    def without_bins(self) -> "ColumnProfile":
        missing, *filled = self.counts
        return self.model_copy(update={"cuts": [], "counts": [missing, sum(filled)]})


Profile = dict[str, ColumnProfile]


def bin_counts(column: Column, values: pa.ChunkedArray, cuts: list[Any], weights: Any) -> Any:
    bins = np.where(
        np.asarray(values.is_null()), 0, column.bin_indices(values, cuts) + 1 if cuts else 1
    )
    return np.bincount(bins, weights, len(cuts) + 2)


def _rises_with(times: Floats, numbers: Floats) -> bool:
    known = np.isfinite(times) & np.isfinite(numbers)
    ranks = [np.searchsorted(np.sort(each[known]), each[known]) for each in (times, numbers)]
    return all(each.any() for each in ranks) and bool(
        np.corrcoef(ranks[0], ranks[1])[0, 1] >= _IN_STEP
    )


def _advancing(features: Sequence[Column], rows: pa.Table, time: str | None) -> set[str]:
    """The time of a time split, and the features that tell the time too, such as a departure."""
    if time is None:
        return set()
    rows = rows[:_ROWS_TO_CORRELATE]
    times = as_floats(rows[time])
    ordered = [column.name for column in features if column.has_ordered_bins]
    return {time, *(name for name in ordered if _rises_with(times, as_floats(rows[name])))}


def build_profile(
    features: Sequence[Column],
    labels: Sequence[Column],
    statistics: Statistics,
    rows: pa.Table,
    time: str | None = None,
    leaks: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """As it is stored. Later values of `time` are what the model is for, and so are no change."""
    outlines = {}
    advancing = _advancing(features, rows, time)
    for column in (*features, *labels):
        values = rows.column(column.name)
        quoted = values
        if column.is_amount and personal_data.are_cards(as_floats(values)).any():
            quoted = pa.chunked_array([as_float32(as_floats(values))])
        if (cuts := column.bin_edges(quoted)) is None:
            continue
        known = column.domain(quoted, statistics)
        cuts = column.exportable_edges(cuts, known)
        if column.name in advancing:
            cuts, known = [], known and [known[0], None]
        outlines[column.name] = ColumnProfile(
            cuts=cuts,
            counts=bin_counts(column, values, cuts, None).tolist(),
            known=known,
            strange_share=0.0 if known is None else column.expected_out_of_domain(values, known),
            leak=(leaks or {}).get(column.name),
        ).model_dump(exclude_defaults=True)
    return outlines


def with_large(
    features: Sequence[Column], statistics: Statistics, stored: dict[str, Any]
) -> dict[str, Any]:
    """Adds the large vocabularies, which are counted later. A number keeps its range."""
    more = {}
    for column in features:
        if column.name in statistics.large and not column.has_ordered_bins:
            outline, large = stored[column.name], statistics.large[column.name]
            filled = 1 - outline["counts"][0] / sum(outline["counts"])
            strange_share = filled * (1 - large.coverage)
            more[column.name] = outline | {
                "large": large.model_dump(),
                "strange_share": strange_share,
            }
    return stored | more


def read_profile(path: str, vocabularies: str = "") -> Profile | None:
    """`vocabularies` is the folder of the large ones."""
    if (stored := storage.read_json(path)) is None:
        return None
    for outline in stored.values():
        if outline.get("large"):
            outline["large"]["folder"] = vocabularies
    return {name: ColumnProfile(**outline) for name, outline in stored.items()}


def for_export(features: Sequence[Column], outlines: Profile) -> dict[str, Any]:
    """Only the features. An outline without `known` may name values that no vocabulary has."""
    return {
        column.name: outline.model_dump(exclude={"leak"})
        for column in features
        if (outline := outlines.get(column.name)) and outline.known is not None
    }
