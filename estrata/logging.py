"""Libraries' notices about matters that a user cannot act on."""

import logging
import warnings


def is_error(record: logging.LogRecord) -> bool:
    """A filter for a logger or a handler."""
    return record.levelno >= logging.ERROR


def hide_googles() -> None:
    warnings.filterwarnings("ignore", category=FutureWarning, module="google")
