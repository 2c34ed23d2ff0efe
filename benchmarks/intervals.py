"""How often the interval for new data holds the truth, and what the exact pass's totals cost."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn import metrics as sk

from benchmarks.common import print_table
from estrata.evaluation import totals
from estrata.sums import sum_by_key
from tests.simulated import GROUP_METRICS, SOURCES, coverage, group_coverage

SETS = 500
BATCH = 100_000


def _microseconds_a_row(action: Callable[[], object]) -> float:
    spent = []
    for _ in range(9):
        began = time.process_time()
        action()
        spent.append(time.process_time() - began)
    return 1e6 * statistics.median(spent) / BATCH


def _costs(name: str) -> list[str]:
    source, random = SOURCES[name], np.random.default_rng(0)
    manifest, (rows, outputs, _) = source.manifest, source.rows(random, BATCH)
    outcomes = manifest.table.eval_task.outcomes(rows, outputs)
    peers = [sk.root_mean_squared_error, sk.mean_absolute_error, sk.r2_score]
    if source.classes:
        peers = [sk.average_precision_score, sk.roc_auc_score, sk.log_loss]
    batch = totals.from_rows(manifest.eval_config(), rows, outputs)
    earlier = sum_by_key(
        totals.from_rows(manifest.eval_config(), *source.rows(random, BATCH)[:2]) for _ in "abc"
    )
    actions: list[Callable[[], object]] = [
        lambda: totals.from_rows(manifest.eval_config(), rows, outputs),
        lambda: sum_by_key([earlier, batch]),
        lambda: [peer(outcomes.truth[:, 0], outcomes.predicted[:, -1]) for peer in peers],
    ]
    return [name, *(f"{_microseconds_a_row(action):.2f}" for action in actions)]


def main(folder: Path) -> None:
    headings = ["µs a row", "Totals", "Merging them", "scikit-learn's three metrics, no interval"]
    print_table(headings, map(_costs, ["plain", "two classes"]))
    lines = []
    for name, source in SOURCES.items():
        found, cells = coverage(source, SETS), []
        for path in ("every row", "sample"):
            own = {metric: share for (way, metric), share in found.items() if way == path}
            ends = min(own, key=own.__getitem__), max(own, key=own.__getitem__)
            cells.append(" to ".join(f"{own[metric]:.1%} ({metric})" for metric in ends))
        lines.append([name, *cells])
    print_table(["Source", "Every row", "Sample"], lines)
    lines = []
    for groups, odds in (50, -2.0), (500, -2.0), (500, -5.0):
        found = group_coverage(SETS, groups, odds)
        cells = [f"{found['totals', n]:.1%} / {found['in memory', n]:.1%}" for n in GROUP_METRICS]
        lines.append([f"{groups}, at log odds {odds:g}", *cells])
    print_table(["Groups", *GROUP_METRICS], lines)
