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
_SHOWN_GROUPS = 20
_COLUMNS_A_TABLE = 6
_INTERVAL = "95% interval, new data"


def say(message: str) -> None:
    console.print(printable(message))


def warn(message: str) -> None:
    """On standard error, since predictions may be going to standard output."""
    print(printable(message), file=sys.stderr)


def command(*arguments: str) -> str:
    """A command to paste, under the name that this one was run by if estrata is not on the PATH."""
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
    if "new_data_low" not in estimate:  # Release 0.1.0 gave none.
        return ""
    return f"{number(estimate['new_data_low'])} to {number(estimate['new_data_high'])}"


def _show_groups(heading: str, groups: Mapping[str, Any], names: Sequence[str]) -> None:
    """The first metric has its interval. Many metrics take more than one table."""
    largest = list(groups.items())
    if len(largest) > _SHOWN_GROUPS:
        largest = sorted(largest, key=lambda item: -item[1]["rows"])[:_SHOWN_GROUPS]
    headings, rows = ["rows", names[0], "95% interval", *names[1:]], {}
    for value, group in largest:
        found = group["metrics"]
        cells = [number(found[name]["value"]) if name in found else "" for name in names]
        cells.insert(1, _interval(found.get(names[0], {})))
        if group["too_small"]:
            cells = ["", "too few rows to judge"]
        rows[value] = [f"{group['rows']:,}", *cells]
    for first in range(0, len(headings), _COLUMNS_A_TABLE):
        shown = slice(first, first + _COLUMNS_A_TABLE)
        if lines := [[value, *cells[shown]] for value, cells in rows.items() if cells[shown]]:
            show_table([heading, *headings[shown]], lines)


def show_metrics(result: Mapping[str, Any]) -> None:
    def interval(estimate: Mapping[str, float]) -> str:
        return "too few rows to judge" if result.get("too_small") else _interval(estimate)

    baseline, rows = result["baseline"], []
    for name, estimate in result["metrics"].items():
        constant = number(baseline["metrics"][name]["value"])
        rows.append([name, number(estimate["value"]), interval(estimate), constant])
    for output, metrics in result.get("outputs", {}).items():
        for name, estimate in metrics.items():
            rows.append([f"{name} of {output}", number(estimate["value"]), interval(estimate)])
    for level, metrics in result.get("quantiles", {}).items():
        below = metrics["share_below"]
        rows.append([f"share_below quantile {level}", number(below["value"]), interval(below)])
    show_table(["metric", "model", _INTERVAL, f"baseline ({baseline['predicts']})"], rows)
    if (positive := result.get("positive")) is not None:
        line = f"The positive class is {positive!r}"
        if (threshold := result.get("threshold")) is not None:
            line += f", predicted from a probability of {number(threshold)} up"
        say(f"{line}.")
    for column, groups in result["slices"].items():
        _show_groups(column, groups, list(result["metrics"]))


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


def show_comparison(title: str, changes: Mapping[str, Any]) -> None:
    from estrata.evaluation.comparison import verdict

    say(f"{title} on the same rows:")
    rows = [
        [name, number(change.value), _interval(change._asdict()), verdict(name, change)]
        for name, change in changes.items()
    ]
    show_table(["metric", "change", _INTERVAL, "verdict"], rows)
