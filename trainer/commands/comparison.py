"""Prints a comparison of two models."""

from collections.abc import Mapping
from typing import Any

from estrata.formatting import number
from trainer.commands.terminal import say, show_table

_SHOWN_SLICES = 20
_HEADINGS = ["metric", "change", "95% margin", "before", "verdict"]


def _cells(name: str, change: Mapping[str, float]) -> list[str]:
    from estrata.evaluation.comparison import Change, verdict

    margin = change["new_data_high"] - change["value"]
    figures = map(number, (change["value"], margin, change["old"]))
    return [name, *figures, verdict(name, Change(**change))]


def show_comparison(title: str, result: Mapping[str, Any]) -> None:
    """Prints a result's changes, its flips, and the slices that clearly changed."""
    from estrata.evaluation.comparison import changed_slices

    say(f"{title} on the same rows:")
    show_table(_HEADINGS, [_cells(*each) for each in result["changes"].items()])
    for label, share in result["flips"].items():
        say(
            f"{share['value']:.2%} of the decisions on {label} flip "
            f"({share['new_data_low']:.2%} to {share['new_data_high']:.2%})."
        )
    if changed := changed_slices(result):
        say("\nSlices that clearly changed:")
        rows = [[each.slice, *_cells(each.name, each.change._asdict())] for each in changed]
        show_table(["slice", *_HEADINGS], rows[:_SHOWN_SLICES], numbers_from=2)
        if len(rows) > _SHOWN_SLICES:
            say(f"{len(rows) - _SHOWN_SLICES:,} more are not shown.")
    elif result["slices"]:
        say("No slice is clearly better or worse.")
