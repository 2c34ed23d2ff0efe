"""The mixed rows whose outputs give Shapley values, and how those outputs are combined.

A coalition is a set of inputs. Its mixed row has those inputs from the row to explain, and the
others from a reference row. An input's value is a weighted sum of the changes that it makes when it
joins a coalition. The changes from one reference row telescope, so the values always add up.
"""

import math
from typing import NamedTuple

import numpy as np

from estrata.types import Floats


class Coalitions(NamedTuple):
    """Coalitions, each with a reference row, and the steps by which one input joins them."""

    members: np.ndarray  # [inputs, coalitions], boolean.
    references: np.ndarray  # Each coalition's reference row.
    before: np.ndarray  # For each step, the coalition without the input,
    after: np.ndarray  # the coalition with it,
    joining: np.ndarray  # the input,
    weights: Floats  # and the step's weight. An input's weights add up to 1.

    def values(self, outputs: Floats) -> Floats:
        """Returns each input's Shapley value, given each coalition's output."""
        changes = outputs[self.after] - outputs[self.before]
        return np.bincount(self.joining, self.weights * changes).astype(np.float64)


def every_coalition(inputs: int, references: int) -> Coalitions:
    """Gives exact values. A step from s inputs of d has the weight s! (d - s - 1)! / d!."""
    members = np.arange(1 << inputs) >> np.arange(inputs)[:, None] & 1 == 1
    joining, before = np.nonzero(~members)
    by_size = np.array([1 / (inputs * math.comb(inputs - 1, size)) for size in range(inputs)])
    starts = np.arange(references)[:, None] << inputs
    return Coalitions(
        np.tile(members, references),
        np.repeat(np.arange(references), 1 << inputs),
        (starts + before).ravel(),
        (starts + before + (1 << joining)).ravel(),
        np.tile(joining, references),
        np.tile(by_size[members.sum(0)[before]] / references, references),
    )


def sampled_coalitions(
    inputs: int, references: int, pairs: int, random: np.random.Generator
) -> Coalitions:
    """Adds the inputs one by one, in `pairs` random orders for each reference row, and in reverse.

    An order and its reverse are exact for a model whose inputs interact only two at a time.
    """
    orders = random.permuted(np.tile(np.arange(inputs), (references * pairs, 1)), axis=1)
    orders = np.stack([orders, orders[:, ::-1]], 1).reshape(-1, inputs)
    members = np.argsort(orders).T[:, :, None] < np.arange(inputs + 1)
    before = (np.arange(len(orders))[:, None] * (inputs + 1) + np.arange(inputs)).ravel()
    return Coalitions(
        members.reshape(inputs, -1),
        np.repeat(np.arange(references), 2 * pairs * (inputs + 1)),
        before,
        before + 1,
        orders.ravel(),
        np.full(len(before), 1 / len(orders)),
    )


def _pairs(references: int, orders: int) -> int:
    return max(round(orders / (2 * references)), 1)


def tries_all(inputs: int, references: int, orders: int) -> bool:
    """Whether every coalition costs at most twice as much as `orders` sampled orders."""
    return (1 << inputs) - 2 <= 4 * _pairs(references, orders) * inputs


def choose_coalitions(
    inputs: int, references: int, orders: int, random: np.random.Generator
) -> Coalitions:
    if tries_all(inputs, references, orders):
        return every_coalition(inputs, references)
    return sampled_coalitions(inputs, references, _pairs(references, orders), random)
