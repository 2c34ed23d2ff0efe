"""Writes the table as Markdown: `python -m estrata.compat.contrib.page docs/contrib.md`."""

import sys
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from estrata.compat.contrib import table
from estrata.compat.contrib.namespace import Namespace

MARKER = "<!-- The rest is written by: python -m estrata.compat.contrib.page docs/contrib.md -->\n"
_NAMESPACES = sorted(table.NAMESPACES.items())


def _code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))


def _modules(namespace: Namespace) -> dict[str, Namespace | str]:
    """Returns each submodule under its shortest path, except the private `python.` ones."""
    modules: dict[str, Namespace | str] = {}
    for path, module in sorted(namespace.modules.items(), key=lambda item: len(item[0])):
        if not path.startswith("python.") and module not in modules.values():
            modules[path] = module
    return modules


def _sentences(namespace: Namespace) -> Iterator[str]:
    symbols = set(namespace.targets)
    for name, other in _NAMESPACES:
        if other.targets and set(other.targets) < symbols:
            symbols -= set(other.targets)
            yield f"All of `{name}`."
    modules = _modules(namespace)
    for path, module in modules.items():
        symbols |= {f"{path}.{each}" for each in getattr(module, "targets", ())}
    if public := [each for each in symbols if not each.startswith("_")]:
        yield f"{_code_list(public)}."
    if full_modules := [path for path, module in modules.items() if isinstance(module, str)]:
        yield f"Whole modules: {_code_list(full_modules)}."


def _absent_rows() -> Iterator[str]:
    shown = []
    for name, namespace in [("tf.contrib", table.TOP), *_NAMESPACES]:
        if namespace.absent in shown:
            continue
        shown.append(namespace.absent)
        below = {f"{name}.{path}": module for path, module in _modules(namespace).items()}
        for full_path, module in {name: namespace, **below}.items():
            for names, instead in getattr(module, "absent", {}).items():
                yield f"| `{full_path}` | {_code_list(names.split())} | {instead} |"


def generated() -> str:
    texts = {name: " ".join(_sentences(namespace)) for name, namespace in _NAMESPACES}
    paragraphs = [f"**`{name}`**: {text}" for name, text in texts.items() if text]
    wrapped = [textwrap.fill(each, 100, break_long_words=False) for each in paragraphs]
    absences = "\n".join(["| In | Absent | Use |", "|---|---|---|", *_absent_rows()])
    return "\n\n".join([MARKER + "\n## Symbols", *wrapped, "## What is absent", absences]) + "\n"


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text().partition(MARKER)[0] + generated())
