"""Profiles each column's distribution in the training rows, for detecting drift."""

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
_TIME_CORRELATION = 0.95  # The rank correlation at which a column counts as following the time.
_ROWS_TO_CORRELATE = 50_000


class ColumnProfile(FrozenModel):
    model_config = ConfigDict(extra="ignore")  # Skips `is_text`, which 0.1.0 stored.

    cuts: list[Any]  # The bins' edges, or the commonest values.
    counts: list[int]  # The rows with no value, and then the rows in each bin.
    known: Any = None  # The vocabulary or the range, from `Column.domain`.
    strange_share: float = 0.0  # The share of similar new rows expected to be outside `known`.
    leak: str | None = None  # How the column gives the label away, if it does.
    large: Vocabulary | None = None  # The values that are too many for `known`.

    def is_out_of_domain(self, column: Column, values: pa.ChunkedArray) -> Any:
        is_unseen = column.is_out_of_domain(values, self.known)
        if self.large:
            is_unseen &= ids.is_unknown(self.large, column.row_id_text(values))
        return is_unseen

    def without_bins(self) -> "ColumnProfile":
        missing, *filled = self.counts
        return self.model_copy(update={"cuts": [], "counts": [missing, sum(filled)]})

    def without_end(self) -> "ColumnProfile":
        """Returns the profile of a time, whose later values are expected and so are not drift."""
        known = self.known and [self.known[0], None]
        return self.without_bins().model_copy(update={"known": known})


Profile = dict[str, ColumnProfile]


def bin_counts(column: Column, values: pa.ChunkedArray, cuts: list[Any], weights: Any) -> Any:
    bins = column.bin_indices(values, cuts) + 1 if cuts else 1
    return np.bincount(np.where(np.asarray(values.is_null()), 0, bins), weights, len(cuts) + 2)


def _rises_with(times: Floats, numbers: Floats) -> bool:
    known = np.isfinite(times) & np.isfinite(numbers)
    ranks = [np.searchsorted(np.sort(each[known]), each[known]) for each in (times, numbers)]
    both_vary = all(each.any() for each in ranks)
    return both_vary and bool(np.corrcoef(ranks[0], ranks[1])[0, 1] >= _TIME_CORRELATION)


def _time_columns(features: Sequence[Column], rows: pa.Table, time: str | None) -> set[str]:
    """Returns the `time` column and the features that rise with it, such as a departure date."""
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
    """Profiles the training rows. Returns JSON data for `read_profile`.

    Args:
        time: The column of a split by time. Later values of it are expected, and are not drift.
        leaks: For each column that gives the label away, the reason.
    """
    profile = {}
    time_columns = _time_columns(features, rows, time)
    for column in (*features, *labels):
        values = rows.column(column.name)
        safe_values = values  # The profile stores values, so round card numbers first.
        if column.is_amount and personal_data.are_cards(as_floats(values)).any():
            safe_values = pa.chunked_array([as_float32(as_floats(values))])
        if (cuts := column.bin_edges(safe_values)) is None:
            continue
        known = column.domain(safe_values, statistics)
        cuts = column.exportable_edges(cuts, known)
        if column.name in time_columns:
            cuts, known = [], known and [known[0], None]
        profile[column.name] = ColumnProfile(
            cuts=cuts,
            counts=bin_counts(column, values, cuts, None).tolist(),
            known=known,
            strange_share=0.0 if known is None else column.expected_out_of_domain(values, known),
            leak=(leaks or {}).get(column.name),
        ).model_dump(exclude_defaults=True)
    return profile


def add_vocabularies(
    features: Sequence[Column], statistics: Statistics, stored: dict[str, Any]
) -> dict[str, Any]:
    """Adds the large vocabularies to a stored profile. A numeric column keeps its range."""
    updated = {}
    for column in features:
        if column.name in statistics.large and not column.has_ordered_bins:
            entry, large = stored[column.name], statistics.large[column.name]
            filled = 1 - entry["counts"][0] / sum(entry["counts"])
            unseen = filled * (1 - large.coverage)
            updated[column.name] = entry | {"large": large.model_dump(), "strange_share": unseen}
    return stored | updated


def read_profile(path: str, vocabularies: str = "") -> Profile | None:
    """Reads a profile, or returns None. `vocabularies` is the large vocabularies' folder."""
    if (stored := storage.read_json(path)) is None:
        return None
    for entry in stored.values():
        if entry.get("large"):
            entry["large"]["folder"] = vocabularies
    return {name: ColumnProfile(**entry) for name, entry in stored.items()}


def for_export(features: Sequence[Column], profile: Profile) -> dict[str, Any]:
    """Returns the part of a profile that an export may hold.

    Labels are left out. So are columns without `known`, whose bins may quote private values.
    """
    return {
        column.name: entry.model_dump(exclude={"leak"})
        for column in features
        if (entry := profile.get(column.name)) and entry.known is not None
    }
