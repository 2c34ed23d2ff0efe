"""The errors that users see, the exit codes, and helpers for writing their messages."""

import difflib
import errno
import os
from collections.abc import Iterable

_MAX_LISTED = 30


class EstrataError(Exception):
    """A problem that the message explains in full. Commands show it without a traceback."""


class ClusterError(EstrataError, ValueError):
    """The cluster described by the environment cannot run."""


class MissingRoleError(EstrataError):
    """A role that the job needs never came, went away or failed."""


class PeerFailedError(MissingRoleError):
    """Another role has reported an error, which is the one to show."""


class InterruptedJobError(EstrataError):
    """A signal stopped the job, after the chief had saved a checkpoint."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("Stopped. Run the same command to resume.")
        self.exit_code = 128 + signal_number


class FolderInUseError(EstrataError):
    """Another live run owns the folder."""


class ModelError(EstrataError, ValueError):
    """The Estimator or its input would give a wrong result."""


class JobError(EstrataError, ValueError):
    """The job file, or its folder, cannot be used as it is."""


class DataError(EstrataError, ValueError):
    """A data file cannot be read without guessing."""


class ServingError(EstrataError):
    """A SavedModel cannot be loaded, called, pushed or reached."""


class CloudError(EstrataError):
    """A cloud job cannot be described or submitted."""


USER_ERRORS = (EstrataError, OSError)  # Shown without a traceback.

# A TFJob retries exit codes from 128 up. For Vertex AI, see estrata.engines.restarts.
EXIT_INTERRUPTED = 143
EXIT_RESTART = 175


def suggest(wrong: str, choices: Iterable[str], plural: str) -> str:
    """Returns a sentence that suggests the choice nearest to `wrong`, or else lists them all."""
    names = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(wrong.lower(), names, n=1, cutoff=0.7):
        return f"Did you mean {names[close[0]]!r}?"
    listed = ", ".join(repr(name[:60]) for name in list(names.values())[:_MAX_LISTED])
    return f"The {plural} are {listed}{', ...' if len(names) > _MAX_LISTED else '.'}"


def disk_full(path: str) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)


def explain(error: Exception) -> str:
    """Returns the message to show for one of `USER_ERRORS`."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    where = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.strerror}{where}. Free some space and run the same command again."
    return f"{error.strerror}{where}."
