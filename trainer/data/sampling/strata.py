"""The default strata: how hard a cheap pilot model finds each evaluation row.

Rows that the pilot gets wrong are the ones whose loss varies most under the real model, so they
are drawn more often (compare Fogliato et al., arXiv 2406.07320). The pilot only chooses strata;
the weights make the estimates unbiased however poor it is.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data import stored as stats
from trainer.data.schema import Schema

Floats = NDArray[np.float64]
Rows: TypeAlias = pa.RecordBatch | pa.Table

GROUP_FLOOR = 50
_PILOT_ROWS = 100_000
_PILOT_CELLS = 2_000_000
_PILOT_CLASSES = 8
_EASIEST, _HARDEST = -5, 14  # Powers of two of the mean loss.
_LEVELS = 100  # A stratum's number is group * _LEVELS + level.


def slice_values(rows: Rows, name: str) -> pa.Array | pa.ChunkedArray:
    return rows.column(name).cast(pa.string()).fill_null("(missing)")


class Pilot:
    """Boosted trees, fitted on training rows only."""

    def __init__(
        self, schema: Schema, statistics: stats.Statistics, rows: pa.Table, seed: int
    ) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        self._schema, self._statistics = schema, statistics
        rows = rows[: min(_PILOT_ROWS, _PILOT_CELLS // len(schema.features) // len(schema.labels))]
        features = self._features(rows)
        labels = stats.label_matrix(schema, rows)
        self._informative = np.fmax.reduce(features) > np.fmin.reduce(features)
        is_coded = np.arange(features.shape[1]) >= features.shape[1] - len(statistics.vocabularies)
        features, coded = features[:, self._informative], is_coded[self._informative]
        settings = {
            "learning_rate": 0.2,
            "max_iter": int(np.clip(len(labels) // 600, 25, 150)),
            "early_stopping": False,
            "l2_regularization": 1.0,
            "random_state": seed,
        }
        self._models: list[Any] = []
        if not features.size:
            pass
        elif schema.task == "regression":
            for label in labels.T:
                model = HistGradientBoostingRegressor(categorical_features=coded, **settings)
                self._models.append(model.fit(features, label))
        elif len(schema.classes) > _PILOT_CLASSES:
            # One model, of whether a label is the row's own or another's, whatever the classes.
            decoys = np.random.default_rng(seed).permutation(labels)
            pairs = np.hstack(
                [np.vstack([features, features]), np.minimum(np.vstack([labels, decoys]), 254)]
            )
            model = HistGradientBoostingClassifier(categorical_features=[*coded, True], **settings)
            self._models.append(model.fit(pairs, np.arange(len(pairs)) < len(labels)))
        elif len(np.unique(labels)) > 1:
            model = HistGradientBoostingClassifier(categorical_features=coded, **settings)
            self._models.append(model.fit(features, labels[:, 0].astype(int)))
        self._mean_losses = np.maximum(self._losses(rows[:20_000]).mean(0), 1e-12)

    def _features(self, rows: Rows) -> Floats:
        with np.errstate(invalid="ignore"):
            numbers = stats.number_matrix(stats.numeric_columns(self._schema), rows)
            derived = stats.derive_quantities(self._schema, numbers.T).values()
        # Of an array, the pilot sees only the mean of each of its first channels.
        means = [
            stats.array_values(c, rows).reshape(rows.num_rows, -1, c.shape[-1])[..., :32].mean(1)
            for c in self._schema.of_kind("array")
        ]
        codes = stats.code_matrix(self._schema, self._statistics, rows)
        return np.clip(
            np.column_stack([*derived, *means, np.where(codes < 255, codes, stats.UNSEEN)]),
            -1e300,
            1e300,
        )

    def _losses(self, rows: Rows) -> Floats:
        features = self._features(rows)[:, self._informative]
        labels = stats.label_matrix(self._schema, rows)
        expected = np.array(self._statistics.label_mean)
        if self._schema.task == "regression":
            if self._models:
                expected = np.column_stack([model.predict(features) for model in self._models])
            return (labels - expected) ** 2
        classes = labels[:, 0].astype(int)
        chance = expected[classes]
        if self._models and len(expected) > _PILOT_CLASSES:
            odds = np.exp(
                self._models[0].decision_function(np.hstack([features, np.minimum(labels, 254)]))
            )
            chance = np.minimum(chance * odds, 0.99)
        elif self._models:
            chances = np.zeros((len(classes), len(expected)))
            chances[:, self._models[0].classes_] = self._models[0].predict_proba(features)
            chance = chances[np.arange(len(classes)), classes]
        return -np.log(np.maximum(chance, 1e-6))[:, None]

    def relative_loss(self, rows: Rows) -> Floats:
        """Each row's loss as a multiple of the mean, averaged over outputs."""
        losses = self._losses(rows)
        if self._schema.task == "classification":
            # Log loss has a scale of its own: a sure pilot's small mean would exaggerate the rest.
            return losses[:, 0] / max(self._mean_losses[0], 0.25)
        return (losses / self._mean_losses).mean(1)


