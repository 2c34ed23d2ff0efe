"""Gradient-boosted oblivious trees, with a forest for each fold, and their losses. Pure NumPy.

All the nodes at one depth of an oblivious tree share one split, here called a question
(Prokhorenkova et al., "CatBoost", 2018). The answers are the bits of a leaf's number, so a graph
needs no branch to serve the tree. Splits and leaves take Newton steps (Chen and Guestrin,
"XGBoost", 2016).
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from estrata.types import Floats, Reals

DEPTH = 6
LEAVES = 2**DEPTH
_LEARNING_RATE = 0.25
_L2 = 1.0
_PATIENCE = 25
_MAX_BINS, _MIN_BINS, _ROWS_PER_BIN = 128, 16, 20
_MAX_IDS = 64
_CHUNK_CELLS = 2**17
# Each tree's splits are chosen on a random subset of rows and columns, for speed and variety.
_ROW_SHARE, _MAX_ROWS = 0.6, 6000
_COLUMN_SHARE, _MIN_COLUMNS, _MAX_COLUMNS = 0.6, 4, 20

Indices = NDArray[np.intp]
# Maps [rows, outputs] outputs to the gradients and hessians of each row's loss, in the same shape.
Derivatives = Callable[[Reals], tuple[Reals, Reals]]


def squared_error(labels: Floats, mean: Sequence[float], scale: Sequence[float]) -> Derivatives:
    """Half the squared error of outputs that predict the standardised labels."""
    targets = ((labels - mean) / scale).astype(np.float32)
    ones = np.ones_like(targets)
    return lambda outputs: (outputs - targets, ones)


def log_loss(class_ids: Reals, shares: Sequence[float]) -> Derivatives:
    """The log loss of outputs that are added to the logits of the classes' `shares`.

    Two classes have one output, the second class's. Otherwise each class has one.
    """
    log_shares = np.log(shares).astype(np.float32)
    is_binary = len(shares) == 2
    one_hot = (class_ids == ([1] if is_binary else np.arange(len(shares)))).astype(np.float32)

    def derivatives(outputs: Reals) -> tuple[Reals, Reals]:
        if is_binary:
            probabilities = 0.5 + 0.5 * np.tanh(0.5 * (outputs + (log_shares[1] - log_shares[0])))
        else:
            logits = outputs + log_shares
            powers = np.exp(logits - functools.reduce(np.maximum, logits.T)[:, None])
            probabilities = powers / np.einsum("ro->r", powers)[:, None]
        return probabilities - one_hot, probabilities * (1 - probabilities)

    return derivatives


class Forest(NamedTuple):
    """Question `q` is whether `low[q] <= values[columns[q]] <= high[q]`."""

    columns: NDArray[np.int32]
    low: Reals
    high: Reals
    questions: NDArray[np.int32]  # [DEPTH, trees]; the first answer is the leaf's highest bit.
    leaves: Reals  # [trees * LEAVES, outputs], to add up.


def predict(forest: Forest, values: Reals) -> Reals:
    """Returns [rows, outputs], from [columns, rows] values as `boost` takes them."""
    trees, width = forest.questions.shape[1], forest.leaves.shape[1]
    first_leaves = np.arange(trees)[:, None] * LEAVES
    outputs = np.empty((values.shape[1], width), np.float32)
    for start in range(0, len(outputs), length := max(_CHUNK_CELLS // (trees * width), 32)):
        asked = values[forest.columns, start : start + length]
        answers = ((forest.low[:, None] <= asked) & (asked <= forest.high[:, None])).view(np.uint8)
        leaf = functools.reduce(lambda leaf, bit: leaf + leaf + bit, answers[forest.questions])
        outputs[start : start + length] = forest.leaves.take(leaf + first_leaves, 0).sum(0)
    return outputs


def _bin_edges(values: Reals) -> Reals:
    """Returns the bins' upper ends, halfway between values. Missing values get their own bin."""
    known = np.sort(values[values > -np.inf])
    distinct = np.unique(known)
    max_bins = int(np.clip(len(values) // _ROWS_PER_BIN, _MIN_BINS, _MAX_BINS))
    below = np.arange(len(distinct))
    if len(distinct) > max_bins:
        quantiles = known[np.arange(max_bins) * len(known) // max_bins]
        below = np.unique(np.searchsorted(distinct, quantiles))
    below = below[below < len(distinct) - 1]
    missing = [-np.inf] if len(known) < len(values) else []
    return np.concatenate([missing, distinct[below] / 2 + distinct[below + 1] / 2, [np.inf]])


class _BinnedTable:
    """Binned columns. A bin's question is "at most this?" for a number, or "this?" for an id."""

    def __init__(self, values: Reals, numeric_count: int) -> None:
        self.bins: np.ndarray = np.empty(values.shape, np.uint8)
        lows, highs = [], []
        for column, cells in enumerate(values):
            if column < numeric_count:
                high = _bin_edges(cells)
                low = np.full(len(high), -np.inf)
                self.bins[column] = np.searchsorted(high, cells)
            else:
                ids, indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
                order = np.argsort(-counts, kind="stable")
                low = high = np.append(ids[order[:_MAX_IDS]], -1.0)  # The last is never asked.
                self.bins[column] = np.minimum(np.argsort(order), _MAX_IDS)[indices]
            lows.append(low)
            highs.append(high)
        self.sizes = np.array([len(high) for high in highs])
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.columns = np.repeat(np.arange(len(values)), self.sizes)
        self.low, self.high = np.concatenate(lows), np.concatenate(highs)
        self.numeric_count = numeric_count

    def answers(self, question: int) -> NDArray[np.bool_]:
        column = self.columns[question]
        bins, asked = self.bins[column], int(question - self.starts[column])
        return np.asarray(bins <= asked if column < self.numeric_count else bins == asked)


def _grow(
    table: _BinnedTable, rows: Indices, columns: Indices, gradients: Reals, hessians: Reals
) -> tuple[list[int], NDArray[np.uint8]]:
    """Returns the questions that most lower the loss of `rows`, and the leaf of every row."""
    sizes = table.sizes[columns]
    ends, width = np.cumsum(sizes), int(sizes.sum())
    questions = np.arange(width) + np.repeat(table.starts[columns] - ends + sizes, sizes)
    cells = table.bins[columns].take(rows, 1) + (ends - sizes)[:, None]
    numeric_bins = int(sizes[columns < table.numeric_count].sum())
    preceding = np.repeat(np.arange(len(columns)), sizes)[:numeric_bins]
    terms = np.stack([gradients[rows], hessians[rows]])

    def sums(indices: Indices, terms: Reals, leaves: int) -> Reals:
        """Sums the rows that answer yes, as [gradients and hessians, leaves, questions]."""
        repeated = np.tile(terms, len(columns))
        hist = np.stack([np.bincount(indices.ravel(), each, leaves * width) for each in repeated])
        hist = hist.reshape(2, leaves, width)
        totals = hist[..., : sizes[0]].sum(-1, keepdims=True)
        hist[..., :numeric_bins] = hist[..., :numeric_bins].cumsum(-1) - totals * preceding
        hist[..., -1:] = totals  # The last question is never asked, so it holds the totals.
        return hist.astype(np.float32)

    yes = sums(cells, terms, 1)
    chosen, leaf = [], np.zeros(table.bins.shape[1], np.uint8)
    for depth in range(DEPTH):
        no = yes[..., -1:] - yes
        gains = (yes[0] ** 2 / (np.abs(yes[1]) + _L2) + no[0] ** 2 / (np.abs(no[1]) + _L2)).sum(0)
        gains[ends - 1] = -1
        chosen.append(int(questions[gains.argmax()]))
        answers = table.answers(chosen[-1])
        if depth < DEPTH - 1:  # Only the smaller side is summed; the other is what is left.
            side = int(2 * np.count_nonzero(answers) < len(answers))
            smaller_side = np.flatnonzero(answers[rows] == side)
            indices = cells.take(smaller_side, 1) + leaf[rows[smaller_side]].astype(np.intp) * width
            part = sums(indices, terms.take(smaller_side, 1), 2**depth)
            halves = [yes - part, part] if side else [part, yes - part]
            yes = np.stack(halves, 2).reshape(2, -1, width)
        leaf = leaf * np.uint8(2) + answers
    return chosen, leaf


@dataclasses.dataclass
class _Fold:
    """One forest as it grows. `outputs` is the sum of its trees so far, as [rows, outputs]."""

    training_weights: Reals
    validation_weights: Reals
    outputs: Reals
    derivatives: Derivatives

    def __post_init__(self) -> None:
        self._training_rows = np.flatnonzero(self.training_weights)
        self._gradients, self._hessians = self.derivatives(self.outputs)

    def add_tree(
        self, table: _BinnedTable, random: np.random.Generator
    ) -> tuple[list[int], Reals, float]:
        """Returns the new tree's questions and leaves, and the change in the held-out loss."""
        gradients = self._gradients * self.training_weights[:, None]
        hessians = self._hessians * self.training_weights[:, None]
        count, outputs = len(table.sizes), gradients.shape[1]
        wanted = int(np.clip(round(_COLUMN_SHARE * count), _MIN_COLUMNS, _MAX_COLUMNS))
        columns = np.sort(random.permutation(count)[:wanted])
        # The questions are chosen for one output, drawn in proportion to its squared gradients.
        errors = np.einsum("ro,ro->o", gradients, gradients).astype(np.float64) + 1e-30
        leading = random.choice(outputs, p=errors / errors.sum())
        # Rows with large gradients are drawn more often and weigh less (Ibragimov and Gusev, 2019).
        sizes = np.abs(gradients[self._training_rows, leading])
        sizes += sizes.mean() + 1e-30
        expected = min(_ROW_SHARE * len(sizes), _MAX_ROWS)
        probabilities = np.minimum(sizes * (expected / sizes.sum()), 1)
        drawn = np.flatnonzero(random.random(len(probabilities), np.float32) < probabilities)
        rows, scales = self._training_rows[drawn], np.zeros(len(gradients), np.float32)
        scales[rows] = 1 / probabilities[drawn]
        questions, leaf = _grow(
            table, rows, columns, gradients[:, leading] * scales, hessians[:, leading] * scales
        )
        leaf = leaf.astype(np.intp)
        gradient_sums, hessian_sums = (
            np.column_stack([np.bincount(leaf, each, LEAVES) for each in terms.T])
            for terms in (gradients, hessians)
        )
        leaves = (-_LEARNING_RATE * gradient_sums / (hessian_sums + _L2)).astype(np.float32)
        step, before = leaves.take(leaf, 0), self._gradients
        self.outputs += step
        self._gradients, self._hessians = self.derivatives(self.outputs)
        # Integrate the gradient by the trapezoid rule, so that no loss function is needed.
        change = np.einsum("r,ro->", self.validation_weights, (before + self._gradients) * step) / 2
        return questions, leaves, float(change)


def boost(
    values: Reals,
    numeric_count: int,
    derivatives: Derivatives,
    outputs: int,
    weights: Reals,
    held_out: NDArray[np.bool_],
    rounds: int,
    seed: int,
) -> tuple[Forest, Reals]:
    """Fits a forest for each fold. All of them stop at the round that is best for held-out rows.

    Args:
        values: [columns, rows]: first `numeric_count` numeric columns, with -inf for a missing
            value, and then columns of ids.
        held_out: [folds, rows]: the rows that each fold does not train on.

    Returns:
        The mean of the forests, and each row's outputs from the forest that held it out.
    """
    table, random = _BinnedTable(values, numeric_count), np.random.default_rng(seed)
    zeros = np.zeros((len(weights), outputs), np.float32)
    folds = [_Fold(weights * ~mask, weights * mask, zeros.copy(), derivatives) for mask in held_out]
    questions, leaves = [], []
    out_of_fold = zeros.copy()
    loss, best_loss, best_round = 0.0, 0.0, 0
    for done in range(1, rounds + 1):
        for fold in folds:
            tree_questions, leaf_values, change = fold.add_tree(table, random)
            questions.append(tree_questions)
            leaves.append(leaf_values / len(folds))
            loss += change
        if loss < best_loss or done == 1:
            best_loss, best_round = loss, done
            for fold, mask in zip(folds, held_out, strict=True):
                np.copyto(out_of_fold, fold.outputs, where=mask[:, None])
        elif done - best_round >= _PATIENCE:
            break
    trees = best_round * len(folds)
    used, indices = np.unique(np.transpose(questions[:trees]), return_inverse=True)
    forest = Forest(
        table.columns[used].astype(np.int32),
        table.low[used],
        table.high[used],
        indices.reshape(DEPTH, trees).astype(np.int32),
        np.concatenate(leaves[:trees]),
    )
    return forest, out_of_fold
