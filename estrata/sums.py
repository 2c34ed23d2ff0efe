"""Sums that merge in any order."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    """A weighted mean and variance, of one value or of an array of them."""

    weight: Any
    mean: Any
    variance: Any

    def __add__(self, other: "Moments") -> "Moments":
        # Chan, Golub and LeVeque's update, which stays exact far from zero.
        weight, gap = self.weight + other.weight, other.mean - self.mean
        share = other.weight / np.where(weight, weight, 1)
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        return Moments(weight, self.mean + share * gap, variance)


def sum_by_key(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Merges dictionaries, adding the values that share a key."""
    merged: dict[Any, Any] = {}
    for part in parts:
        for key, value in part.items():
            merged[key] = merged[key] + value if key in merged else value
    return merged