@dataclasses.dataclass(frozen=True)
class Design:
    """The strata of one job, fixed before any evaluation row is looked at.

    Attributes:
        groups: Rare classes and slice values, rarest first, as (column, value). Each is a stratum
            of its own, with a floor.
        octave: How many doublings of the pilot's loss one stratum spans.
    """

    schema: Schema
    size: int
    groups: tuple[tuple[str, str], ...]
    group_floor: int
    octave: float

    @classmethod
    def plan(cls, schema: Schema, size: int, shares: Mapping[str, Mapping[str, float]]) -> "Design":
        """`shares` gives, for the class and slice columns, each value's share of the rows."""
        listed = sorted(
            (share, name, value) for name in shares for value, share in shares[name].items()
        )
        rare = [
            (name, value)
            for share, name, value in listed
            if share * size < 4 * GROUP_FLOOR and share < 0.05
        ]
        rare = rare[: size // 20]
        floor = min(GROUP_FLOOR, size // 4 // max(len(rare), 1))
        octave = 0.5 if size >= 2000 else 1.0 if size >= 300 else 3.0 if size >= 60 else 8.0
        return cls(schema, size, tuple(rare), floor, octave)

    @property
    def _sides(self) -> int:
        """Large samples also separate two classes, which steadies AUC."""
        return 2 if len(self.schema.classes) == 2 and self.size >= 300 else 1

    def _first_hard_level(self, group: Any) -> Any:
        """A rare group's rows below this level are one stratum, which has the floor.

        Most rows of a rare class are hard for the pilot, so its line is drawn higher.
        """
        is_class = [False, False, *(name == self.schema.labels[0].name for name, _ in self.groups)]
        if self.group_floor < 16:  # Too few rows to spare any for more strata.
            return _LEVELS
        return np.where(np.array(is_class)[group], *self.levels(np.array([32.0, 4.0])))

    def assign(
        self, rows: Rows, statistics: stats.Statistics, pilot: Pilot | None
    ) -> NDArray[np.int32]:
        labels = stats.label_matrix(self.schema, rows)[:, 0]
        group = labels.astype(np.int32) if self._sides == 2 else np.zeros(len(labels), np.int32)
        for place, (name, value) in reversed(list(enumerate(self.groups, 2))):
            group[np.asarray(pc.equal(slice_values(rows, name), value))] = place
        if pilot is None:
            return group * _LEVELS + self._label_level(labels, statistics) * (group < 2)
        level = self.levels(pilot.relative_loss(rows))
        first_hard = self._first_hard_level(group)
        coarse = max(1, round(3 / self.octave))
        in_group = np.where(
            level < first_hard, 0, first_hard + (level - first_hard) // coarse * coarse
        )
        return (group * _LEVELS + np.where(group < 2, level, in_group)).astype(np.int32)

    def levels(self, relative_losses: Floats) -> NDArray[np.int32]:
        power = np.clip(np.log2(np.maximum(relative_losses, 1e-30)), _EASIEST, _HARDEST)
        return ((power - _EASIEST) // self.octave).astype(np.int32)

    def _label_level(self, labels: Floats, statistics: stats.Statistics) -> NDArray[np.int32]:
        most = min(self.size // 10, _LEVELS)
        if self.schema.task == "classification":
            return labels.astype(np.int32) % most
        spread = (labels - statistics.label_mean[0]) / statistics.label_scale[0]
        return np.digitize(spread, np.linspace(-2, 3, min(most, 16) - 1)).astype(np.int32)

    def relative_loss(self, stratum: int) -> float:
        """The pilot's loss in the middle of a stratum, as a multiple of the mean."""
        group, level = divmod(stratum, _LEVELS)
        if group >= 2 and not level:
            return 4.0 if self.groups[group - 2][0] == self.schema.labels[0].name else 0.7
        width = self.octave if group < 2 else max(3.0, self.octave)
        return float(2 ** (_EASIEST + level * self.octave + width / 2))

    def spread(self, stratum: int) -> float:
        """The expected standard deviation of a row's loss, up to a constant.

        Where the model and the pilot differ by noise, a squared error varies in proportion to its
        root. The constant keeps easy rows in the sample, which absolute error needs, and the
        square takes every one of the very hardest.
        """
        loss = self.relative_loss(stratum)
        base = 0.4 if self.schema.task == "regression" else 0.02
        return float(np.sqrt(base + loss + 0.05 * loss**2))

    def floor(self, stratum: int) -> int:
        return self.group_floor if stratum >= 2 * _LEVELS and stratum % _LEVELS == 0 else 2

    def describe(self, stratum: int) -> str:
        group = stratum // _LEVELS
        if group >= 2:
            return "{} = {}".format(*self.groups[group - 2])
        if self._sides == 2:
            return self.schema.classes[group]
        return "other rows" if self.groups else "all rows"
