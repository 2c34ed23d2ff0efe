"""What the commands print."""

import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

if TYPE_CHECKING:
    from estrata.coordination.ledger import Ledger
    from trainer.data.manifest import Manifest

# Markup and emoji are off, so that column and class names print as they are.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_PLAIN_LINE_SECS = 5.0
_SHOWN_GROUPS = 20


def printable(text: str) -> str:
    """Spells out control characters, which could otherwise drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    console.print(printable(message))


def short_path(path: str) -> str:
    inside = os.path.join(os.getcwd(), "")
    return path.removeprefix(inside) or "."


def command(*arguments: str) -> str:
    """A command to paste, under the name that this one was run by if estrata is not on the PATH."""
    is_script = os.path.basename(sys.argv[0]) == "estrata" and not shutil.which("estrata")
    return shlex.join([short_path(sys.argv[0]) if is_script else "estrata", *arguments])


def number(value: float) -> str:
    if value == 0 or not math.isfinite(value) or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.4g}"
    return f"{value:,.{min(max(3 - math.floor(math.log10(abs(value))), 0), 6)}f}"


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for place, heading in enumerate(headings):
        table.add_column(
            printable(heading),
            justify="right" if place >= numbers_from else "left",
            overflow="fold",
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, soft_wrap=False, width=None if console.is_terminal else 200)


def show_data(manifest: "Manifest") -> None:
    schema, rows = manifest.table, manifest.rows
    unlabelled = (
        f"; {rows.unlabelled:,} rows have no label and are left out" if rows.unlabelled else ""
    )
    say(f"{schema.head}, from {len(schema.features)} columns")
    say(
        f"{rows.train:,} training rows, {rows.eval:,} evaluation rows ({rows.sample:,} in the "
        f"sample){unlabelled}"
    )


def interval(estimate: Mapping[str, float]) -> str:
    if estimate.get("low", 0) == estimate.get("high", 0):
        return "all rows"
    return f"{number(estimate['low'])} to {number(estimate['high'])}"


def _show_groups(heading: str, groups: Mapping[str, Any]) -> None:
    largest = sorted(groups.items(), key=lambda item: -item[1]["rows"])[:_SHOWN_GROUPS]
    names = list(dict.fromkeys(name for _, group in largest for name in group["metrics"]))

    def cells(group: Mapping[str, Any]) -> list[str]:
        if group["too_small"]:
            return ["too few rows to judge", *[""] * (len(names) - 1)]
        return [
            number(group["metrics"][n]["value"]) if n in group["metrics"] else "" for n in names
        ]

    show_table(
        [heading, "rows", *names],
        ([value, f"{group['rows']:,}", *cells(group)] for value, group in largest),
    )


def show_metrics(result: Mapping[str, Any]) -> None:
    baseline = result["baseline"]
    rows = [
        [
            name,
            number(estimate["value"]),
            interval(estimate),
            number(baseline["metrics"][name]["value"]),
        ]
        for name, estimate in result["metrics"].items()
    ]
    for output, metrics in result.get("outputs", {}).items():
        rows += [
            [f"{name} of {output}", number(e["value"]), interval(e), ""]
            for name, e in metrics.items()
        ]
    show_table(["metric", "model", "95% interval", f"baseline ({baseline['predicts']})"], rows)
    for column, groups in result["slices"].items():
        _show_groups(column, groups)


def show_result(result: Mapping[str, Any], job_dir: str, data: str) -> None:
    show_metrics(result)
    if result["drift"]:
        say(
            "These columns differ between training and evaluation rows: "
            f"{', '.join(result['drift'])}"
        )
    export = short_path(os.path.join(job_dir, result["export_dir"]))
    say(f"Model:  {export}")
    say(f"Report: {short_path(os.path.join(job_dir, 'report.html'))}")
    say(f"Next:   {command('predict', export, short_path(data), '-o', 'predictions.csv')}")


class TrainingProgress:
    """A bar on a terminal; elsewhere a plain line every few seconds."""

    def __init__(self, ledger: "Ledger") -> None:
        self._ledger = ledger
        self._bar = Progress(
            BarColumn(20),
            TextColumn("{task.description}", markup=False),
            console=console,
            auto_refresh=False,
        )
        self._task = self._bar.add_task("")
        self._stale = ledger.progress()
        self._next_look, self._shown = 0.0, ""

    def __enter__(self) -> "TrainingProgress":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:
            self._next_look = 0.0
            self.refresh()
        if self._bar.live.is_started:
            self._bar.stop()

    def _latest_evaluation(self) -> str:
        for step in self._ledger.evaluated_steps()[-1:]:
            metrics = self._ledger.evaluation(step) or {}
            for name in ("rmse", "auc", "accuracy"):
                if name in metrics:
                    return f"  {name} {number(metrics[name])} at {step:,}"
        return ""

    def refresh(self) -> None:
        if time.monotonic() < self._next_look:
            return
        progress = self._ledger.progress()
        if progress is None or progress == self._stale:
            return
        self._next_look = time.monotonic() + (0.2 if console.is_terminal else _PLAIN_LINE_SECS)
        step = progress["step"]
        steps = progress["steps"]
        speed = progress["rows_per_second"]
        minutes, seconds = divmod(
            round(max(steps - step, 0) * progress["batch_size"] / max(speed, 1)), 60
        )
        line = (
            f"{step / steps:4.0%}  {speed:,.0f} rows/s  {minutes}:{seconds:02d} "
            f"left{self._latest_evaluation()}"
        )
        if console.is_terminal:
            self._bar.start()
            self._bar.update(
                self._task, description=line, completed=step, total=steps, refresh=True
            )
        elif line != self._shown:
            say(f"step {step:,} of {steps:,} {line}")
        self._shown = line
