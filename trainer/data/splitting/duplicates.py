"""Tells copies of a row from rows that are equal by chance, by counting pairs of equal rows.

A uniform sample keeps the same share of every kind of pair, so their ratios hold in any sample.
"""

import math

import numpy as np
import pyarrow as pa

from trainer.data.schema import Schema
from trainer.data.splitting import row_hashes
from trainer.data.splitting.row_hashes import Hashes

_FEW_COMBINATIONS = 1e6
_FEW_VALUES = 100
_MIN_PAIRS = 20


def _counts(hashes: Hashes) -> np.ndarray:
    return np.unique(hashes, return_counts=True)[1]


def _pairs(counts: np.ndarray) -> float:
    return float(counts @ (counts - 1.0)) / 2


def equal_pairs(hashes: Hashes) -> float:
    return _pairs(_counts(hashes))


def _features_repeat_by_chance(schema: Schema, rows: pa.Table, combinations: np.ndarray) -> bool:
    """Whether independent columns with these values would be equal about as often."""
    pairs, chance = math.comb(rows.num_rows, 2), 1.0
    for column in schema.features:
        counts = _counts(row_hashes.hash_columns(rows, [column.name]))
        chance *= _pairs(counts) / pairs
        # A nearly unique column repeats whenever the row is copied, so it is no evidence.
        is_nearly_unique = len(counts) > max(_FEW_VALUES, len(combinations) / 2)
        if is_nearly_unique or chance * _FEW_COMBINATIONS < 1:
            return False
    return _pairs(combinations) <= 3 * chance * pairs + 5


def repeats_are_natural(schema: Schema, rows: pa.Table) -> bool:
    """Whether equal rows are separate observations, which may fall on both sides."""
    features = row_hashes.hash_columns(rows, (column.name for column in schema.features))
    labels = row_hashes.hash_columns(rows, (column.name for column in schema.labels))
    combinations = _counts(features)
    alike, identical = _pairs(combinations), equal_pairs(features + labels)
    labels_agree = equal_pairs(labels) / max(math.comb(rows.num_rows, 2), 1)
    if rows.num_rows < 2 or labels_agree == 1:
        return False
    if labels_agree * _FEW_VALUES < 1:
        # A label with many values repeats naturally only where the features decide it.
        return 2 * identical > alike and _features_repeat_by_chance(schema, rows, combinations)
    # Copies share their label, so rows with equal features and different labels are not copies.
    differing = alike - identical
    explained = differing * labels_agree / (1 - labels_agree)
    if differing >= max(_MIN_PAIRS, rows.num_rows / 100) and identical <= 5 * explained:
        return True
    return _features_repeat_by_chance(schema, rows, combinations)


def common_rows(schema: Schema, rows: pa.Table) -> tuple[int, ...]:
    """The hashes of rows, such as all zeros, that are so common that every subset needs them."""
    hashes, counts = np.unique(row_hashes.hash_rows(schema, rows), return_counts=True)
    min_count = max(_MIN_PAIRS, rows.num_rows / 100, 10 * float(np.median(counts)))
    return tuple(hashes[counts >= min_count].tolist())
