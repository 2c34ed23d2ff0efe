"""Writes the table as Markdown: `python -m estrata.compat.contrib.page docs/contrib.md`."""

import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from estrata.compat.contrib import table
from estrata.compat.contrib.namespace import Namespace

MARKER = "<!-- The rest is written by: python -m estrata.compat.contrib.page docs/contrib.md -->\n"
_NAMESPACES = sorted(table.NAMESPACES.items())


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))


def _modules(namespace: Namespace) -> dict[str, Namespace | str]:
    """Each module by the shortest of its paths, without those that only hold source files."""
    modules: dict[str, Namespace | str] = {}
    for path, module in sorted(namespace.modules.items(), key=lambda item: len(item[0])):
        if not path.startswith("python.") and module not in modules.values():
            modules[path] = module
    return modules


def _sentences(namespace: Namespace) -> Iterator[str]:
    own = set(namespace.targets)
    for name, other in _NAMESPACES:
        if other.targets and set(other.targets) < own:
            own -= set(other.targets)
            yield f"All of `{name}`."
    modules = _modules(namespace)
    for path, module in modules.items():
        own |= {f"{path}.{each}" for each in getattr(module, "targets", ())}
    if public := [each for each in own if not each.startswith("_")]:
        yield f"{_listed(public)}."
    if whole := [path for path, module in modules.items() if isinstance(module, str)]:
        yield f"Whole modules: {_listed(whole)}."


def _absences() -> Iterator[str]:
    shown = []
    for name, namespace in [("tf.contrib", table.TOP), *_NAMESPACES]:
        if namespace.absent in shown:
            continue
        shown.append(namespace.absent)
        below = {f"{name}.{path}": module for path, module in _modules(namespace).items()}
        for place, module in {name: namespace, **below}.items():
            for names, instead in getattr(module, "absent", {}).items():
                yield f"| `{place}` | {_listed(names.split())} | {instead} |"


def generated() -> str:
    texts = {name: " ".join(_sentences(namespace)) for name, namespace in _NAMESPACES}
    paragraphs = [f"**`{name}`**: {text}" for name, text in texts.items() if text]
    wrapped = [textwrap.fill(each, 100, break_long_words=False) for each in paragraphs]
    absences = "\n".join(["| In | Absent | Use |", "|---|---|---|", *_absences()])
    return "\n\n".join([MARKER + "\n## Symbols", *wrapped, "## What is absent", absences]) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(MARKER)[0] + generated())
