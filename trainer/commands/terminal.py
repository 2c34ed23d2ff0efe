"""What the commands print."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from estrata.formatting import number, printable, short_path

# Markup and emoji are off, so that column and class names print as they are.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_SHOWN_SLICES = 20
_COLUMNS_PER_TABLE = 6
_INTERVAL = "95% interval, new data"


def say(message: str) -> None:
    console.print(printable(message))


def warn(message: str) -> None:
    """Prints to standard error, since predictions may be going to standard output."""
    print(printable(message), file=sys.stderr)


def command(*arguments: str) -> str:
    """Formats a command to paste, with this script's path if estrata is not on the PATH."""
    is_script = os.path.basename(sys.argv[0]) == "estrata" and not shutil.which("estrata")
    return shlex.join([short_path(sys.argv[0]) if is_script else "estrata", *arguments])


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(printable(heading), overflow="fold")
    for column in table.columns[numbers_from:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, soft_wrap=False, width=None if console.is_terminal else 200)


def _interval(estimate: Mapping[str, float]) -> str:
    if "new_data_low" not in estimate:  # Left blank for results of 0.1.0, which lack it.
        return ""
    return f"{number(estimate['new_data_low'])} to {number(estimate['new_data_high'])}"


def _show_slices(heading: str, slices: Mapping[str, Any], names: Sequence[str]) -> None:
    """Prints one column's slices, with the first metric's interval, in as many tables as needed."""
    largest = list(slices.items())
    if len(largest) > _SHOWN_SLICES:
        largest = sorted(largest, key=lambda item: -item[1]["rows"])[:_SHOWN_SLICES]
    headings, rows = ["rows", names[0], "95% interval", *names[1:]], {}
    for value, figures in largest:
        metrics = figures["metrics"]
        cells = [number(metrics[name]["value"]) if name in metrics else "" for name in names]
        cells.insert(1, _interval(metrics.get(names[0], {})))
        if figures["too_small"]:
            cells = ["", "too few rows to judge"]
        rows[value] = [f"{figures['rows']:,}", *cells]
    for first in range(0, len(headings), _COLUMNS_PER_TABLE):
        shown = slice(first, first + _COLUMNS_PER_TABLE)
        if lines := [[value, *cells[shown]] for value, cells in rows.items() if cells[shown]]:
            show_table([heading, *headings[shown]], lines)


def show_metrics(result: Mapping[str, Any]) -> None:
    def interval(estimate: Mapping[str, float]) -> str:
        return "too few rows to judge" if result.get("too_small") else _interval(estimate)

    headings, rows, constants = ["metric", "model", _INTERVAL], [], {}
    if baseline := result.get("baseline"):
        headings.append(f"baseline ({baseline['predicts']})")
        constants = baseline["metrics"]
    for name, estimate in result["metrics"].items():
        constant = [number(constants[name]["value"])] if name in constants else []
        rows.append([name, number(estimate["value"]), interval(estimate), *constant])
    for output, metrics in result.get("outputs", {}).items():
        for name, estimate in metrics.items():
            rows.append([f"{name} of {output}", number(estimate["value"]), interval(estimate)])
    for level, metrics in result.get("quantiles", {}).items():
        below = metrics["share_below"]
        rows.append([f"share_below quantile {level}", number(below["value"]), interval(below)])
    show_table(headings, rows)
    if (positive := result.get("positive")) is not None:
        line = f"The positive class is {positive!r}"
        if (threshold := result.get("threshold")) is not None:
            line += f", with threshold {number(threshold)}"
        say(f"{line}.")
    for column, slices in result["slices"].items():
        _show_slices(column, slices, list(result["metrics"]))


def show_result(result: Mapping[str, Any]) -> None:
    if findings := result.get("findings"):
        say("\nFindings:")
        for finding in findings:
            say(f"  ! {finding['message']}")
    show_metrics(result)


def show_next_steps(result: Mapping[str, Any], job_dir: str, data: str) -> None:
    export = short_path(os.path.join(job_dir, result["export_dir"]))
    say(f"Model:  {export}")
    say(f"Report: {short_path(os.path.join(job_dir, 'report.html'))}")
    say(f"Next:   {command('predict', export, short_path(data), '-o', 'predictions.csv')}")
