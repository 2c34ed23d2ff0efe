"""A job's evaluation sample: its strata, its pilot, and the Beam transform that draws it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from estrata.columns.statistics import Statistics
from estrata.data.reserved import STRATUM
from estrata.sampling.pilot import Pilot
from estrata.sampling.strata import Design
from estrata.sampling.targets import ClassTarget, NumericTarget, Target
from estrata.sampling.transform import StratifiedSample
from trainer.data.manifest import Manifest
from trainer.data.schema import Schema


def sampling_target(schema: Schema) -> Target:
    names = tuple(label.name for label in schema.labels)
    return ClassTarget(names, schema.classes) if schema.class_labels else NumericTarget(names)


def plan_design(
    schema: Schema, size: int, shares: Mapping[str, Mapping[str, float]], from_part_of: int = 0
) -> Design:
    weight = schema.weight.name if schema.weight else None
    return Design.plan(sampling_target(schema), size, shares, weight, from_part_of)


def design_fields(design: Design) -> dict[str, Any]:
    return {name: value for name, value in vars(design).items() if name not in ("target", "weight")}


def stored_design(manifest: Manifest) -> Design:
    return dataclasses.replace(plan_design(manifest.table, 1, {}), **manifest.design)


def fit_pilot(
    schema: Schema, design: Design, statistics: Statistics, rows: pa.Table, seed: int
) -> Pilot:
    if design.parts:  # The part's own randomness limits what better strata could gain.
        return Pilot(schema.features, design.target, statistics, rows[:40_000], seed, most_trees=50)
    return Pilot(schema.features, design.target, statistics, rows, seed)


def sample_transform(design: Design, spread: Any, floor: Any, seed: int) -> StratifiedSample:
    return StratifiedSample(design.size, STRATUM, "neyman", spread, floor, seed=seed)
