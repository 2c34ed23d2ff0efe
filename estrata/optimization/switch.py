"""Whether to optimise, and a record of what was changed."""

import os
import weakref

import tensorflow as tf

VARIABLE = "ESTRATA_OPTIMIZE"
# Not a collection of the graph, since those are saved with each checkpoint.
_notes: weakref.WeakKeyDictionary[tf.Graph, list[str]] = weakref.WeakKeyDictionary()


def is_enabled() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


def note(text: str) -> None:
    """Records a change to the default graph, as a phrase such as "parsed a batch at a time"."""
    recorded = _notes.setdefault(tf.compat.v1.get_default_graph(), [])
    if text not in recorded:
        recorded.append(text)


def notes() -> list[str]:
    """The changes to the default graph, in the order in which they were made."""
    return list(_notes.get(tf.compat.v1.get_default_graph(), []))
