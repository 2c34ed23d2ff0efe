"""The default strata, which group rows by their loss under a cheap model, the pilot.

Rows that the pilot gets wrong are the ones whose loss varies most under the real model, so they
are drawn more often (compare Fogliato et al., arXiv 2406.07320). The pilot only chooses strata;
the weights make the estimates unbiased however poor it is.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from estrata.columns.statistics import Statistics, as_floats
from estrata.data.reserved import PART_WEIGHT, ROW_ID, STRATUM, WEIGHT
from estrata.sampling.bins import slice_values
from estrata.sampling.randomness import priorities
from estrata.sampling.strata import GROUP_FLOOR, StratumPlan
from estrata.sampling.targets import Target
from estrata.types import Floats, Rows

LEFT_OUT = -1  # The stratum of a row outside the random part that the sample is drawn from.
_MIN_LOG2_LOSS, _MAX_LOG2_LOSS = -5, 14  # Relative to the mean loss.
_MIN_LOG2_WEIGHT = -5  # Where the first band of weights starts, relative to the mean weight.
# A stratum's number is band * _BAND + group * _LEVELS + level.
_LEVELS, _BAND = 100, 100_000_000
_FIRST_RARE_GROUP = 2  # Groups 0 and 1 are the two classes, or else 0 is all other rows.
_MIN_IN_PART = 200_000
_PART_PER_DRAWN = 20  # The rows that are scored per row drawn.

# Gives each row's loss as a multiple of the mean loss. A pilot does, and so can any other model.
RelativeLoss = Callable[[Rows], Floats]


@dataclasses.dataclass(frozen=True)
class LossStrata:
    """Strata by rare group, by band of weights and by level of loss.

    Attributes:
        weight: The column of row weights, if there is one.
        by_loss: If false, the levels are those of the label, and no model is needed.
        groups: Rare classes and slice values, rarest first, as (column, value). Each has strata
            of its own, and at least `group_floor` rows.
        octave: How many doublings of the loss one level spans.
        parts: The share of the rows that is scored at all: first for common rows, and then for each
            rare group. If empty, every row is scored (double sampling; Cochran, 1977, chapter 12).
        bands: How many bands of weights there are, each `band_octave` doublings wide.
        other_labels: Columns besides the target's whose rare values are classes, not slices.
    """

    target: Target
    weight: str | None
    by_loss: bool
    size: int
    groups: tuple[tuple[str, str], ...]
    group_floor: int
    octave: float
    parts: tuple[float, ...]
    bands: int
    band_octave: float
    other_labels: tuple[str, ...] = ()

    @classmethod
    def plan(
        cls,
        target: Target,
        size: int,
        shares: Mapping[str, Mapping[str, float]],
        weight: str | None = None,
        by_loss: bool = True,
        total_rows: int = 0,
    ) -> "LossStrata":
        """Chooses strata that suit a sample of `size` rows.

        `shares` gives each value's share of the rows, for the class and slice columns. If
        `total_rows` is given and is large, only a random part of the rows will be scored.
        """
        listed = [(share, name, value) for name in shares for value, share in shares[name].items()]
        rarest = [each for each in sorted(listed) if each[0] < min(4 * GROUP_FLOOR / size, 0.05)]
        rare = tuple((name, value) for _, name, value in rarest[: size // 20])
        floor = min(GROUP_FLOOR, size // 4 // max(len(rare), 1))
        octave = 0.5 if size >= 2000 else 1.0 if size >= 300 else 3.0 if size >= 60 else 8.0
        parts = []
        if total_rows > (max_scored := max(_MIN_IN_PART, _PART_PER_DRAWN * size)):
            parts.append(max_scored / total_rows)
            for name, value in rare:
                needed = _PART_PER_DRAWN * GROUP_FLOOR / (shares[name][value] * total_rows)
                parts.append(min(max(needed, parts[0]), 1.0))
        bands, band_octave = (8, 2.0) if size >= 2000 else (3, 4.0)
        if not weight or size < 300:  # Too few rows to spare any for more strata.
            bands = 1
        return cls(
            target, weight, by_loss, size, rare, floor, octave, tuple(parts), bands, band_octave
        )

    @property
    def _separates_classes(self) -> bool:
        """Whether each of two classes gets its own strata, which steadies a large sample's AUC."""
        return len(self.target.classes) == 2 and self.size >= 300

    def _is_label(self, column: str) -> bool:
        return column in (self.target.names[0], *self.other_labels)

    def assign(
        self, rows: Rows, statistics: Statistics, relative_loss: RelativeLoss | None, seed: int = 0
    ) -> NDArray[np.int32]:
        """Returns each row's stratum. `seed` chooses the part that is scored."""
        rare, scored = self._rare_groups(rows), np.ones(rows.num_rows, bool)
        if self.parts:
            scored = priorities(rows[ROW_ID].to_numpy(), seed) <= self._part_shares(rare) * 2.0**64
            rows, rare = rows.filter(scored), rare[scored]
        strata = np.full(len(scored), LEFT_OUT, np.int32)
        if not rows.num_rows:
            return strata
        labels = self.target.labels(rows)
        classes = labels[:, 0].astype(np.int32) if self._separates_classes else 0
        groups = np.where(rare, rare, classes)
        if relative_loss is None:
            levels = self.target.levels(labels, statistics, min(self.size // 10, _LEVELS))
            levels = np.where(rare, 0, levels)
        else:
            levels = self.levels(relative_loss(rows))
            levels = np.where(rare, self._rare_levels(groups, levels), levels)
        strata[scored] = self._bands(rows, rare, statistics) * _BAND + groups * _LEVELS + levels
        return strata

    def _rare_groups(self, rows: Rows) -> NDArray[np.int32]:
        """Returns each row's rarest group, or 0 if it is in none."""
        no_group = _FIRST_RARE_GROUP + len(self.groups)
        rarest = np.full(rows.num_rows, no_group, np.int32)
        numbered = list(enumerate(self.groups, _FIRST_RARE_GROUP))
        for column in {name for name, _ in self.groups}:
            groups = {value: group for group, (name, value) in numbered if name == column}
            indices = pc.index_in(slice_values(rows, column), pa.array(list(groups), pa.string()))
            numbers = np.array([*groups.values(), no_group], np.int32)
            rarest = np.minimum(rarest, numbers[np.asarray(indices.fill_null(len(groups)))])
        return np.where(rarest < no_group, rarest, 0)

    def _part_shares(self, groups: NDArray[np.int32]) -> Floats:
        return np.array(self.parts)[np.maximum(groups - 1, 0)]

    def _bands(self, rows: Rows, rare: NDArray[np.int32], statistics: Statistics) -> np.ndarray:
        """Returns each row's band of weights. Rare groups are not divided by weight."""
        if self.bands == 1:
            return np.zeros_like(rare)
        power = np.log2(np.maximum(as_floats(rows[self.weight]) / statistics.weight_mean, 1e-30))
        bands = np.clip((power - _MIN_LOG2_WEIGHT) // self.band_octave, 0, self.bands - 1)
        return np.where(rare, 0, bands.astype(np.int32))

    def levels(self, relative_losses: Floats) -> NDArray[np.int32]:
        power = np.clip(np.log2(np.maximum(relative_losses, 1e-30)), _MIN_LOG2_LOSS, _MAX_LOG2_LOSS)
        return ((power - _MIN_LOG2_LOSS) // self.octave).astype(np.int32)

    def _rare_levels(self, groups: np.ndarray, levels: NDArray[np.int32]) -> np.ndarray:
        """Returns coarser levels for rare groups: 0 for ordinary rows, and a few for hard ones.

        Most rows of a rare class are hard for the pilot, so its hard levels start higher.
        """
        if self.group_floor < 16:  # Too few rows to spare any for more strata.
            return np.zeros_like(levels)
        is_class = np.array([False, False, *(self._is_label(name) for name, _ in self.groups)])
        first_hard = np.where(is_class[groups], *self.levels(np.array([32.0, 4.0])))
        width = max(1, round(3 / self.octave))
        return np.where(levels < first_hard, 0, first_hard + (levels - first_hard) // width * width)

    def reweight(self, sample: pa.RecordBatch, total_rows: int) -> pa.RecordBatch:
        """Scales the weights of a sample of the scored rows, so that it represents all the rows."""
        if not self.parts:
            return sample
        weights = sample[WEIGHT].to_numpy()
        part_weights = 1 / self._part_shares(sample[STRATUM].to_numpy() % _BAND // _LEVELS)
        # A part's size is random, so its weights are scaled to give the known total.
        if (is_thinned := part_weights > 1).any():
            totals = weights * part_weights
            factor = (total_rows - totals[~is_thinned].sum()) / totals[is_thinned].sum()
            part_weights[is_thinned] = np.maximum(part_weights[is_thinned] * factor, 1)
        sample = sample.drop_columns(WEIGHT).append_column(WEIGHT, pa.array(weights * part_weights))
        return sample.append_column(PART_WEIGHT, pa.array(part_weights))

    def rare_group(self, stratum: int) -> tuple[str, str] | None:
        """Returns the column and the value of a rare group's stratum, and None for any other."""
        index = stratum % _BAND // _LEVELS - _FIRST_RARE_GROUP
        return self.groups[index] if index >= 0 else None

    def _typical_loss(self, rare: tuple[str, str] | None, level: int) -> float:
        if rare and not level:
            return 4.0 if self._is_label(rare[0]) else 0.7
        width = max(3.0, self.octave) if rare else self.octave
        return float(2 ** (_MIN_LOG2_LOSS + level * self.octave + width / 2))

    def describe(self, stratum: int) -> StratumPlan:
        rare, level = self.rare_group(stratum), stratum % _LEVELS
        loss = self._typical_loss(rare, level) if self.by_loss else None
        # The variance has three terms. The constant keeps easy rows in the sample, which absolute
        # error needs. The linear term is how a squared error varies when the model and the pilot
        # differ by noise. The square makes the sample take all of the very hardest rows.
        variance = 1.0 if loss is None else self.target.easy_row_variance + loss + 0.05 * loss**2
        spread = float(np.sqrt(variance))
        if rare:
            return StratumPlan(" = ".join(rare), 2 if level else self.group_floor, spread, loss)
        if self.bands > 1:  # The weight in the middle of the band, as a multiple of the mean.
            spread *= 2 ** (_MIN_LOG2_WEIGHT + (stratum // _BAND + 0.5) * self.band_octave)
        name = "other rows" if self.groups else "all rows"
        if self._separates_classes:
            name = self.target.classes[stratum % _BAND // _LEVELS]
        return StratumPlan(name, 2, spread, loss)
