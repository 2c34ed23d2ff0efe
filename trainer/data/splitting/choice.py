"""Chooses a job's split, from its settings and a uniform sample of its labelled rows."""

import dataclasses
import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estrata.columns.statistics import as_floats
from estrata.errors import DataError
from estrata.types import Floats, Rows
from trainer.data.manifest import SplitRule
from trainer.data.schema import Schema
from trainer.data.splitting import duplicates, row_hashes
from trainer.data.splitting.splitter import LocatedRows, Splitter, has_value
from trainer.settings import Job, SplitBy

_BIRTH = re.compile(r"(?i)birth|(^|[^a-z])(dob|born|bday)($|[^a-z])")
_DAY = 86_400
_EPOCH = datetime.datetime(1970, 1, 1)
# The dates that parsers give to a time of day with no date: 1900-01-01 and 1970-01-01.
_PLACEHOLDER_DAYS = (-25_567, 0)
_MAX_UNDATED = 0.1
_RECENT = 0.9  # The quantile of the training times from which a row counts as recent.
_MIN_GROUPS = 10
_MIN_REPEATS = 0.05  # How many other rows must share a row's key, on average.
_ENOUGH_MINORITY_ROWS = 20  # With this many, the held-out rows should have a second class.


class _UnsuitableError(Exception):
    """Why a column cannot split these rows."""


def time_columns(schema: Schema) -> list[str]:
    return [c.name for c in schema.features if pa.types.is_timestamp(c.arrow_type)]


