"""Parses Python's own command line, and runs a script, module or code string as Python would."""

import builtins
import importlib.machinery
import os
import pkgutil
import re
import runpy
import sys
import types
from collections.abc import Sequence

_INTERPRETER = re.compile(r"python[\d.]*")
# One word may hold several flags and then a value, as `-uWignore` and `-Bmtrainer.task` do.
_FLAGS = re.compile(r"-(?P<plain>[^-cmWX]*)(?P<valued>[cmWX]?)(?P<value>.*)", re.DOTALL)


def split_command(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits a command into Python with its flags, and the program: empty if there is none."""
    is_python = [bool(_INTERPRETER.fullmatch(os.path.basename(word))) for word in command]
    if not any(is_python):
        return list(command), []
    start = is_python.index(True) + 1  # After any wrapper, such as `env` or `nice`.
    before, rest = list(command[:start]), list(command[start:])
    while rest and rest[0] != "-" and (flags := _FLAGS.fullmatch(rest[0])):
        word = rest.pop(0)
        if word == "--":
            break
        if flags["valued"] in ("c", "m"):
            if flags["plain"]:
                before.append(f"-{flags['plain']}")
            return before, [f"-{flags['valued']}{flags['value']}", *rest]
        before.append(word)
        if rest and (word == "--check-hash-based-pycs" or (flags["valued"] and not flags["value"])):
            before.append(rest.pop(0))
    return before, rest


def _put_first_on_path(folder: str, always: bool = False) -> None:
    """Replaces the working folder, which `python -m` puts first unless -I or -P forbids it."""
    if not sys.flags.isolated and not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _run_script(path: str, main: types.ModuleType) -> None:
    if pkgutil.get_importer(path):  # A folder or a zip file.
        _put_first_on_path(path, always=True)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _put_first_on_path(os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def run(program: Sequence[str]) -> None:
    """Runs `script.py`, `-m module` or `-c code`, with its arguments, as `__main__`.

    runpy's public functions would restore `__main__` before the program's threads and exit handlers
    have finished.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    first, *arguments = program
    if not first.startswith(("-m", "-c")):
        sys.argv[:] = program
        _run_script(os.path.join(os.getcwd(), first), main)
        return
    flag, value = first[:2], first[2:] or arguments.pop(0)
    sys.argv[:] = [flag, *arguments]
    if flag == "-m":
        runpy._run_module_as_main(value)  # type: ignore[attr-defined]
    else:
        _put_first_on_path("")
        exec(compile(value, "<string>", "exec"), vars(main))
