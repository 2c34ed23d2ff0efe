"""The gradients and hessians of the losses that boosted trees minimise. Pure NumPy."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from estrata.types import Floats, Reals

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
