"""The default strata: how hard a cheap pilot model finds each evaluation row.

Rows that the pilot gets wrong are the ones whose loss varies most under the real model, so they
are drawn more often (compare Fogliato et al., arXiv 2406.07320). The pilot only chooses strata;
the weights make the estimates unbiased however poor it is.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.statistics import Statistics, as_floats
from estrata.data.reserved import PART_WEIGHT, ROW_ID, STRATUM, WEIGHT
from estrata.sampling.bins import MISSING
from estrata.sampling.randomness import priorities
from estrata.sampling.targets import Target
from estrata.types import Floats, Rows

GROUP_FLOOR = 50
_EASIEST, _HARDEST = -5, 14  # Powers of two of the mean loss.
# A stratum's number is band * _BAND + group * _LEVELS + level.
_LEVELS, _BAND = 100, 100_000_000
_LIGHTEST = -5  # The power of two of the mean weight at which the first band of weights starts.
LEFT_OUT = -1  # The stratum of a row outside the random part that the sample is drawn from.
_FEWEST_IN_PART, _PART_PER_DRAWN = 200_000, 20

# Gives each row's loss as a multiple of the mean loss. A pilot does, and so can any other model.
RelativeLoss = Callable[[Rows], Floats]


def slice_values(rows: Rows, name: str) -> pa.Array | pa.ChunkedArray:
    return rows.column(name).cast(pa.string()).fill_null(MISSING)


@dataclasses.dataclass(frozen=True)
class Design:
    """The strata of one job, fixed before any evaluation row is looked at.

    Attributes:
        groups: Rare classes and slice values, rarest first, as (column, value). Each is a stratum
            of its own, with a floor.
        octave: How many doublings of the pilot's loss one stratum spans.
        parts: The share of the rows that is given a stratum, for other rows and then for each
            group. Without any, all are (double sampling; Cochran, 1977, chapter 12).
        bands: How many bands of `data.weight` there are, each `band_octave` doublings wide.
    """

    target: Target
    weight: str | None
    size: int
    groups: tuple[tuple[str, str], ...]
    group_floor: int
    octave: float
    parts: tuple[float, ...] = ()
    bands: int = 1
    band_octave: float = 2.0

    @classmethod
    def plan(
        cls,
        target: Target,
        size: int,
        shares: Mapping[str, Mapping[str, float]],
        weight: str | None = None,
        from_part_of: int = 0,
    ) -> "Design":
        """`shares` gives, for the class and slice columns, each value's share of the rows.

        Given the number of rows, `from_part_of`, it bounds how many of them the pilot scores.
        """
        listed = [(share, name, value) for name in shares for value, share in shares[name].items()]
        rarest = [each for each in sorted(listed) if each[0] < min(4 * GROUP_FLOOR / size, 0.05)]
        rare = [(name, value) for _, name, value in rarest[: size // 20]]
        floor = min(GROUP_FLOOR, size // 4 // max(len(rare), 1))
        octave = 0.5 if size >= 2000 else 1.0 if size >= 300 else 3.0 if size >= 60 else 8.0
        parts = []
        if from_part_of > (most := max(_FEWEST_IN_PART, _PART_PER_DRAWN * size)):
            parts.append(most / from_part_of)
            for name, value in rare:
                needed = _PART_PER_DRAWN * GROUP_FLOOR / (shares[name][value] * from_part_of)
                parts.append(min(max(needed, parts[0]), 1.0))
        bands, band_octave = (8, 2.0) if size >= 2000 else (3, 4.0)
        if not weight or size < 300:  # Too few rows to spare any for more strata.
            bands = 1
        return cls(
            target, weight, size, tuple(rare), floor, octave, tuple(parts), bands, band_octave
        )

    @property
    def _separates_classes(self) -> bool:
        """Large samples give each of two classes its own strata, which steadies AUC."""
        return len(self.target.classes) == 2 and self.size >= 300

    def _first_hard_level(self, group: Any) -> Any:
        """A rare group's rows below this level are one stratum, which has the floor.

        Most rows of a rare class are hard for the pilot, so its line is drawn higher.
        """
        is_class = [False, False, *(name == self.target.names[0] for name, _ in self.groups)]
        if self.group_floor < 16:  # Too few rows to spare any for more strata.
            return _LEVELS
        return np.where(np.array(is_class)[group], *self.levels(np.array([32.0, 4.0])))

    def _rare_groups(self, rows: Rows) -> NDArray[np.int32]:
        """Each row's rarest group, counted from 2; or 0."""
        none = len(self.groups) + 2
        found = np.full(rows.num_rows, none, np.int32)
        for column in {name for name, _ in self.groups}:
            places = {v: place for place, (name, v) in enumerate(self.groups, 2) if name == column}
            among = pc.index_in(slice_values(rows, column), pa.array(list(places), pa.string()))
            own = np.array([*places.values(), none], np.int32)
            found = np.minimum(found, own[np.asarray(among.fill_null(len(places)))])
        return np.where(found < none, found, 0)

    def _part_of(self, groups: NDArray[np.int32]) -> Floats:
        return np.array(self.parts)[np.maximum(groups - 1, 0)]

    def assign(
        self, rows: Rows, statistics: Statistics, relative_loss: RelativeLoss | None, seed: int = 0
    ) -> NDArray[np.int32]:
        rare = self._rare_groups(rows)
        if not self.parts:
            return self._strata(rows, rare, statistics, relative_loss)
        chosen = priorities(rows.column(ROW_ID).to_numpy(), seed) <= self._part_of(rare) * 2.0**64
        strata = np.full(rows.num_rows, LEFT_OUT, np.int32)
        if chosen.any():
            strata[chosen] = self._strata(
                rows.filter(chosen), rare[chosen], statistics, relative_loss
            )
        return strata

    def for_all_rows(self, sample: pa.RecordBatch, rows: int) -> pa.RecordBatch:
        """Reweights a sample of the part, so that it stands for all the `rows`."""
        if not self.parts:
            return sample
        stands_for = 1 / self._part_of(sample[STRATUM].to_numpy() % _BAND // _LEVELS)
        weights = sample[WEIGHT].to_numpy() * stands_for
        is_thinned = stands_for > 1  # The size of their part is itself a matter of chance.
        if is_thinned.any():
            factor = (rows - weights[~is_thinned].sum()) / weights[is_thinned].sum()
            stands_for[is_thinned] = np.maximum(stands_for[is_thinned] * factor, 1)
        weights = sample[WEIGHT].to_numpy() * stands_for
        sample = sample.drop_columns([WEIGHT]).append_column(WEIGHT, pa.array(weights))
        return sample.append_column(PART_WEIGHT, pa.array(stands_for))

    def _strata(
        self,
        rows: Rows,
        rare: NDArray[np.int32],
        statistics: Statistics,
        relative_loss: RelativeLoss | None,
    ) -> NDArray[np.int32]:
        strata = self._by_label_or_loss(rows, rare, statistics, relative_loss)
        if self.bands == 1:
            return strata
        weights = as_floats(rows.column(self.weight))
        power = np.log2(np.maximum(weights / statistics.weight_mean, 1e-30))
        band = np.clip((power - _LIGHTEST) // self.band_octave, 0, self.bands - 1).astype(np.int32)
        return np.where(rare, strata, strata + band * _BAND)

    def _by_label_or_loss(
        self,
        rows: Rows,
        rare: NDArray[np.int32],
        statistics: Statistics,
        relative_loss: RelativeLoss | None,
    ) -> NDArray[np.int32]:
        truth = self.target.labels(rows)
        group = np.where(rare, rare, truth[:, 0].astype(np.int32) if self._separates_classes else 0)
        if relative_loss is None:
            level = self.target.levels(truth, statistics, min(self.size // 10, _LEVELS))
            return group * _LEVELS + np.where(group < 2, level, 0)
        level = self.levels(relative_loss(rows))
        first_hard = self._first_hard_level(group)
        coarse = max(1, round(3 / self.octave))
        in_group = np.where(
            level < first_hard, 0, first_hard + (level - first_hard) // coarse * coarse
        )
        return (group * _LEVELS + np.where(group < 2, level, in_group)).astype(np.int32)

    def levels(self, relative_losses: Floats) -> NDArray[np.int32]:
        power = np.clip(np.log2(np.maximum(relative_losses, 1e-30)), _EASIEST, _HARDEST)
        return ((power - _EASIEST) // self.octave).astype(np.int32)

    def relative_loss(self, stratum: int) -> float:
        """The pilot's loss in the middle of a stratum, as a multiple of the mean."""
        group, level = divmod(stratum % _BAND, _LEVELS)
        if group >= 2 and not level:
            return 4.0 if self.groups[group - 2][0] == self.target.names[0] else 0.7
        width = self.octave if group < 2 else max(3.0, self.octave)
        return float(2 ** (_EASIEST + level * self.octave + width / 2))

    def relative_weight(self, stratum: int) -> float:
        """`data.weight` in the middle of a stratum, as a multiple of the mean."""
        if self.bands == 1 or stratum % _BAND >= 2 * _LEVELS:
            return 1.0
        return float(2 ** (_LIGHTEST + (stratum // _BAND + 0.5) * self.band_octave))

    def spread(self, stratum: int) -> float:
        """The expected standard deviation of a row's weighted loss, up to a constant.

        Where the model and the pilot differ by noise, a squared error varies in proportion to its
        root. The constant keeps easy rows in the sample, which absolute error needs, and the
        square takes every one of the very hardest.
        """
        loss = self.relative_loss(stratum)
        variance = self.target.easy_row_variance + loss + 0.05 * loss**2
        return float(np.sqrt(variance) * self.relative_weight(stratum))

    def floor(self, stratum: int) -> int:
        group, level = divmod(stratum % _BAND, _LEVELS)
        return self.group_floor if group >= 2 and not level else 2

    def describe(self, stratum: int) -> str:
        group = stratum % _BAND // _LEVELS
        if group >= 2:
            return "{} = {}".format(*self.groups[group - 2])
        if self._separates_classes:
            return self.target.classes[group]
        return "other rows" if self.groups else "all rows"
