"""The metrics of `own_models` in NumPy, as functions of sums, so that a row is scored only once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_softmax

Totals = dict[str, np.ndarray]
_THRESHOLDS = np.r_[-1e-7, np.arange(1, 199) / 199, 1 + 1e-7]  # Those of Keras's AUC.


class Scores(NamedTuple):
    """`means` has each row's term of each mean. `from_counts` takes the rows in each cell."""

    means: dict[str, np.ndarray]
    cells: np.ndarray
    cell_count: int
    from_counts: Callable[[np.ndarray], dict[str, float]]

    def totals(self, files: Sequence[np.ndarray]) -> Totals:
        rows, file = np.concatenate(files), np.repeat(range(len(files)), [*map(len, files)])
        cells = file * self.cell_count + self.cells[rows]
        counts = np.bincount(cells, minlength=len(files) * self.cell_count)
        sums = np.column_stack([np.bincount(file, each[rows]) for each in self.means.values()])
        return {"counts": counts.reshape(len(files), -1), "sums": sums}

    def values(self, totals: Totals) -> dict[str, Any]:
        means = dict(zip(self.means, totals["sums"] / totals["counts"].sum(), strict=True))
        return {k: np.float32(v) for k, v in (means | self.from_counts(totals["counts"])).items()}

    def unweighted(self, rows: np.ndarray) -> dict[str, Any]:
        return self.values({name: each[0] for name, each in self.totals([rows]).items()})


def _binary_metrics(counts: np.ndarray) -> dict[str, float]:
    counts = counts.reshape(2, 2, -1)  # By label, by decision and by threshold.
    (_, false), (missed, found) = counts.sum(2)
    fp, tp = counts.sum(1)[:, ::-1].cumsum(1)[:, ::-1]
    flagged, gained = tp + fp, -np.diff(tp)
    slope = gained / np.maximum(-np.diff(flagged), 1e-30)
    ratio = np.where(flagged[1:] > 0, flagged[:-1] / np.maximum(flagged[1:], 1e-30), 1)
    areas = slope * (gained + (tp[1:] - slope * flagged[1:]) * np.log(ratio))
    return {
        "auc": -np.diff(fp) @ (tp[1:] + tp[:-1]) / (2 * tp[0] * fp[0]),
        "auc_precision_recall": areas.sum() / tp[0],
        "precision": found / (found + false or 1),
        "recall": found / (found + missed),
    }


def binary(labels: np.ndarray, logits: np.ndarray) -> Scores:
    logits = logits[:, 0]
    means = {"loss": np.logaddexp(0, logits) - labels * logits, "prediction/mean": expit(logits)}
    means["accuracy"] = (logits > 0) == labels
    cells = (2 * labels + (logits > 0)) * 200 + np.searchsorted(_THRESHOLDS, expit(logits)) - 1
    return Scores(means, cells, 800, _binary_metrics)


def regression(labels: np.ndarray, predicted: np.ndarray) -> Scores:
    means = {"loss": (predicted[:, 0] - labels) ** 2, "prediction/mean": predicted[:, 0]}
    return Scores(means, np.zeros(len(labels), int), 1, lambda counts: {})


def classes(labels: np.ndarray, logits: np.ndarray) -> Scores:
    width, at_label = logits.shape[1], (np.arange(len(labels)), labels)
    means = {"loss": -log_softmax(logits, 1)[at_label], "accuracy": logits.argmax(1) == labels}
    means["top_2"] = (logits > logits[at_label][:, None]).sum(1) < 2

    def from_counts(counts: np.ndarray) -> dict[str, float]:
        confusion = counts.reshape(width, width)
        hits, guessed = np.diag(confusion), confusion.sum(0)
        iou = hits / (guessed + confusion.sum(1) - hits)
        return {"mean_iou": iou.mean(), "precision_of_2": hits[2] / guessed[2]}

    return Scores(means, width * labels + logits.argmax(1), width**2, from_counts)