def _event_times(schema: Schema, rows: Rows) -> list[str]:
    """The columns that may hold a row's event time, likeliest first.

    Any other time of a row, such as a sign-up or an expiry, is the event time plus a varying gap,
    and so is more spread out.
    """
    spreads = {}
    for name in time_columns(schema):
        times = as_floats(rows.column(name))
        known = times[np.isfinite(times)]
        if _BIRTH.search(name) or len(known) < (1 - _MAX_UNDATED) * len(times):
            continue
        if not np.isin(known // _DAY, _PLACEHOLDER_DAYS).all() and np.ptp(known):
            spreads[name] = float(np.ptp(np.quantile(known, [0.05, 0.95])))
    narrowest = min(filter(None, spreads.values()), default=0)
    return sorted(spreads, key=lambda name: max(spreads[name], 1.25 * narrowest))


def _nearest_cut(ranks: Floats, fraction: float) -> float:
    """The highest rank to hold out. Ties stay together, and two rows stay to train on."""
    values, counts = np.unique(ranks, return_counts=True)
    held = np.cumsum(counts)
    highest = values[np.isfinite(values)].max(initial=-np.inf)
    is_possible = (held <= len(ranks) - 2) & (values < highest)
    if not is_possible.any():
        raise _UnsuitableError("it has too few different values")
    gaps = np.abs(held - fraction * len(ranks))
    return float(values[is_possible][np.argmin(gaps[is_possible])])


def _format_time(time: float, arrow_type: pa.DataType) -> str:
    if not pa.types.is_timestamp(arrow_type):
        return f"{time:.15g}"
    return str(np.datetime64(int(time // 1), "s")).replace("T", " ").removesuffix(" 00:00:00")


def _is_near(share: float, fraction: float, slack: float) -> bool:
    return fraction * (1 - 2 * slack) <= share <= fraction + (1 - fraction) * slack


@dataclasses.dataclass(frozen=True)
class SplitChooser:
    job: Job
    schema: Schema
    sample: LocatedRows
    total: int  # The number of rows that `sample` was drawn from.
    evaluation: Rows | None = None  # A sample of `data.eval`.

    def _suits_quantiles(self, time: str) -> bool:
        """Quantiles calibrated on other periods are too wide for rows from the training period."""
        if not self.job.model.quantiles or self.evaluation is None:
            return True
        training, given = (as_floats(r.column(time)) for r in (self.sample.rows, self.evaluation))
        return bool((given < np.nanquantile(training, _RECENT)).mean() <= 0.5)

    def _key_repeats(self) -> bool:
        if not self.schema.key:
            return False
        rows, name = self.sample.rows, self.schema.key.name
        keys = row_hashes.hash_columns(rows, [name])[has_value(rows.column(name))]
        repeats = 2 * duplicates.equal_pairs(keys) * self.total / rows.num_rows**2
        return repeats >= _MIN_REPEATS

    def _groups(self, name: str) -> int:
        return len(pc.unique(self.sample.rows.column(name)).drop_null())

    def _cut(self, split: SplitRule, start: datetime.datetime | None) -> SplitRule:
        fraction = self.job.data.eval_fraction
        ranks = Splitter(self.schema, split).ranks(self.sample)
        if split.time:
            cut = (start - _EPOCH).total_seconds() if start else -_nearest_cut(ranks, fraction)
            written = _format_time(cut, self.sample.rows.column(split.time).type)
            return split.model_copy(update={"cut": cut, "start": written})
        # A fixed cut keeps each row's subset as the data grows. Move it only if it misses by far.
        held = int((ranks <= fraction).sum())
        if held <= len(ranks) - 2 and _is_near(held / len(ranks), fraction, 0.25):
            return split.model_copy(update={"cut": fraction})
        return split.model_copy(update={"cut": _nearest_cut(ranks, fraction)})

    def _require_suitable(self, split: SplitRule) -> None:
        """Raises if an inferred split would give a poor evaluation."""
        if split.rule == "group" and (groups := self._groups(str(split.column))) < _MIN_GROUPS:
            raise _UnsuitableError(f"it has only {groups} values")
        if split.time and not self._suits_quantiles(split.time):
            raise _UnsuitableError(
                "the quantiles are to cover rows of data.eval, which are not later"
            )
        if split.cut is None:
            return
        splitter = Splitter(self.schema, split)
        is_held = splitter.is_held_out(splitter.ranks(self.sample))
        if not _is_near(float(is_held.mean()), self.job.data.eval_fraction, 0.4):
            raise _UnsuitableError(f"it would hold out {is_held.mean():.0%} of the rows")
        for name in self.schema.class_labels:
            labels = row_hashes.hash_columns(self.sample.rows, [name])
            others = len(labels) - np.unique(labels, return_counts=True)[1].max()
            if others and len(np.unique(labels[~is_held])) < 2:
                raise _UnsuitableError("it would leave one class to train on")
            if others >= _ENOUGH_MINORITY_ROWS and len(np.unique(labels[is_held])) < 2:
                raise _UnsuitableError("it would leave one class to evaluate on")

    def _split_by(self, setting: SplitBy, base: SplitRule) -> SplitRule:
        group, key = setting.group, self.schema.key
        if setting.time and key and self._key_repeats():
            group = key.name if self._groups(key.name) >= _MIN_GROUPS else None
        split = base.model_copy(update={"time": setting.time, "group": group})
        return split if self.job.data.eval else self._cut(split, setting.start)

    def _at_random(self, base: SplitRule) -> SplitRule:
        try:
            return self._split_by(SplitBy(), base)
        except _UnsuitableError:  # Nearly all the rows are copies of one.
            return self._split_by(SplitBy(), base.model_copy(update={"repeats_are_natural": True}))

    def choose(self) -> SplitRule:
        split, group = self._choose(), self.job.eval.group
        if not group or split.column or self.job.data.eval:
            return split
        note = (
            f"Ranking metrics see only the held-out rows of each {group!r}; to rank whole ones, "
            f"set data.split: {{group: {group}}}."
        )
        # An inferred split has already said why it could not use the group.
        return split.model_copy(update={"notes": (note,)}) if self.job.data.split else split

    def _choose(self) -> SplitRule:
        rows = pa.table(self.sample.rows)
        is_natural = duplicates.repeats_are_natural(self.schema, rows)
        base = SplitRule(
            seed=self.job.seed,
            repeats_are_natural=is_natural,
            common_rows=() if is_natural else duplicates.common_rows(self.schema, rows),
        )
        if (given := self.job.data.split) and not given.column:
            return self._at_random(base)
        if given:
            try:
                return self._split_by(given, base)
            except _UnsuitableError as why:
                raise DataError(
                    f"data.split: {given.column!r} cannot split the rows: {why}."
                ) from None
        candidates = [SplitBy(time=name) for name in _event_times(self.schema, rows)]
        if self.schema.key and self._key_repeats():
            candidates.append(SplitBy(group=self.schema.key.name))
        if (by_group := SplitBy(group=self.job.eval.group)).group and by_group not in candidates:
            candidates.append(by_group)
        notes = []
        for setting in candidates:
            try:
                self._require_suitable(split := self._split_by(setting, base))
            except _UnsuitableError as why:
                notes.append(f"{setting.column!r} was not used, since {why}.")
            else:
                break
        else:
            split = self._at_random(base)
        if split.time and split.group:
            notes.append(
                f"A {split.group!r} can be on both sides; to measure on new ones, set data.split: "
                f"{{group: {split.group}}}."
            )
        return split.model_copy(update={"notes": tuple(notes[-3:])})
