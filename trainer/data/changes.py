"""The differences between a job and the run in its folder. `str` gives each as a message."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class SettingChange:
    """A setting, by its dotted key. None stands for its default value."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("the default" if v is None else repr(v) for v in (self.old, self.new))
        return f"{self.key} was {old} and is now {new}"


@dataclasses.dataclass(frozen=True)
class FileChange:
    old_path: str
    new_path: str

    def __str__(self) -> str:
        if os.path.basename(self.old_path) == os.path.basename(self.new_path):
            return f"{self.new_path} has changed"
        return f"{self.new_path} has replaced {self.old_path}"


@dataclasses.dataclass(frozen=True)
class OtherChange:
    """A change that always rules out keeping the model, such as a damaged file."""

    reason: str

    def __str__(self) -> str:
        return self.reason


Change = SettingChange | FileChange | OtherChange


def changed_settings(old: Any, new: Any, key: str = "") -> list[Change]:
    if not all(isinstance(value, dict | None) for value in (old, new)):
        return [SettingChange(key, old, new)] if old != new else []
    old, new, changes = old or {}, new or {}, []
    for name in dict.fromkeys([*old, *new]):
        changes += changed_settings(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    return changes


def _affects(change: Change, keys: Collection[str]) -> bool:
    if not isinstance(change, SettingChange):
        return False
    return any(change.key == key or change.key.startswith(f"{key}.") for key in keys)


def includes(changes: Iterable[Change], keys: Collection[str]) -> bool:
    """Returns whether any change affects one of `keys`, or a setting nested under one."""
    return any(_affects(change, keys) for change in changes)


def excluding(changes: Iterable[Change], keys: Collection[str]) -> list[Change]:
    """Drops the changes that affect one of `keys`, or a setting nested under one."""
    return [change for change in changes if not _affects(change, keys)]


def describe(changes: Sequence[Change]) -> str:
    """Joins the first five changes for use in a message."""
    return "; ".join(map(str, changes[:5]))
