"""Errors in what the user supplied."""

import difflib
import errno
import os
from collections.abc import Iterable

from cloudml.errors import CloudError
from estrata.errors import EstrataError
from serving.errors import ServingError

# Shown without a traceback. Each package has its own root, since none imports another's.
USER_ERRORS = (EstrataError, ServingError, CloudError, OSError)
_LISTED = 30


class JobError(EstrataError, ValueError):
    """The job file, or its folder, cannot be used as it is."""


class DataError(EstrataError, ValueError):
    """A data file cannot be read without guessing."""


def suggest(wrong: str, choices: Iterable[str], plural: str) -> str:
    """Names the nearest choice, or else lists them."""
    names = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(wrong.lower(), names, n=1, cutoff=0.7):
        return f"Did you mean {names[close[0]]!r}?"
    listed = ", ".join(repr(name[:60]) for name in list(names.values())[:_LISTED])
    return f"The {plural} are {listed}{', ...' if len(names) > _LISTED else '.'}"


def disk_full(path: str) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def explain(error: Exception) -> str:
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    where = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.strerror}{where}. Free some space and run the same command again."
    return f"{error.strerror}{where}."
