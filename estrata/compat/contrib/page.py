"""Writes the table as Markdown: `python -m estrata.compat.contrib.page docs/contrib.md`."""

import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from estrata.compat.contrib import table
from estrata.compat.contrib.namespace import Namespace

MARKER = "<!-- The rest is written by: python -m estrata.compat.contrib.page docs/contrib.md -->\n"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))


def _parts(name: str) -> dict[str, Namespace | str]:
    """Its modules, each by the shortest of its paths, less those that only hold source files."""
    parts: dict[str, Namespace | str] = {}
    for path, module in sorted(table.namespace(name).modules.items(), key=lambda x: len(x[0])):
        if not path.startswith("python.") and module not in parts.values():
            parts[path] = module
    return parts


def _sentences(name: str) -> Iterator[str]:
    own = set(table.namespace(name).targets)
    for other in table.NAMES:
        if (theirs := set(table.namespace(other).targets)) and theirs < own:
            own -= theirs
            yield f"All of `{other}`."
    parts = _parts(name)
    for path, module in sorted(parts.items()):
        own |= {f"{path}.{each}" for each in getattr(module, "targets", ())}
    if public := [each for each in own if not each.startswith("_")]:
        yield f"{_listed(public)}."
    if whole := [path for path, module in parts.items() if isinstance(module, str)]:
        yield f"Whole modules: {_listed(whole)}."


def _absences() -> Iterator[str]:
    shown = []
    for name in ("", *table.NAMES):
        namespace = table.namespace(name) if name else table.TOP
        if namespace.absent in shown:
            continue
        shown.append(namespace.absent)
        parts = {"": namespace, **(_parts(name) if name else {})}
        for path, part in parts.items():
            place = ".".join(filter(None, (name, path))) or "tf.contrib"
            for names, instead in getattr(part, "absent", {}).items():
                yield f"| `{place}` | {_listed(names.split())} | {instead} |"


def generated() -> str:
    texts = {name: " ".join(_sentences(name)) for name in table.NAMES}
    paragraphs = [f"**`{name}`**: {text}" for name, text in texts.items() if text]
    wrapped = [textwrap.fill(each, 100, break_long_words=False) for each in paragraphs]
    absences = "\n".join(["| In | Absent | Use |", "|---|---|---|", *_absences()])
    return "\n\n".join([MARKER + "\n## Symbols", *wrapped, "## What is absent", absences]) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(MARKER)[0] + generated())
