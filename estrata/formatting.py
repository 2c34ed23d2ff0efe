"""Text, numbers and paths as people read them, on a terminal or a page."""

import math
import os
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, which could otherwise drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def short_path(path: str) -> str:
    """Makes a path relative, if it is inside the working directory."""
    inside = os.path.join(os.getcwd(), "")
    return path.removeprefix(inside) or "."


def number(value: float) -> str:
    """Formats a number to about four significant digits, with thousands separators."""
    if value == 0 or not math.isfinite(value) or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.4g}"
    return f"{value:,.{min(max(3 - math.floor(math.log10(abs(value))), 0), 6)}f}"


def first_few(items: Sequence[str], limit: int = 5) -> str:
    listed = ", ".join(items[:limit])
    return f"{listed} and {len(items) - limit:,} more" if len(items) > limit else listed
