"""What the commands print."""

import itertools
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table

from estrata.formatting import number, printable, short_path

# Markup and emoji are off, so that column and class names print as they are.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
_SHOWN_SLICES = 20
_GAP, _NARROW_WIDTH, _HEADING_WIDTH, _PIPED_WIDTH = 3, 12, 22, 200
_FEW_COLUMNS = 4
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


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for column in table.columns[numbers_from:]:
        column.justify, column.no_wrap = "right", True
    for row in rows:
        table.add_row(*row)
    console.print(table, soft_wrap=False, width=None if console.is_terminal else _PIPED_WIDTH)


def _width(cells: Iterable[str]) -> int:
    return max(map(cell_len, "\n".join(cells).split("\n"))) + _GAP


def _wrapped(cell: str, width: int) -> str:
    return textwrap.fill(cell, width, break_long_words=False, break_on_hyphens=False)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers_from: int = 1
) -> None:
    """Prints as many tables as the numbers need to fit. Each repeats the columns before them."""
    titles = [_wrapped(printable(heading), _HEADING_WIDTH) for heading in headings]
    lines = [[*map(printable, row), *[""] * (len(headings) - len(row))] for row in rows]
    widths = list(map(_width, zip(titles, *lines, strict=True)))
    width = 1 + (console.width if console.is_terminal else _PIPED_WIDTH)
    if len(headings) - numbers_from <= _FEW_COLUMNS:  # These are better wrapped than parted.
        for index in reversed(range(numbers_from, len(headings))):
            if sum(widths) > width:
                for line in titles, *lines:
                    line[index] = _wrapped(line[index], _NARROW_WIDTH)
                widths[index] = _width(line[index] for line in (titles, *lines))
        return _print_table(titles, lines, numbers_from)
    room, used = width - min(sum(widths[:numbers_from]), width * 3 // 5), 0
    tables: list[list[int]] = [[]]
    for index in range(numbers_from, len(headings)):
        if used and used + widths[index] > room:
            tables, used = [*tables, []], 0
        tables[-1].append(index)
        used += widths[index]
    for numbers in tables:
        shown = [*range(numbers_from), *numbers]
        filled = [line for line in lines if numbers is tables[0] or any(line[i] for i in numbers)]
        if filled or numbers is tables[0]:
            cells = ([line[i] for i in shown] for line in filled)
            _print_table([titles[i] for i in shown], cells, numbers_from)


def _interval(estimate: Mapping[str, float]) -> str:
    if "new_data_low" not in estimate:  # Left blank for results of 0.1.0, which lack it.
        return ""
    return f"{number(estimate['new_data_low'])} to {number(estimate['new_data_high'])}"


def _show_slices(heading: str, slices: Mapping[str, Any], names: Sequence[str]) -> None:
    """Prints one column's slices for one label, with its first metric's interval."""
    largest = list(slices.items())
    if len(largest) > _SHOWN_SLICES:
        largest = sorted(largest, key=lambda item: -item[1]["rows"])[:_SHOWN_SLICES]
    rows = []
    for value, figures in largest:
        metrics = {} if figures["too_small"] else figures["metrics"]
        cells = [number(metrics[name]["value"]) if name in metrics else "" for name in names]
        interval = _interval(metrics.get(names[0], {})) if any(cells) else "too few rows to judge"
        rows.append([value, f"{figures['rows']:,}", cells[0], interval, *cells[1:]])
    first, *others = (name.rpartition("/")[2] for name in names)
    if label := names[0].rpartition("/")[0]:
        say(f"{label}, by {heading}:")
    show_table([heading, "rows", first, "95% interval", *others], rows)
    if len(largest) < len(slices):
        say(f"These are the {len(largest)} largest of {len(slices):,} slices.\n")


def show_metrics(result: Mapping[str, Any]) -> None:
    def interval(estimate: Mapping[str, float]) -> str:
        return "too few rows to judge" if result.get("too_small") else _interval(estimate)

    headings, rows, constants = ["metric", "model", _INTERVAL], [], {}
    if baseline := result.get("baseline"):
        predicts = "" if "tasks" in result else f" ({baseline['predicts']})"
        headings.append(f"baseline{predicts}")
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
    for label, task in result.get("tasks", {"": result}).items():
        if (positive := task.get("positive")) is not None:
            line = f"The positive class{label and f' of {label}'} is {positive!r}"
            if (threshold := task.get("threshold")) is not None:
                line += f", with threshold {number(threshold)}"
            say(f"{line}.")
    for column, slices in result["slices"].items():
        for _, names in itertools.groupby(result["metrics"], lambda name: name.rpartition("/")[0]):
            _show_slices(column, slices, list(names))


def say_rows(rows: Mapping[str, int]) -> None:
    left_out = f"; {rows['unlabelled']:,} more have no label" if rows["unlabelled"] else ""
    if rows["final"] < rows["eval"]:
        say(f"Estimated from {rows['final']:,} of {rows['eval']:,} rows{left_out}.")
    else:
        say(f"Evaluated all {rows['eval']:,} labelled rows{left_out}.")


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
